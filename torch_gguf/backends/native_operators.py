"""torch's general operators as calls of the CPU kernels, so that a replayed step never has to return to Python.

The masks, angles, routers and scales of all families are made of these few. Each rule takes the operator's result, and
then its arguments. It returns None for a case that the kernels lack, and torch then runs that one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends.extension import Call

Calls = list[Call] | None

# In the order of the enums in csrc/tensor_ops.h.
_UNARY = "exp", "sigmoid", "silu", "gelu_tanh", "tanh", "softplus", "log", "sqrt", "rsqrt", "cos", "sin"
_BINARY = "add", "sub", "mul", "div", "minimum", "maximum", "eq", "ne", "lt", "le", "logical_and", "logical_or"
_POINTWISE = {name: code for code, name in enumerate((*_UNARY, "copy", *_BINARY, "where"))}
_SUM, _MEAN, _LARGEST = range(3)
_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool
_FEW_ROWS, _FEW_PRODUCTS = 4, 1 << 22  # Beyond both, torch's GEMM is faster.


class _Unsupported(Exception):
    pass


def as_kernels(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Calls:
    """Calls that leave what `func(*args, **kwargs)` gave in the memory of its `result`, or None. They are not run.

    An operator that works in place need not have run either.
    """
    rule = _rule_for(func)
    if rule is None:
        return None
    outputs = result if isinstance(result, tuple | list) else (result,)
    inputs = [each for value in (*args, *kwargs.values()) for each in (value if type(value) is list else (value,))]
    tensors = [each for each in (*outputs, *inputs) if isinstance(each, Tensor)]
    if not all(x.dtype in _DTYPES and x.is_cpu and not x.is_neg() for x in tensors):
        return None
    if not outputs[0].numel():
        return []
    try:
        return rule(result, *args, **kwargs) if rule in (_cat, _fill) or all(map(Tensor.numel, tensors)) else None
    except _Unsupported:
        return None


@functools.cache
def _rule_for(func: Any) -> Callable[..., Calls] | None:
    if func.namespace != "aten" or any(argument.is_out for argument in func._schema.arguments):
        return None
    name = func.overloadpacket.__name__.removesuffix("_")
    return _RULES.get(f"{name}.{func._overloadname}") or _RULES.get(name)


def _require(condition: Any) -> None:
    if not condition:
        raise _Unsupported


def _merged(shape: Sequence[int], strides: list[Sequence[int]], most: int) -> tuple[list[int], list[list[int]]]:
    """The same elements of several tensors in exactly `most` dimensions, with the first one's densest last."""
    sizes, merged = list[int](), list[list[int]]()
    for dim in sorted((dim for dim, size in enumerate(shape) if size > 1), key=lambda dim: -strides[0][dim]):
        steps = [each[dim] for each in strides]
        if merged and merged[-1] == [step * shape[dim] for step in steps]:
            sizes[-1], merged[-1] = sizes[-1] * shape[dim], steps
        else:
            sizes.append(shape[dim])
            merged.append(steps)
    _require(len(sizes) <= most)
    missing = most - len(sizes)
    return [1] * missing + sizes, [[0] * missing + [steps[i] for steps in merged] for i in range(len(strides))]


def _around(dim: int, *tensors: Tensor) -> list[Tensor]:
    """The tensors in four dimensions, of which `dim` is the third. The first one's other sizes count for all."""
    _require(tensors[0].dim())
    shape = list(tensors[0].shape)
    shape[dim] = 1
    (a, b, c), strides = _merged(shape, [x.stride() for x in tensors], 3)
    return [
        x.as_strided((a, b, x.shape[dim], c), (*steps[:2], x.stride(dim), steps[2]))
        for x, steps in zip(tensors, strides, strict=True)
    ]


def _pointwise(name: str, out: Tensor, *inputs: Any) -> list[Call]:
    tensors = [out, *(x if isinstance(x, Tensor) else _scalar(name, x, inputs) for x in inputs)]
    if any(x.dim() > 4 for x in tensors) or (out.dim() and out.numel() > out.shape[-1]):
        sizes, strides = _merged(out.shape, [x.expand(out.shape).stride() for x in tensors], 4)
        tensors = [x.as_strided(sizes, steps) for x, steps in zip(tensors, strides, strict=True)]
    return [("pointwise", tensors[0], _POINTWISE[name], *tensors[1:])]


def _scalar(name: str, value: float, beside: Sequence[Any]) -> Tensor:
    """torch rounds a scalar to a 16-bit tensor's dtype, except as a factor."""
    dtypes = [x.dtype for x in beside if isinstance(x, Tensor) and x.is_floating_point() and name not in ("mul", "div")]
    dtype = dtypes[0] if dtypes else torch.float32 if isinstance(value, float) else torch.int64
    return _constant(repr(value), value, dtype)


@functools.lru_cache(1024)
def _constant(spelling: str, value: float, dtype: torch.dtype) -> Tensor:
    """The spelling tells zeros of either sign apart."""
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu").to(dtype)


def _plain(name: str, swaps: bool = False) -> Callable[..., Calls]:
    def rule(out: Tensor, *inputs: Any, alpha: float = 1, rounding_mode: str | None = None) -> Calls:
        _require(alpha == 1 and rounding_mode is None and len(inputs) == (1 if name in _UNARY else 2))
        return _pointwise(name, out, *(reversed(inputs) if swaps else inputs))

    return rule


def _copy(out: Tensor, source: Any) -> list[Call]:
    return [] if source is out else _pointwise("copy", out, source)


def _fill(out: Tensor, *args: Any, **kwargs: Any) -> Calls:
    return _copy(out, out[(0,) * out.dim()].clone())


def _cat(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Calls:
    parts = [part for part in parts if part.numel()]
    targets = out.split([part.shape[dim] for part in parts], dim)
    return [call for target, part in zip(targets, parts, strict=True) for call in _copy(target, part)]


def _pad(out: Tensor, x: Tensor, padding: Sequence[int], value: float = 0) -> Calls:
    inner = out
    for dim, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        x = x.narrow(-dim, max(-before, 0), x.shape[-dim] + min(before, 0) + min(after, 0))
        inner = inner.narrow(-dim, max(before, 0), x.shape[-dim])
    _require(x.numel())
    return _copy(out, value) + _copy(inner, x)


def _repeat(out: Tensor, x: Tensor, counts: Sequence[int]) -> Calls:
    sizes = (1,) * (out.dim() - x.dim()) + x.shape
    target = out.view([size for pair in zip(counts, sizes, strict=True) for size in pair])
    return _copy(target, x.view([size for own in sizes for size in (1, own)]))


def _clamp(out: Tensor, x: Tensor, min: Any = None, max: Any = None) -> Calls:
    calls = [] if min is None else _pointwise("maximum", out, x, min)
    return calls if max is None else calls + _pointwise("minimum", out, out if calls else x, max)


def _power(out: Tensor, x: Tensor, exponent: float) -> Calls:
    if exponent == 3:
        square = torch.empty_like(x, dtype=torch.float32 if x.is_floating_point() else x.dtype)
        return _pointwise("mul", square, x, x) + _pointwise("mul", out, square, x)
    _require(exponent in (2, 0.5, -0.5))
    return _pointwise("mul", out, x, x) if exponent == 2 else _pointwise("sqrt" if exponent > 0 else "rsqrt", out, x)


def _on_flags(name: str, *constants: int) -> Callable[..., Calls]:
    return lambda out, *inputs: _pointwise(name, out, *inputs, *constants) if out.dtype == torch.bool else None


def _reduction(kind: int) -> Callable[..., Calls]:
    def rule(
        out: Tensor, x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
    ) -> Calls:
        if not (dims and len(dims) == 1 and x.dim() and x.is_floating_point() and out.is_floating_point()):
            return None
        target, source = _around(dims[0], out if keepdim else out.unsqueeze(dims[0]), x)
        return [("reduce", target, kind, source)]

    return rule


def _rows(*tensors: Tensor) -> list[Tensor]:
    return [x.mT for x in _around(-1, *tensors)]


def _softmax(out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> Calls:
    _require(x.dim() and dim in (-1, x.dim() - 1))
    return [("softmax", *_rows(out, x))]


def _top_k(outs: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Calls:
    _require(largest and x.is_floating_point() and x.dim())
    return [("top_k", *(each.mT for each in _around(dim, *outs, x)), sorted)]


def _layer_norm(outs: Any, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> Calls:
    """Only a backward pass would read the second and third result."""
    _require(len(shape) == 1 and x.dim() <= 4 and (weight is None or weight.is_contiguous()))
    wide, mean = x.new_empty(x.shape, dtype=torch.float32), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    calls = [*(_reduction(_MEAN)(mean, x, [-1], True) or ()), *_pointwise("sub", wide, x, mean)]
    calls.append(("rms_norm", wide, wide, weight, epsilon, 0.0))
    return calls + (_copy(outs[0], wide) if bias is None else _pointwise("add", outs[0], wide, bias))


def _gather(out: Tensor, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> list[Call]:
    return [("take", *_around(dim, out, index, x))]


def _select(out: Tensor, x: Tensor, dim: int, index: Tensor) -> list[Call]:
    """`x` indexed along one dimension, which the index's own replace."""
    _require(x.dim() and index.dtype == torch.int64)
    dim, after = dim % x.dim(), x.dim() - dim % x.dim() - 1
    out = out.view(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]) if index.dim() == 0 else out
    index = index[(..., *[None] * after)].expand(out.shape)
    source = x.movedim(dim, -1)[(*[slice(None)] * dim, *[None] * (out.dim() - x.dim() + 1))]
    return _gather(out[..., None], source.expand(*out.shape, -1), -1, index[..., None])


def _index(out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> Calls:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1:
        return _select(out, x, *given[0])
    _require(len(given) == x.dim() == 2 and given[1][1].dtype == torch.int64)
    (_, rows), (_, columns) = given
    chosen = x.new_empty((*rows.shape, x.shape[1]))
    last = _gather(out[..., None], chosen.expand(*out.shape, -1), -1, columns.expand(out.shape)[..., None])
    return _select(chosen, x, 0, rows) + last


def _scatter(out: Tensor, x: Tensor, dim: int, index: Tensor, source: Any) -> Calls:
    if not isinstance(source, Tensor):
        source = out.new_full((), source).expand(index.shape)
    index, source, target = _around(dim, index, source.as_strided(index.shape, source.stride()), out)
    return [*_copy(out, x), ("put", target, index, source)]


def _index_copy(out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Calls:
    _require(x.dim())
    return _scatter(out, x, dim, index[(..., *[None] * (x.dim() - dim % x.dim() - 1))].expand(source.shape), source)


def _matmul(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Calls:
    if a.shape[-1] == 1 and bias is None:
        return _pointwise("mul", out, a, b)
    _require(a.is_floating_point())
    if a.dim() == 3:
        _require(len(a) <= _FEW_ROWS)
        return [call for each in zip(out, a, b, strict=True) for call in _matmul(*each) or ()]
    if b.shape[1] == 1 and bias is None:
        out, a, b = out.T, b.T, a.T
    _require(a.stride(1) == b.stride(0) == 1 and (out.stride(1) == 1 or out.shape[1] == 1))
    _require(len(a) <= _FEW_ROWS or len(a) * b.numel() <= _FEW_PRODUCTS)
    _require(bias is None or (bias.shape == out.shape[1:] and bias.is_contiguous()))
    return [("dense_linear", out, a, b.T, bias, None)]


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
_RULES: dict[str, Callable[..., Calls]] = {
    **{name: _plain(name) for name in (*_UNARY, *_BINARY)},
    **dict.fromkeys(_FILLS, _fill),
    "fill.Scalar": lambda out, x, value: _copy(out, value),
    "zero": lambda out, x: _copy(out, 0),
    "gt": _plain("lt", swaps=True),
    "ge": _plain("le", swaps=True),
    "rsub": _plain("sub", swaps=True),
    "neg": lambda out, x: _pointwise("mul", out, x, -1),
    "relu": lambda out, x: _pointwise("maximum", out, x, 0),
    "reciprocal": lambda out, x: _pointwise("div", out, 1.0, x),
    "gelu": lambda out, x, approximate="none": _pointwise("gelu_tanh", out, x) if approximate == "tanh" else None,
    "pow.Tensor_Scalar": _power,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda out, x, most: _clamp(out, x, max=most),
    "bitwise_and": _on_flags("logical_and"),
    "bitwise_or": _on_flags("logical_or"),
    "bitwise_not": _on_flags("eq", 0),
    "logical_not": _on_flags("eq", 0),
    "where.self": lambda out, flags, a, b: _pointwise("where", out, flags, a, b),
    "masked_fill": lambda out, x, flags, value: _pointwise("where", out, flags, value, x),
    "arange": lambda out, *args, **kwargs: _copy(out, out.clone()),
    "clone": lambda out, x, **kwargs: _copy(out, x),
    "_to_copy": lambda out, x, **kwargs: _copy(out, x),
    "copy": lambda out, target, source, non_blocking=False: _copy(out, source),
    "cat": _cat,
    "stack": lambda out, parts, dim=0: _cat(out, [part.unsqueeze(dim) for part in parts], dim),
    "constant_pad_nd": _pad,
    "repeat": _repeat,
    "sum.dim_IntList": _reduction(_SUM),
    "mean.dim": _reduction(_MEAN),
    "amax": _reduction(_LARGEST),
    "_softmax": _softmax,
    "topk": _top_k,
    "native_layer_norm": _layer_norm,
    "gather": _gather,
    "index_select": _select,
    "embedding": lambda out, weight, ids, *settings: _select(out, weight, 0, ids),
    "index.Tensor": _index,
    "scatter.src": _scatter,
    "scatter.value": _scatter,
    "index_copy": _index_copy,
    "mm.default": _matmul,
    "bmm.default": _matmul,
    "addmm.default": lambda out, bias, a, b, beta=1, alpha=1: _matmul(out, a, b, bias) if beta == alpha == 1 else None,
}
