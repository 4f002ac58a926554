"""Merges neighbouring launches of a step on a GPU, where each one costs microseconds however little it does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.hf.decoding.lowering import Chainable

MERGED_ENTRIES = 4  # So many become one, so a buffer that the first reads must outlast the others.

Merged = tuple[int, Callable[[], None]]  # how many entries before the last one it replaces too, and the launch


def merge_launches(entries: list[Any]) -> list[Any]:
    """Returns an attached tape's entries with neighbouring launches merged.

    The result has the same bits, unless some entries are `Chainable`, which permits other last bits.
    """
    merged: list[Any] = []
    may_round = any(isinstance(entry, Chainable) for entry in entries)
    for entry in entries:
        merge = _MERGES.get(_kernel_name(entry))
        if merge and merged and (both := merge(merged[-1], entry, merged[-MERGED_ENTRIES:-1] if may_round else [])):
            count, entry = both
            del merged[-count:]
        merged.append(entry)
    if not may_round:
        return merged
    from torch_gguf.hf.decoding.chaining import join_chains  # which imports Triton

    return join_chains(merged)


def _kernel_name(entry: Any) -> str:
    return entry[0].kernel.fn.__name__ if isinstance(entry, tuple) and not isinstance(entry[0], str) else ""


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and _layout(a) == _layout(b)


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.dtype, x.shape, [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def _norms_of(inputs: Sequence[Tensor], entries: list[Any]) -> list[Any]:
    """Returns the last entries as a `Norm` for each input, if they are the norms that write those. Otherwise none."""
    from torch_gguf.backends.triton.layers.norm import Norm

    norms = []
    for input, entry in zip(inputs, entries[-len(inputs) :], strict=False):
        if _kernel_name(entry) == "rms_norm_kernel":
            _, out, _, x, _, weight, epsilon, offset, _ = entry
            rows = x.squeeze()
            has_same_rows = _is_same(out.squeeze(), input.squeeze()) and input.shape[-1] == x.shape[-1]
            if has_same_rows and weight is not None and rows.dim() in (1, 2):
                norms.append(Norm(out, x, rows.stride(0), weight, epsilon, offset))
    return norms if len(norms) == len(inputs) else []


def _add_and_normalize(addition: Any, norm: tuple[Any, ...], earlier: list[Any]) -> Merged | None:
    from torch_gguf.backends.triton.layers import add_and_normalize

    addition = addition.in_torch if isinstance(addition, Chainable) else addition
    if getattr(addition, "func", None) is not torch.ops.aten.add.out or addition.keywords.keys() != {"out"}:
        return None
    total, (_, out, _, x, _, *settings, _) = addition.keywords["out"], norm
    if not all(isinstance(term, Tensor) and _layout(term) == _layout(out) for term in (*addition.args, total)):
        return None
    if not _is_same(x, total):
        return None
    norms = _norms_of(addition.args[1:], earlier)  # as in Gemma's `residual + norm(x)`
    return 1 + len(norms), functools.partial(add_and_normalize, norms, out, total, *addition.args, *settings)


def _rotate_and_store(rotation: Any, store: tuple[Any, ...], earlier: list[Any]) -> Merged | None:
    from torch_gguf.backends.triton.layers import rotate_and_store

    if _kernel_name(rotation) != "rotate_kernel":
        return None
    (launch, outs, *inputs), (_, caches, (keys, values), slots) = rotation, store
    if len(outs) != 2 or not _is_same(outs[1], keys) or keys.shape != values.shape:
        return None
    norms, arguments = _norms_of(inputs[0], earlier), (outs, *inputs, caches, values, slots, launch.settings[-1])
    # Other programs copy the values, and could read them before they are written.
    if any(values.untyped_storage() is out.untyped_storage() for out in (*outs, *(norm.out for norm in norms))):
        return None
    return 1 + len(norms), functools.partial(rotate_and_store, norms, *arguments)


_MERGES = {"rms_norm_kernel": _add_and_normalize, "store_kernel": _rotate_and_store}
