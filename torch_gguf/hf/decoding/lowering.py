"""Turns a recorded torch operator into a call that writes to the same buffers on each replay."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends.extension import Call
from torch_gguf.backends.native_operators import as_kernels
from torch_gguf.backends.selection import is_native
from torch_gguf.internals.of_torch import TO_COPY, schema_of, tree_leaves


@dataclass
class Chainable:
    """A tape's entry that calls one of torch's operators, unless a chain of the equivalent `calls` takes its place."""

    in_torch: Callable[[], Any]
    outputs: list[Tensor]
    calls: list[Call]

    def __call__(self) -> None:
        self.in_torch()


def entries_for(func: Any, target: Tensor, *others: Any) -> list[Any]:
    """Returns the tape's entries for an in-place operator, on our kernels where possible, without running it."""
    has_kernels = is_native(target.new_empty(0, dtype=torch.float32))
    calls = as_kernels(func, (target, *others), {}, target) if has_kernels else None
    return [functools.partial(func, target, *others)] if calls is None else list(calls)


def writing_into(func: Any, args: Any, kwargs: dict[str, Any], outputs: list[Tensor]) -> Callable[[], Any]:
    """Returns a callable that runs `func` and leaves its results in `outputs`."""
    if schema_of(func).is_mutable:
        return functools.partial(func, *args, **kwargs)
    if func in (TO_COPY, torch.ops.aten.clone.default):  # Their own variants would copy twice.
        return functools.partial(torch.ops.aten.copy_.default, outputs[0], args[0])
    if variant := _out_variant(func):
        names = [argument.name for argument in schema_of(variant).arguments if argument.is_out]
        if len(names) == len(outputs):
            return functools.partial(variant, *args, **kwargs, **dict(zip(names, outputs, strict=True)))
    return functools.partial(_call_and_copy, functools.partial(func, *args, **kwargs), outputs)


@functools.cache
def _out_variant(func: Any) -> Any:
    """The overload of an operator that takes `out=` tensors, if it has one."""

    def inputs(op: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in schema_of(op).arguments if not argument.is_out]

    for name in func.overloadpacket.overloads():
        variant = getattr(func.overloadpacket, name)
        outs = [argument for argument in schema_of(variant).arguments if argument.is_out]
        if outs and all(str(out.type) == "Tensor" for out in outs) and inputs(variant) == inputs(func):
            return variant
    return None


def _call_and_copy(call: Callable[[], Any], outputs: list[Tensor]) -> None:
    result = call()
    values = [result] if isinstance(result, Tensor) else [leaf for leaf in tree_leaves(result) if leaf is not None]
    for output, value in zip(outputs, values, strict=True):
        if output.device == value.device:  # During a capture, attention moves its unused random seeds to the GPU.
            output.copy_(value)
