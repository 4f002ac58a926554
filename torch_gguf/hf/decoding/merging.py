"""Merges neighbouring launches of a step on a GPU, where each one costs microseconds however little it does."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_gguf.hf.decoding.lowering import Chainable

MERGED_ENTRIES = 2  # So many become one, so a buffer that the first reads must outlast the others.


def merge_launches(entries: list[Any]) -> list[Any]:
    """Returns an attached tape's entries with neighbouring launches merged. Only chains may change the last bits."""
    merged: list[Any] = []
    for entry in entries:
        merge = _MERGES.get(_kernel_name(entry))
        if merge and merged and (both := merge(merged[-1], entry)):
            merged[-1] = both
        else:
            merged.append(entry)
    if not any(isinstance(entry, Chainable) for entry in merged):
        return merged
    from torch_gguf.hf.decoding.chaining import join_chains  # which imports Triton

    return join_chains(merged)


def _kernel_name(entry: Any) -> str:
    return entry[0].kernel.fn.__name__ if isinstance(entry, tuple) and not isinstance(entry[0], str) else ""


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and _layout(a) == _layout(b)


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.dtype, x.shape, [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def _add_and_normalize(addition: Any, norm: tuple[Any, ...]) -> Any:
    from torch_gguf.backends.triton.layers import add_and_normalize

    addition = addition.in_torch if isinstance(addition, Chainable) else addition
    if getattr(addition, "func", None) is not torch.ops.aten.add.out or addition.keywords.keys() != {"out"}:
        return None
    total, (_, out, _, x, _, *settings) = addition.keywords["out"], norm
    if not all(isinstance(term, Tensor) and _layout(term) == _layout(out) for term in (*addition.args, total)):
        return None
    return functools.partial(add_and_normalize, out, total, *addition.args, *settings) if _is_same(x, total) else None


def _rotate_and_store(rotation: Any, store: tuple[Any, ...]) -> Any:
    from torch_gguf.backends.triton.layers import rotate_and_store

    if _kernel_name(rotation) != "rotate_kernel":
        return None
    (launch, outs, *inputs), (_, caches, (keys, values), slots) = rotation, store
    if len(outs) != 2 or not _is_same(outs[1], keys) or keys.shape != values.shape:
        return None
    if any(values.untyped_storage() is out.untyped_storage() for out in outs):
        return None
    return functools.partial(rotate_and_store, outs, *inputs, caches, values, slots, launch.settings[-1])


_MERGES = {"rms_norm_kernel": _add_and_normalize, "store_kernel": _rotate_and_store}
