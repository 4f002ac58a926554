"""The back end for Apple's GPUs: a Metal kernel for a few tokens, and dequantized panels for torch's matmul."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_gguf.backends import Layer, panels
from torch_gguf.backends.metal.matmul import MOST_MATRICES, decode, gemv
from torch_gguf.backends.proving import proven_matmul
from torch_gguf.backends.shapes import check_layers
from torch_gguf.formats import Format

# For each matrix. Writing a 4-bit weight as float32 and reading it back moves as many bytes as this many passes do.
GEMV_TOKENS = 16

_proven = functools.partial(proven_matmul, "metal")


@_proven
def dequantize(blocks: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    return decode(blocks, None, format, dtype)


@_proven
def gather(blocks: Tensor, ids: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    return decode(blocks, ids, format, dtype)


def _suits_gemv(x: Tensor) -> bool:
    return x.numel() <= GEMV_TOKENS * x.shape[-1]


@_proven
def linear(x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format, fast: bool) -> Tensor:
    if _suits_gemv(x):
        return gemv(x, [(blocks, bias, format)])[0]
    return panels.linear(dequantize, x, blocks, bias, format)


@_proven
def linears(x: Tensor, layers: Sequence[Layer], fast: bool) -> Sequence[Tensor] | None:
    """`linear` for each layer, three to a dispatch, or None if there are too many tokens for that."""
    if not _suits_gemv(x):
        return None
    check_layers(x, layers, is_gated=False)
    return [out for i in range(0, len(layers), MOST_MATRICES) for out in gemv(x, layers[i : i + MOST_MATRICES])]


@_proven
def gated_linear(x: Tensor, gate: Layer, up: Layer, activation: str) -> Tensor | None:
    """`activation(gate(x)) * up(x)` in one dispatch, or None if there are too many tokens for that."""
    if not _suits_gemv(x):
        return None
    check_layers(x, (gate, up), is_gated=True)
    return gemv(x, (gate, up), activation=activation)[0]


def linear_backward(grad: Tensor, blocks: Tensor, format: Format, fast: bool) -> Tensor:
    return panels.linear_backward(dequantize, grad, blocks, format)


@_proven
def experts(x: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
    if ids.numel() <= GEMV_TOKENS * len(blocks):
        return gemv(x, [(blocks, None, format)], ids)[0]
    return panels.experts_in_batches(dequantize, x, blocks, ids, format, backward=False)


def experts_backward(grad: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
    return panels.experts_in_batches(dequantize, grad, blocks, ids, format, backward=True)
