"""The GPU back end: chooses a Triton kernel by the card and the number of tokens."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends import Layer, panels
from torch_gguf.backends.proving import proven_matmul
from torch_gguf.backends.triton import chunked, decode, floats, gemm, gemv
from torch_gguf.backends.triton.card import card_of
from torch_gguf.backends.triton.launch import geometry, keep, plans
from torch_gguf.backends.triton.unpacker import aligned
from torch_gguf.formats import Format

INTERPRETED = bool(floats.INTERPRETED)

# The most that each kernel takes, as in the table of docs/gpu.md.
GEMV_TOKENS = 4
MOST_GEMV_TOKENS = 16  # with `warp_mma`, or on a card without the GEMM
GEMM_TOKENS = 128
GEMM_TOKENS_ON_HOPPER = 64  # An H200 takes 109 µs for 128 tokens of a 14,336 x 4,096 Q4_K, and 74 through cuBLAS.
GEMV_SLOTS = 64

_proven = functools.partial(proven_matmul, "triton")


@_proven
def dequantize(blocks: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    return decode.rows(aligned(blocks, format), None, format, dtype)


@_proven
def gather(blocks: Tensor, ids: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    return decode.rows(aligned(blocks, format), ids, format, dtype)


def _has_gemm(x: Tensor) -> bool:
    return card_of(x.device).has_tensor_cores(x.dtype)


def _suits_gemm(x: Tensor) -> bool:
    most = GEMM_TOKENS_ON_HOPPER if card_of(x.device).architecture == 90 else GEMM_TOKENS
    return x.numel() <= most * x.shape[-1] and _has_gemm(x)


def _suits_gemv(x: Tensor, layers: Sequence[Layer]) -> bool:
    if (tokens := x.numel() // x.shape[-1]) > MOST_GEMV_TOKENS:
        return False
    by_mma = [gemv.suits_mma(card_of(x.device), x, len(blocks)) for blocks, _, _ in layers]
    if any(by_mma):  # Each layer must get the bits that it would alone.
        return all(by_mma)
    return tokens <= GEMV_TOKENS or not _has_gemm(x)


def _run(
    kernel: Any, x: Tensor, layers: Sequence[Layer], ids: Tensor | None, **choices: Hashable
) -> tuple[Tensor, ...]:
    """Runs one of the three matmuls, by a plan that is made once for each geometry."""
    x = x.clone() if x.data_ptr() & 15 else x
    layers = [(aligned(blocks, format), bias, format) for blocks, bias, format in layers]
    key: Hashable
    if len(layers) == 1 and ids is None and "fast" in choices:  # as `repeat_linear` looks for it
        key = _key(x, *layers[0]), choices["fast"]
    else:
        key = kernel, *choices.items(), ids if ids is None else geometry(ids), *(_key(x, *layer) for layer in layers)
    if (plan := plans.get(key)) is None:
        plan = keep(key, x.device, kernel.Plan(x, layers, ids, **choices))
    blocks, biases, _ = zip(*layers, strict=True)
    return plan(x, blocks, biases, ids)


def _key(x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format) -> Hashable:
    return geometry(x), geometry(blocks), bias if bias is None else geometry(bias), format.name


def repeat_linear(x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format, fast: bool) -> Tensor | None:
    """`linear`, if tensors of this geometry have been through it before. They then need no checks. Otherwise None."""
    plan = plans.get((_key(x, blocks, bias, format), fast))
    return plan(x, (blocks,), (bias,), None)[0] if plan else None


@_proven
def linear(x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format, fast: bool) -> Tensor:
    layers = [(blocks, bias, format)]
    kernel = gemv if _suits_gemv(x, layers) else gemm if _suits_gemm(x) else chunked
    return _run(kernel, x, layers, None, fast=fast)[0]


@_proven
def linears(x: Tensor, layers: Sequence[Layer], fast: bool) -> Sequence[Tensor] | None:
    """`linear` for each layer in one launch, or None if there are too many tokens for that."""
    return _run(gemv, x, layers, None, fast=fast) if _suits_gemv(x, layers) else None


@_proven
def gated_linear(x: Tensor, gate: Layer, up: Layer, activation: str) -> Tensor | None:
    """The fast `activation(gate(x)) * up(x)` in one launch, or None if there are too many tokens for that."""
    return _run(gemv, x, [gate, up], None, fast=True, activation=activation)[0] if _suits_gemv(x, [gate, up]) else None


@_proven
def linear_backward(grad: Tensor, blocks: Tensor, format: Format, fast: bool) -> Tensor:
    if _suits_gemm(grad):
        return _run(gemm, grad, [(blocks, None, format)], None, backward=True)[0]
    return chunked.linear_backward(grad, aligned(blocks, format), format)


@_proven
def experts(x: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
    has_gemm = _has_gemm(x)
    if ids.numel() <= (min(GEMV_SLOTS, 2 * len(blocks)) if has_gemm else 8 * len(blocks)):
        return _run(gemv, x, [(blocks, None, format)], ids, fast=fast)[0]
    if has_gemm:
        return _run(gemm, x, [(blocks, None, format)], ids, fast=fast)[0]
    return panels.experts_in_batches(dequantize, x, blocks, ids, format, backward=False)


@_proven
def experts_backward(grad: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
    if _has_gemm(grad):
        return _run(gemm, grad, [(blocks, None, format)], ids, backward=True)[0]
    return panels.experts_in_batches(dequantize, grad, blocks, ids, format, backward=True)
