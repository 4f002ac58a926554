"""torch's general operators as calls of the CPU kernels, so that a replayed step never has to return to Python.

The masks, angles, routers and scales of all families are made of these few. Each rule takes the operator's result, and
then its arguments. It returns None for a case that the kernels lack, and torch then runs that one.
A GPU runs some of the same calls, as the links of `triton.layers.chain`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends.native_operators import elementwise, indexing, sums
from torch_gguf.backends.native_operators.layout import Calls, Unsupported
from torch_gguf.internals.of_torch import schema_of

_RULES = elementwise.RULES | indexing.RULES | sums.RULES
_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool
# What moves or counts values is as exact as arithmetic on each element.
_EXACT_KERNELS = "take", "put", "top_k", "accumulate", "search"


def as_kernels(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Calls:
    """Calls that leave what `func(*args, **kwargs)` gave in the memory of its `result`, or None. They are not run.

    An operator that works in place need not have run either.
    """
    outputs = result if isinstance(result, tuple | list) else (result,)
    inputs = [each for value in (*args, *kwargs.values()) for each in (value if type(value) is list else (value,))]
    tensors = [each for each in (*outputs, *inputs) if isinstance(each, Tensor)]
    rule = _rule_for(func, frozenset(x.dtype for x in tensors))
    if rule is None or not all(x.device == outputs[0].device and not (x.is_neg() or x.is_conj()) for x in tensors):
        return None
    if not outputs[0].numel():
        return []
    if not all(map(Tensor.numel, tensors)) and rule not in (elementwise.cat, elementwise.fill, sums.matmul):
        return None
    try:
        return rule(result, *args, **kwargs)
    except Unsupported:
        return None


def as_exact_kernels(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Calls:
    """`as_kernels`, but only where the calls give an eager step's very bits."""
    if isinstance(result, Tensor) and result.is_complex():
        return None
    calls = as_kernels(func, args, kwargs, result)
    return calls if all(call[0] in _EXACT_KERNELS or elementwise.is_exact(call) for call in calls or ()) else None


@functools.cache
def _rule_for(func: Any, dtypes: frozenset[torch.dtype]) -> Callable[..., Calls] | None:
    if func.namespace != "aten" or any(argument.is_out for argument in schema_of(func).arguments):
        return None
    name = func.overloadpacket.__name__.removesuffix("_")
    if dtypes.issubset(_DTYPES):
        return _RULES.get(f"{name}.{func.__name__.partition('.')[2]}") or _RULES.get(name)
    if dtypes == {torch.uint8}:
        return elementwise.BYTE_RULES.get(name)
    return elementwise.COMPLEX_RULES.get(name) if dtypes <= {torch.complex64, torch.float32} else None
