"""How a tape repeats one of torch's operators on the memory of its first result."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch_gguf.backends import extension

aten = torch.ops.aten
_ARITHMETIC = {aten.add.Tensor: "add", aten.mul.Tensor: "multiply"}


def as_kernels(func: Any, args: Any, kwargs: dict[str, Any], out: Any) -> list[extension.Call] | None:
    """Calls of our kernels that give the same bits, if there are any. They spare a return to Python."""
    calls: list[extension.Call]
    if func in _ARITHMETIC and not kwargs and all(getattr(arg, "dtype", None) == out.dtype for arg in args):
        calls = [(_ARITHMETIC[func], out, *args)]
    elif func is aten.copy_.default and isinstance(args[1], Tensor):
        calls = [] if args[1] is args[0] else [("copy", out, args[1])]
    elif func in (aten._to_copy.default, aten.clone.default):
        calls = [("copy", out, args[0])]
    elif func is aten.index_copy_.default and out.dim() == 4 and args[1] == 2:
        calls = [("scatter", out, args[2], args[3])]
    elif func is aten.cat.default and all(part.numel() for part in args[0]):
        dim = args[1] if len(args) > 1 else 0
        targets = out.split([part.shape[dim] for part in args[0]], dim)
        calls = [("copy", target, part) for target, part in zip(targets, args[0], strict=True)]
    else:
        return None
    try:  # The kernels know which tensors they take, and each of these calls may run twice.
        for call in calls:
            extension.run(*call)
    except ValueError:
        return None
    return calls


def into(func: Any, args: Any, kwargs: dict[str, Any], outputs: list[Tensor]) -> Callable[[], Any]:
    """A call of `func` that leaves its results in `outputs`."""
    if func._schema.is_mutable:
        return functools.partial(func, *args, **kwargs)
    if variant := _out_variant(func):
        names = [argument.name for argument in variant._schema.arguments if argument.is_out]
        if len(names) == len(outputs):
            return functools.partial(variant, *args, **kwargs, **dict(zip(names, outputs, strict=True)))
    return functools.partial(_call_and_copy, functools.partial(func, *args, **kwargs), outputs)


@functools.cache
def _out_variant(func: Any) -> Any:
    def inputs(op: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in op._schema.arguments if not argument.is_out]

    for name in func.overloadpacket.overloads():
        variant = getattr(func.overloadpacket, name)
        outs = [argument for argument in variant._schema.arguments if argument.is_out]
        if outs and all(str(out.type) == "Tensor" for out in outs) and inputs(variant) == inputs(func):
            return variant
    return None


def _call_and_copy(call: Callable[[], Any], outputs: list[Tensor]) -> None:
    result = call()
    values = [result] if isinstance(result, Tensor) else [leaf for leaf in tree_leaves(result) if leaf is not None]
    for output, value in zip(outputs, values, strict=True):
        output.copy_(value)
