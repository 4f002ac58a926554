"""Matmuls built on any decoder: decode a panel of rows, and hand it to torch's matmul."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torch_gguf.formats import Format

Dequantize = Callable[[Tensor, Format, torch.dtype], Tensor]

PANEL_WEIGHTS = 1 << 21  # 8 MB of float32: enough rows for an efficient matmul, and small beside any model


def row_panels(blocks: Tensor, format: Format) -> Iterator[slice]:
    step = max(1, PANEL_WEIGHTS // format.columns(blocks.shape[1]))
    return (slice(start, start + step) for start in range(0, len(blocks), step))


def linear(dequantize: Dequantize, x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    out = x.new_empty(*x.shape[:-1], len(blocks))
    with torch.autocast(x.device.type, enabled=False):
        for rows in row_panels(blocks, format):
            product = wide @ dequantize(blocks[rows], format, wide.dtype).T
            out[..., rows] = product if bias is None else product + bias[rows]
    return out


def linear_backward(dequantize: Dequantize, grad: Tensor, blocks: Tensor, format: Format) -> Tensor:
    if grad.dtype == torch.bfloat16 and grad.is_cpu and torch.cpu._is_avx512_bf16_supported():
        return _backward_in_bfloat16(dequantize, grad, blocks, format)
    wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
    out = wide.new_zeros(len(grad), format.columns(blocks.shape[1]))
    for rows in row_panels(blocks, format):
        out.addmm_(wide[:, rows], dequantize(blocks[rows], format, wide.dtype))
    return out.to(grad.dtype)


def _backward_in_bfloat16(dequantize: Dequantize, grad: Tensor, blocks: Tensor, format: Format) -> Tensor:
    """`grad @ W` on torch's bfloat16 GEMM.

    For processors with bfloat16 instructions. In panels of columns, each sum stays in the GEMM's float32.
    """
    step = format.block_bytes * max(1, PANEL_WEIGHTS // (len(blocks) * format.block_size))
    with torch.autocast("cpu", enabled=False):
        return torch.cat(
            [grad @ dequantize(panel.contiguous(), format, grad.dtype) for panel in blocks.split(step, 1)], 1
        )


def by_expert(product: Callable[[Tensor, Tensor], Tensor], x: Tensor, blocks: Tensor, ids: Tensor) -> Tensor:
    """Calls `product(inputs, matrix)` once for each chosen expert."""
    choices, order = ids.flatten().sort(stable=True)
    chosen, counts = choices.unique_consecutive(return_counts=True)
    inputs = x.expand(*ids.shape, -1).flatten(0, 1)[order].split(counts.tolist())
    matrices = blocks.unbind()  # one node for autograd, where indexing would make a whole gradient for each expert
    products = torch.cat(
        [product(rows, matrices[expert]) for expert, rows in zip(chosen.tolist(), inputs, strict=True)]
    )
    return products[order.argsort()].unflatten(0, ids.shape)
