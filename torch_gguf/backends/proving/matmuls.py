"""The proof of each matmul: a few rows of the weight, which the CPU decodes, and a few tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_gguf.backends import Layer, reference, reference_layers
from torch_gguf.backends.proving.closeness import few, is_close, is_product
from torch_gguf.formats import Format


def _decoded(blocks: Tensor, format: Format) -> Tensor:
    return reference.dequantize(blocks.cpu(), format, torch.float32).double()


def _tokens(x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows[few(len(rows))].cpu().double()


def dequantize(out: Tensor, blocks: Tensor, format: Format, dtype: torch.dtype) -> bool:
    rows = few(len(blocks))
    return is_close(out[rows], _decoded(blocks[rows], format))


def gather(out: Tensor, blocks: Tensor, ids: Tensor, format: Format, dtype: torch.dtype) -> bool:
    rows = few(len(ids))
    return is_close(out[rows], _decoded(blocks[ids[rows]], format))


def linear(out: Tensor, x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format, fast: bool) -> bool:
    rows = few(len(blocks))
    found, added = _tokens(out[..., rows]).to(out.dtype), bias if bias is None else bias[rows]
    return is_product(found, _tokens(x), _decoded(blocks[rows], format), added)


def linears(outs: Sequence[Tensor] | None, x: Tensor, layers: Sequence[Layer], fast: bool) -> bool:
    return outs is None or all(linear(out, x, *layer, fast) for out, layer in zip(outs, layers, strict=True))


def gated_linear(out: Tensor | None, x: Tensor, gate: Layer, up: Layer, activation: str) -> bool:
    rows = few(len(gate[0]))
    both = [
        _tokens(x) @ _decoded(blocks[rows], format).T + (0 if bias is None else bias[rows].cpu())
        for blocks, bias, format in (gate, up)
    ]
    expected = reference_layers.gated(both[0].to(x.dtype), both[1].to(x.dtype), activation)
    return out is None or is_close(_tokens(out[..., rows]).to(x.dtype), expected)


def linear_backward(out: Tensor, grad: Tensor, blocks: Tensor, format: Format, fast: bool) -> bool:
    """Checks the gradient for the last block of each row."""
    found = _tokens(out[:, -format.block_size :]).to(out.dtype)
    return is_product(found, _tokens(grad), _decoded(blocks[:, -format.block_bytes :], format).T)


def experts(out: Tensor, x: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> bool:
    """Checks the first slot and the last."""
    return all(linear(out[i, i], x[i, i], blocks[int(ids[i, i])], None, format, fast) for i in (0, -1))


def experts_backward(out: Tensor, grad: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> bool:
    return all(linear_backward(out[i, i, None], grad[i, i], blocks[int(ids[i, i])], format, fast) for i in (0, -1))
