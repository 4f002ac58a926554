"""Matmuls built on any decoder: decode a panel of rows, and hand it to torch's matmul."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torch_gguf.backends.modes import without_autocast
from torch_gguf.formats import Format

Dequantize = Callable[[Tensor, Format, torch.dtype], Tensor]

CPU_PANEL_WEIGHTS = 1 << 21  # 8 MB of float32: enough rows for an efficient matmul, and small beside any model
GPU_PANEL_WEIGHTS = 1 << 26  # Each panel costs launches, so most matrices of a 7B model are one.
_CAPABILITIES = {torch.bfloat16: "avx512_bf16", torch.float16: "amx_fp16"}


def _panels(count: int, weights_each: int, like: Tensor) -> Iterator[slice]:
    step = max(1, (CPU_PANEL_WEIGHTS if like.is_cpu else GPU_PANEL_WEIGHTS) // weights_each)
    return (slice(start, start + step) for start in range(0, count, step))


def row_panels(blocks: Tensor, format: Format) -> Iterator[slice]:
    return _panels(len(blocks), format.columns(blocks.shape[1]), blocks)


def is_slow_on_cpu(dtype: torch.dtype) -> bool:
    """Whether this is a 16-bit float that the processor has no instructions to multiply."""
    return dtype in _CAPABILITIES and not torch.cpu.get_capabilities().get(_CAPABILITIES[dtype])


def _for_matmul(x: Tensor) -> Tensor:
    """Widens `x` to float32 on the CPU, since most processors multiply 16-bit floats far slower."""
    return x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_cpu else x


def linear(dequantize: Dequantize, x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format) -> Tensor:
    out, x = x.new_empty(*x.shape[:-1], len(blocks)), _for_matmul(x)
    with without_autocast(x):
        for rows in row_panels(blocks, format):
            product = x @ dequantize(blocks[rows], format, x.dtype).T
            out[..., rows] = product if bias is None else product + bias[rows]
    return out


def linear_backward(dequantize: Dequantize, grad: Tensor, blocks: Tensor, format: Format) -> Tensor:
    if grad.dtype == torch.bfloat16 and grad.is_cpu and not is_slow_on_cpu(grad.dtype):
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
    step = format.block_bytes * max(1, CPU_PANEL_WEIGHTS // (len(blocks) * format.block_size))
    with torch.autocast("cpu", enabled=False):
        return torch.cat(
            [grad @ dequantize(panel.contiguous(), format, grad.dtype) for panel in blocks.split(step, 1)], 1
        )


def by_expert(product: Callable[[Tensor, Tensor], Tensor], x: Tensor, blocks: Tensor, ids: Tensor) -> Tensor:
    """Calls `product(inputs, matrix)` once for each chosen expert. On a GPU, it first waits for the ids."""
    choices, order = ids.flatten().sort(stable=True)
    chosen, counts = choices.unique_consecutive(return_counts=True)
    is_sorted = torch.equal(choices, ids.flatten())  # as they are while a layer trains in pieces
    inputs = x.expand(*ids.shape, -1).flatten(0, 1)
    runs = (inputs.contiguous() if is_sorted else inputs[order]).split(counts.tolist())
    matrices = blocks.unbind()  # one node for autograd, where indexing would make a whole gradient for each expert
    products = torch.cat([product(rows, matrices[expert]) for expert, rows in zip(chosen.tolist(), runs, strict=True)])
    return (products if is_sorted else products[order.argsort()]).unflatten(0, ids.shape)


def experts_in_batches(
    dequantize: Dequantize, x: Tensor, blocks: Tensor, ids: Tensor, format: Format, backward: bool
) -> Tensor:
    """The matmul with each slot's expert, as batched matmuls whose shapes do not depend on the ids.

    Each expert's slots are padded to whole tiles of the average number. That at most doubles the work, and the host
    never waits for the device.
    """
    rows, columns = blocks.shape[1], format.columns(blocks.shape[2])
    inputs, owners, places = _in_tiles(_for_matmul(x), ids, len(blocks))
    out = x.new_empty(*inputs.shape[:2], columns if backward else rows)
    with without_autocast(x):
        for run in _panels(len(inputs), rows * columns, blocks):
            chosen = blocks.index_select(0, owners[run]).flatten(0, 1)
            weights = dequantize(chosen, format, inputs.dtype).view(-1, rows, columns)
            out[run] = inputs[run] @ (weights if backward else weights.mT)
    return out.flatten(0, 1)[places]


def dense_in_tiles(x: Tensor, stack: Tensor, ids: Tensor) -> Tensor:
    """The same for a stack of small plain matrices, with gradients."""
    inputs, owners, places = _in_tiles(x, ids, len(stack))
    return (inputs @ stack[owners].mT).flatten(0, 1)[places]


def _in_tiles(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs as `[tiles, size, width]`, each tile's expert, and each slot's row among all the tiles."""
    slots, flat = ids.numel(), ids.reshape(-1)
    size = -(-slots // experts)
    tiles = (slots + min(experts, slots) * (size - 1)) // size  # the most that any routing needs
    places = _places_in_tiles(flat, experts, size)
    inputs = x.new_zeros(tiles * size, x.shape[-1]).index_put_((places.view(ids.shape),), x)
    return inputs.view(tiles, size, -1), ids.new_zeros(tiles).scatter_(0, places // size, flat), places.view(ids.shape)


def _places_in_tiles(ids: Tensor, experts: int, size: int) -> Tensor:
    """Where each slot goes, once they are sorted by expert and each expert starts at a multiple of `size`."""
    choices, order = ids.sort(stable=True)
    padding = -ids.new_zeros(experts).scatter_add_(0, ids, torch.ones_like(ids)) % size
    places = torch.arange(len(ids), device=ids.device) + (padding.cumsum(0) - padding)[choices]
    return torch.empty_like(ids).scatter_(0, order, places)
