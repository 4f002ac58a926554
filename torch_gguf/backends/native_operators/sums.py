"""Rules for operators that sum along a dimension: reductions, norms, softmax, attention and small matmuls."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends.extension import Call
from torch_gguf.backends.native_operators.elementwise import copy, pointwise
from torch_gguf.backends.native_operators.layout import Calls, Rules, around, require

_SUM, _MEAN, _LARGEST = range(3)  # `Reduction` in csrc/tensor_ops.h
_FEW_ROWS, _FEW_PRODUCTS = 4, 1 << 22  # Beyond both, torch's GEMM is faster.


def _rows(dim: int, *tensors: Tensor) -> list[Tensor]:
    return [x.mT for x in around(dim, *tensors)]


def _reduce(
    kind: int, out: Tensor, x: Tensor, dims: Sequence[int] = (), keepdim: bool = False, dtype: Any = None
) -> list[Call]:
    require(dims and len(dims) == 1 and x.dim())
    out = out if keepdim else out.unsqueeze(dims[0])
    if kind == _SUM and not x.is_floating_point():
        running = out.new_empty(x.shape)
        return _cumsum(running, x, dims[0]) + copy(out, running.narrow(dims[0], -1, 1))
    require(x.is_floating_point() and out.is_floating_point())
    target, source = around(dims[0], out, x)
    return [("reduce", target, kind, source, None)]


def _cumsum(out: Tensor, x: Tensor, dim: int, dtype: Any = None) -> list[Call]:
    require(not (out.is_floating_point() or x.is_floating_point()))
    return [("accumulate", *_rows(dim, out, x), None)]


def _cummax(outs: Any, x: Tensor, dim: int) -> Calls:
    require(not x.is_floating_point())
    return [("accumulate", *_rows(dim, outs[0], x, outs[1]))]


def _softmax(out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> Calls:
    require(x.dim())
    if out.stride(dim) == 1:
        return [("softmax", *_rows(dim, out, x))]
    by_rows = out.new_empty(out.movedim(dim, -1).shape).movedim(-1, dim)
    return [("softmax", *_rows(dim, by_rows, x)), *copy(out, by_rows)]


def _centred(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor, list[Call]]:
    """`x` less its mean, and that mean, in float32, with the calls that make them."""
    require(dims and x.dim())
    wide = x.new_empty(x.shape, dtype=torch.float32)
    mean = wide.new_empty(wide.narrow(dims[0], 0, 1).shape)
    return wide, mean, _reduce(_MEAN, mean, x, dims, True) + pointwise("sub", wide, x, mean)


def _layer_norm(outs: Any, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> Calls:
    """Lowers a layer norm, without the mean and the deviation that only a backward pass would read."""
    require(len(shape) == 1 and x.dim() <= 4 and (weight is None or weight.is_contiguous()))
    wide, _, calls = _centred(x, [-1])
    calls.append(("rms_norm", wide, wide, weight, epsilon, 0.0))
    return calls + (copy(outs[0], wide) if bias is None else pointwise("add", outs[0], wide, bias))


def _deviation(
    out: Tensor, x: Tensor, dims: Sequence[int] = (), correction: Any = None, keepdim: bool = False
) -> Calls:
    wide, total, calls = _centred(x, dims)
    calls += pointwise("mul", wide, wide, wide) + _reduce(_SUM, total, wide, dims, True)
    calls += pointwise("div", total, total, max(x.shape[dims[0]] - (1 if correction is None else correction), 0))
    return calls + pointwise("sqrt", out.view(total.shape), total)


def _length(
    out: Tensor, x: Tensor, order: float = 2, dims: Sequence[int] = (), keepdim: bool = False, **kwargs: Any
) -> Calls:
    require(order == 2)
    squares, total = (each.new_empty(each.shape, dtype=torch.float32) for each in (x, out))
    calls = pointwise("mul", squares, x, x) + _reduce(_SUM, total, squares, dims, keepdim)
    return calls + pointwise("sqrt", out, total)


def weighted_sum(out: Tensor, x: Tensor, factors: Tensor) -> list[Call]:
    """`out[i, j] = factors[i, j] @ x[i, j]`, where `x` may be shared along `i` and `j`."""
    return [("reduce", out[:, :, None], _SUM, x.expand(*out.shape[:2], -1, -1), factors[..., None])]


def matmul(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None) -> list[Call]:
    if a.shape[-1] <= 1 and bias is None:
        return pointwise("mul", out, a, b) if a.shape[-1] else copy(out, 0)
    require(a.is_floating_point() and (a.shape[-2] <= _FEW_ROWS or a.shape[-2] * b.numel() <= _FEW_PRODUCTS))
    if a.dim() == 2 and b.shape[1] == 1 and bias is None:
        out, a, b = out.T, b.T, a.T
    has_even_rows = a.dim() == 2 or a.shape[1] == 1 or a.is_contiguous()
    if not (a.stride(-1) == b.stride(-2) == 1 and has_even_rows and out.is_contiguous()):
        require(bias is None and out.numel() * a.shape[-1] * (1 if b.dtype == torch.float32 else 64) <= _FEW_PRODUCTS)
        out, a, b = (x if x.dim() == 3 else x[None] for x in (out, a, b))
        return weighted_sum(out, b[:, None], a)
    if a.dim() == 3:
        ids = torch.arange(len(a), device=a.device).repeat_interleave(a.shape[1])
        return [("dense_linear", out.flatten(0, 1), a.flatten(0, 1), b.mT, None, ids)]
    require(bias is None or (bias.shape == out.shape[1:] and bias.is_contiguous()))
    return [("dense_linear", out, a, b.T, bias, None)]


def _added_matmul(out: Tensor, start: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Calls:
    if beta == alpha == 1 and start.dim() == 1 and a.dim() == 2 and b.stride(0) == 1:
        return matmul(out, a, b, start)
    require(beta != 0)  # which would ignore a NaN
    product, scaled = (out.new_empty(out.shape, dtype=torch.float32) for _ in range(2))
    calls = matmul(product, a, b) + pointwise("mul", product, product, alpha) + pointwise("mul", scaled, start, beta)
    return calls + pointwise("add", out, product, scaled)


def _convolution(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Calls:
    """Lowers a depthwise convolution in one dimension."""
    stride, padding, dilation, transposed, _, groups = settings
    require(x.dim() == 3 and groups == x.shape[1] == out.shape[1] and list(stride) == [1] and not transposed)
    padded, wide = x.new_empty((*x.shape[:2], x.shape[2] + 2 * padding[0])), torch.empty_like(out, dtype=torch.float32)
    windows = padded.unfold(2, out.shape[2], dilation[0])
    calls = copy(padded, 0) + copy(padded.narrow(2, padding[0], x.shape[2]), x)
    calls += weighted_sum(wide, windows, weight.transpose(0, 1))
    return calls + (copy(out, wide) if bias is None else pointwise("add", out, wide, bias[:, None]))


def _attention(
    outs: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Calls:
    """Lowers attention over 16-bit keys, without the second result, which only a backward pass would read."""
    require(key.itemsize == 2 and not dropout_p and key.shape[:3] == value.shape[:3] and len(key) == len(query))
    require(all(x is None or x.stride(-1) == 1 for x in (outs[0], query, key, value, attn_mask)))
    require(attn_mask is None or attn_mask.shape[-1] == key.shape[2])
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return [("attention", outs[0].transpose(1, 2), query, key, value, attn_mask, None, scale, 0.0, is_causal)]


RULES: Rules = {
    "sum.dim_IntList": functools.partial(_reduce, _SUM),
    "mean.dim": functools.partial(_reduce, _MEAN),
    "amax": functools.partial(_reduce, _LARGEST),
    "cumsum": _cumsum,
    "cummax": _cummax,
    "_softmax": _softmax,
    "native_layer_norm": _layer_norm,
    "std.correction": _deviation,
    "linalg_vector_norm": _length,
    "mm.default": matmul,
    "bmm.default": matmul,
    "addmm.default": _added_matmul,
    "baddbmm.default": _added_matmul,
    "convolution.default": _convolution,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
}
