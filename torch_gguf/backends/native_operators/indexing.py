"""Rules for operators that find indices, or move values by them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends.extension import Call
from torch_gguf.backends.native_operators.elementwise import copy, pointwise
from torch_gguf.backends.native_operators.layout import Calls, Rules, around, require

_FIRST_OF_TIES = 2  # `Ranking` in csrc/tensor_ops.h, where 0 is unsorted and 1 is sorted


def _top_k(outs: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: int = True) -> Calls:
    require(largest and x.is_floating_point() and x.dim())
    return [("top_k", *(each.mT for each in around(dim, *outs, x)), sorted)]


def _max(outs: Any, x: Tensor, dim: int, keepdim: bool = False) -> Calls:
    require(x.dim())
    return _top_k([out if keepdim else out.unsqueeze(dim) for out in outs], x, 1, dim, sorted=_FIRST_OF_TIES)


def _search(out: Tensor, sorted: Tensor, x: Any, out_int32: bool = False, right: bool = False, **others: Any) -> Calls:
    require(not others and 1 < x.dim() == sorted.dim() and not (x.is_floating_point() or sorted.is_floating_point()))
    return [("search", *(each.mT for each in around(-1, out, sorted, x)), right)]


def _gather(out: Tensor, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> list[Call]:
    require(index.dtype == torch.int64)
    return [("take", *around(dim, out, index, x))]


def _select(out: Tensor, x: Tensor, dim: int, index: Tensor) -> list[Call]:
    """`x` indexed along one dimension, which the index's own replace."""
    require(x.dim() and index.dtype == torch.int64)
    dim, after = dim % x.dim(), x.dim() - dim % x.dim() - 1
    out = out.view(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]) if index.dim() == 0 else out
    index = index[(..., *[None] * after)].expand(out.shape)
    source = x.movedim(dim, -1)[(*[slice(None)] * dim, *[None] * (out.dim() - x.dim() + 1))]
    return _gather(out[..., None], source.expand(*out.shape, -1), -1, index[..., None])


def _pick(out: Tensor, matrix: Tensor, rows: Tensor, columns: Tensor) -> list[Call]:
    """`matrix[rows, columns]`."""
    chosen = matrix.new_empty((*rows.shape, matrix.shape[1]))
    last = _gather(out[..., None], chosen.expand(*out.shape, -1), -1, columns.expand(out.shape)[..., None])
    return _select(chosen, matrix, 0, rows) + last


def _joined(x: Tensor, indices: Sequence[Any]) -> tuple[Tensor, Tensor, list[Call]]:
    """`x` with its first two dimensions as one, the index into that, and the calls that make it from theirs."""
    require(len(indices) == 2 and all(each is not None for each in indices) and x.is_contiguous())
    places = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[:2])
    index = places.new_empty(torch.broadcast_shapes(*(each.shape for each in indices)))
    return x.flatten(0, 1), index, _pick(index, places, *indices)


def _index(out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> Calls:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1:
        return _select(out, x, *given[0])
    if x.dim() == 2:
        return _pick(out, x, given[0][1], given[1][1])
    whole = x if x.is_contiguous() else x.new_empty(x.shape)
    rows, index, calls = _joined(whole, indices)
    return copy(whole, x) + calls + _select(out, rows, 0, index)


def _flip(out: Tensor, x: Tensor, dims: Sequence[int]) -> Calls:
    require(len(dims) == 1 and x.dim())
    return _select(out, x, dims[0], torch.arange(x.shape[dims[0]] - 1, -1, -1, device=x.device))


def _index_put(out: Tensor, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Calls:
    if len(indices) == 1 and indices[0].dtype == torch.bool:  # x[mask] = value
        require(not accumulate and indices[0].shape == out.shape and values.dim() == 0)
        return pointwise("where", out, indices[0], values, x)
    rows, index, calls = _joined(out, indices)
    require(not accumulate and values.dtype == out.dtype and values.dim() <= index.dim() + rows.dim() - 1)
    spread = values.new_empty((*index.shape, *rows.shape[1:]))
    writes = _index_copy(rows, rows, 0, index.flatten(), spread.view(-1, *rows.shape[1:]))
    return copy(out, x) + calls + copy(spread, values) + writes


def _scatter(out: Tensor, x: Tensor, dim: int, index: Tensor, source: Any, adds: bool = False) -> list[Call]:
    require(index.dtype == torch.int64 and (not adds or out.dtype == torch.float32))
    if not isinstance(source, Tensor):
        source = out.new_full((), source).expand(index.shape)
    index, source, target = around(dim, index, source.as_strided(index.shape, source.stride()), out)
    return [*copy(out, x), ("put", target, index, source, adds)]


def _index_copy(out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor) -> list[Call]:
    require(x.dim())
    return _scatter(out, x, dim, index[(..., *[None] * (x.dim() - dim % x.dim() - 1))].expand(source.shape), source)


RULES: Rules = {
    "topk": _top_k,
    "max.dim": _max,
    "searchsorted.Tensor": _search,
    "flip": _flip,
    "gather": _gather,
    "index_select": _select,
    "embedding": lambda out, weight, ids, *settings: _select(out, weight, 0, ids),
    "index.Tensor": _index,
    "index_put": _index_put,
    "scatter.src": _scatter,
    "scatter.value": _scatter,
    "scatter_add": lambda *arguments: _scatter(*arguments, adds=True),  # type: ignore[misc]
    "index_copy": _index_copy,
}
