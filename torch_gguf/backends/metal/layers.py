"""The fused layer operations on Metal kernels, each behind its proof. `reference_layers` says what each computes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends import reference_layers
from torch_gguf.backends.metal import matmul, recurrent, softmax_attention
from torch_gguf.backends.metal.launch import LANES, cdiv, check_device, kernel
from torch_gguf.backends.proving import proven_layer
from torch_gguf.backends.shapes import check_fit, check_hadamard, check_rotation, strides_as, with_rows

_LARGEST_HADAMARD_BLOCK = 4096  # in half of a threadgroup's memory

_proven = functools.partial(proven_layer, "metal")

attention = _proven(softmax_attention.attention)
half_linear = _proven(matmul.half_linear)
causal_conv = _proven(recurrent.causal_conv)
delta_rule = _proven(recurrent.delta_rule)


def __getattr__(name: str) -> Any:
    """An operation without a kernel here, such as the loss, runs on torch's."""
    return getattr(reference_layers, name)


def _layout(x: Tensor, like: Tensor | None = None) -> tuple[int, ...]:
    """A `Layout` of common.metal. `x` may broadcast `like`."""
    return _layout_of(x.shape, x.stride(), x.dtype, (x if like is None else like).shape)


@functools.lru_cache(1024)  # An eager step asks a dozen times in each layer.
def _layout_of(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, like: torch.Size) -> tuple[int, ...]:
    leading = (1, 1, 1, *like[:-1])[-3:]
    return *leading[1:], *strides_as(torch.empty_strided(shape, strides, dtype=dtype, device="meta"), leading)


def _rows(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


@_proven
def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, offset: float) -> Tensor:
    check_fit(weight is None or weight.shape == x.shape[-1:], x, weight)
    check_device(x, weight)
    out, x, width = x.new_empty(x.shape), with_rows(x), x.shape[-1]
    gain, simd_groups = x if weight is None else with_rows(weight), min(8, cdiv(width, 4 * LANES))
    norm = kernel("rms_norm", DTYPE=x.dtype, WEIGHT=gain.dtype, HAS_WEIGHT=weight is not None, SIMD_GROUPS=simd_groups)
    norm.over_groups(1, _rows(x), out, x, gain, _layout(x), width, float(epsilon), float(offset))
    return out


@_proven
def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    check_fit(gate.shape == up.shape, gate, up)
    check_device(gate, up)
    out, gate, up, width = gate.new_empty(gate.shape), with_rows(gate), with_rows(up), gate.shape[-1]
    activate = kernel("gated", DTYPE=gate.dtype, UP=up.dtype, ACTIVATION=activation)
    activate.over_values(width, _rows(gate), out, gate, up, _layout(gate), _layout(up), width)
    return out


@_proven
def rotate_each(inputs: Sequence[Tensor], cos: Tensor, sin: Tensor, half: int, transposed: bool) -> list[Tensor]:
    """`rotate` for one or two tensors of one width and dtype, in one dispatch."""
    check_rotation(inputs, cos, sin, half)
    check_fit(len(inputs) <= 2 and inputs[0].dtype == inputs[-1].dtype and cos.dtype == sin.dtype, *inputs, cos, sin)
    check_device(*inputs, cos, sin)
    outs, cos, sin, width = [x.new_empty(x.shape) for x in inputs], with_rows(cos), with_rows(sin), inputs[0].shape[-1]
    each = [
        (out, x, (*_layout(x), *_layout(cos, x), *_layout(sin, x), _rows(x)))
        for out, x in zip(outs, map(with_rows, inputs), strict=True)
    ]
    rotation = width, half, cos.shape[-1] - half, int(transposed)
    turn = kernel("rotate_halves", DTYPE=inputs[0].dtype, ANGLE=cos.dtype)
    turn.over_values(width, sum(map(_rows, inputs)), cos, sin, rotation, *each[0], *each[-1])
    return outs


def rotate(x: Tensor, cos: Tensor, sin: Tensor, half: int, transposed: bool) -> Tensor:
    return rotate_each([x], cos, sin, half, transposed)[0]


@_proven
def hadamard(x: Tensor, signs: Tensor | None, block: int, inverse: bool) -> Tensor:
    check_hadamard(x, signs, block)
    if block > _LARGEST_HADAMARD_BLOCK:
        return reference_layers.hadamard(x, signs, block, inverse)
    check_device(x, signs)
    out, x, given, width = x.new_empty(x.shape), with_rows(x), x if signs is None else with_rows(signs), x.shape[-1]
    when = {"SIGNS_FIRST": signs is not None and not inverse, "SIGNS_LAST": signs is not None and bool(inverse)}
    simd_groups = min(8, cdiv(block, 2 * LANES))
    transform = kernel("hadamard", DTYPE=x.dtype, SIGN=given.dtype, BLOCK=block, SIMD_GROUPS=simd_groups, **when)
    transform.over_groups(width // block, _rows(x), out, x, given, _layout(x), width)
    return out


@_proven
def store(caches: Sequence[Tensor], states: Sequence[Tensor], slots: Tensor | None) -> None:
    dtypes = {(cache.dtype, new.dtype) for cache, new in zip(caches, states, strict=True)}
    if slots is not None or len(caches) != 2 or len(dtypes) > 1:  # An eager step writes two runs of slots.
        return reference_layers.store(caches, states, slots)
    check_device(*caches, *states)
    copies: list[Any] = []
    for cache, new in zip(caches, map(with_rows, states), strict=True):
        check_fit(cache.shape == new.shape and cache.stride(3) == 1, cache, new)
        copies += cache, new, (*_layout(cache), *_layout(new), _rows(new), new.shape[3])
    copy = kernel("store", CACHED=caches[0].dtype, DTYPE=states[0].dtype)
    return copy.over_values(max(new.shape[3] for new in states), max(map(_rows, states)), *copies)
