"""Rules for operators that work on each element: arithmetic, curves, choices and copies."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends.extension import Call
from torch_gguf.backends.native_operators.layout import Calls, Rules, merged, require

# In the order of `Pointwise` in csrc/tensor_ops.h.
_CURVES = "exp", "sigmoid", "silu", "gelu_tanh", "tanh", "gelu", "softplus", "log", "log1p", "sqrt", "rsqrt"
_UNARY = *_CURVES, "cos", "sin", "floor", "abs", "sign"
_BINARY = "add", "sub", "mul", "div", "pow", "minimum", "maximum", "eq", "ne", "lt", "le", "logical_and", "logical_or"
_OF_INTEGERS = "floor_divide", "remainder", "bitwise_xor"
POINTWISE = {name: code for code, name in enumerate((*_UNARY, "copy", *_BINARY, *_OF_INTEGERS, "where"))}
_INEXACT = {POINTWISE[name] for name in (*_CURVES, "pow")}  # An eager step rounds cosines and sines correctly too.


def is_exact(call: Call) -> bool:
    """Whether this is a pointwise call that gives an eager step's very bits."""
    return call[0] == "pointwise" and call[2] not in _INEXACT


def pointwise(name: str, out: Tensor, *inputs: Any) -> list[Call]:
    tensors = [out, *(x if isinstance(x, Tensor) else _scalar(name, x, inputs, out.device) for x in inputs)]
    if any(x.dim() > 4 for x in tensors) or (out.dim() and out.numel() > out.shape[-1]):
        sizes, strides = merged(out.shape, [x.expand(out.shape).stride() for x in tensors], 4)
        tensors = [x.as_strided(sizes, steps) for x, steps in zip(tensors, strides, strict=True)]
    return [("pointwise", tensors[0], POINTWISE[name], *tensors[1:])]


def _scalar(name: str, value: float, beside: Sequence[Any], device: torch.device) -> Tensor:
    """Makes a tensor of a scalar operand. torch rounds it to a 16-bit tensor's dtype, except as a factor."""
    dtypes = [x.dtype for x in beside if isinstance(x, Tensor) and x.is_floating_point() and name not in ("mul", "div")]
    dtype = dtypes[0] if dtypes else torch.float32 if isinstance(value, float) else torch.int64
    return _constant(repr(value), value, dtype, device)


@functools.lru_cache(1024)
def _constant(spelling: str, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Makes a cached constant. `spelling` is in the key, to tell zeros of either sign apart."""
    exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
    return exact.to(device, dtype)


def _plain(name: str, swaps: bool = False) -> Callable[..., Calls]:
    def rule(out: Tensor, *inputs: Any, alpha: float = 1, rounding_mode: str | None = None) -> Calls:
        require(alpha == 1 and rounding_mode in (None, "floor") and len(inputs) == (1 if name in _UNARY else 2))
        own = "floor_divide" if rounding_mode else name
        require(own not in (_OF_INTEGERS if out.is_floating_point() else ("floor", "pow")))
        return pointwise(own, out, *(reversed(inputs) if swaps else inputs))

    return rule


def copy(out: Tensor, source: Any) -> list[Call]:
    return [] if source is out else pointwise("copy", out, source)


def fill(out: Tensor, *args: Any, **kwargs: Any) -> Calls:
    return copy(out, out[(0,) * out.dim()].clone())


def cat(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Calls:
    parts = [part for part in parts if part.numel()]
    targets = out.split([part.shape[dim] for part in parts], dim)
    return [call for target, part in zip(targets, parts, strict=True) for call in copy(target, part)]


def _pad(out: Tensor, x: Tensor, padding: Sequence[int], value: float = 0) -> Calls:
    inner = out
    for dim, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        x = x.narrow(-dim, max(-before, 0), x.shape[-dim] + min(before, 0) + min(after, 0))
        inner = inner.narrow(-dim, max(before, 0), x.shape[-dim])
    require(x.numel())
    return copy(out, value) + copy(inner, x)


def _repeat(out: Tensor, x: Tensor, counts: Sequence[int]) -> Calls:
    sizes = (1,) * (out.dim() - x.dim()) + x.shape
    target = out.view([size for pair in zip(counts, sizes, strict=True) for size in pair])
    return copy(target, x.view([size for own in sizes for size in (1, own)]))


def _clamp(out: Tensor, x: Tensor, min: Any = None, max: Any = None) -> Calls:
    calls = [] if min is None else pointwise("maximum", out, x, min)
    return calls if max is None else calls + pointwise("minimum", out, out if calls else x, max)


def _power(out: Tensor, x: Tensor, exponent: float) -> Calls:
    if exponent == 3:
        square = torch.empty_like(x, dtype=torch.float32 if x.is_floating_point() else x.dtype)
        return pointwise("mul", square, x, x) + pointwise("mul", out, square, x)
    require(exponent in (2, 0.5, -0.5))
    return pointwise("mul", out, x, x) if exponent == 2 else pointwise("sqrt" if exponent > 0 else "rsqrt", out, x)


def _expm1(out: Tensor, x: Tensor) -> Calls:
    """Computes `expm1` as `tanh(x / 2) * (exp(x) + 1)`, which keeps the digits of a small result."""
    half, whole = x.new_empty((2, *x.shape), dtype=torch.float32)
    calls = pointwise("mul", half, x, 0.5) + pointwise("tanh", half, half)
    return calls + pointwise("exp", whole, x) + pointwise("add", whole, whole, 1.0) + pointwise("mul", out, half, whole)


def _on_flags(name: str, *constants: int) -> Callable[..., Calls]:
    return lambda out, *inputs: pointwise(name, out, *inputs, *constants) if out.dtype == torch.bool else None


def _polar(out: Tensor, length: Tensor, angle: Tensor) -> Calls:
    parts = list(zip(("cos", "sin"), torch.view_as_real(out).unbind(-1), strict=True))
    return [
        call for name, part in parts for call in pointwise(name, part, angle) + pointwise("mul", part, part, length)
    ]


def _complex_product(out: Tensor, x: Tensor, factor: Any) -> Calls:
    require(x.is_complex() and out is not x)
    pairs, product = torch.view_as_real(x), torch.view_as_real(out)
    if isinstance(factor, int | float):
        return pointwise("mul", product, pairs, factor)
    require(isinstance(factor, Tensor) and factor.is_complex())
    (a, b), (c, d), (real, imaginary) = (each.unbind(-1) for each in (pairs, torch.view_as_real(factor), product))
    first, second = real.new_empty((2, *real.shape))
    calls = pointwise("mul", first, a, c) + pointwise("mul", second, b, d) + pointwise("sub", real, first, second)
    calls += pointwise("mul", first, a, d) + pointwise("mul", second, b, c)
    return calls + pointwise("add", imaginary, first, second)


_FILLS = (
    "full",
    "full_like",
    "new_full",
    "ones",
    "ones_like",
    "new_ones",
    "zeros",
    "zeros_like",
    "new_zeros",
    "scalar_tensor",
)
RULES: Rules = {
    **{name: _plain(name) for name in (*_UNARY, *_BINARY, *_OF_INTEGERS)},
    **dict.fromkeys(_FILLS, fill),
    "fill.Scalar": lambda out, x, value: copy(out, value),
    "zero": lambda out, x: copy(out, 0),
    "gt": _plain("lt", swaps=True),
    "ge": _plain("le", swaps=True),
    "rsub": _plain("sub", swaps=True),
    "neg": lambda out, x: pointwise("mul", out, x, -1),
    "relu": lambda out, x: pointwise("maximum", out, x, 0),
    "reciprocal": lambda out, x: pointwise("div", out, 1.0, x),
    "gelu": lambda out, x, approximate="none": pointwise("gelu_tanh" if approximate == "tanh" else "gelu", out, x),
    "pow.Tensor_Scalar": _power,
    "expm1": _expm1,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda out, x, most: _clamp(out, x, max=most),
    "bitwise_and": _on_flags("logical_and"),
    "bitwise_or": _on_flags("logical_or"),
    "bitwise_not": _on_flags("eq", 0),
    "logical_not": _on_flags("eq", 0),
    "where.self": lambda out, flags, a, b: pointwise("where", out, flags, a, b),
    "masked_fill": lambda out, x, flags, value: pointwise("where", out, flags, value, x),
    "arange": lambda out, *args, **kwargs: copy(out, out.clone()),
    "clone": lambda out, x, **kwargs: copy(out, x),
    "_to_copy": lambda out, x, **kwargs: copy(out, x),
    "copy": lambda out, target, source, non_blocking=False: copy(out, source),
    "cat": cat,
    "stack": lambda out, parts, dim=0: cat(out, [part.unsqueeze(dim) for part in parts], dim),
    "constant_pad_nd": _pad,
    "repeat": _repeat,
}
# Packed weights are only moved, and some families keep their rotations as complex numbers.
BYTE_RULES: Rules = {"clone": lambda out, x, **kwargs: copy(out, x) if x.stride(-1) == out.stride(-1) == 1 else None}
COMPLEX_RULES: Rules = {"polar": _polar, "mul": _complex_product}
