"""Operations with no packed form: reads see dequantized values, and writes raise."""

import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from torch_gguf.internals.of_torch import DispatchKey, schema_of, tree_leaves, tree_map_only
from torch_gguf.internals.of_transformers import mark_initialized
from torch_gguf.tensor.addresses import NoAddress, without_memory
from torch_gguf.tensor.strides import check_addressing, mark_decoded_view

_warned: set[str] = set()


def refuse_write(operation: object) -> RuntimeError:
    return RuntimeError(
        f"{operation} would write to a GGUFTensor, whose packed values cannot change in place; "
        "write to the plain tensor that .dequantize() returns"
    )


def refuse_training() -> RuntimeError:
    return RuntimeError(
        "a packed GGUF weight cannot be trained: add an adapter with PEFT, list the module in its modules_to_save, "
        "or load the model with dequantize=True"
    )


class Untrainable(torch.autograd.Function):
    """Marks a result whose packed weight asks for a gradient, which would otherwise stay None without a word."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, weight: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise refuse_training()


def warn_once(operation: str) -> None:
    if operation not in _warned:
        _warned.add(operation)
        warnings.warn(f"{operation} has no packed form, so it dequantizes the whole GGUFTensor", stacklevel=2)


def mode_of_result(func: Any, args: Any) -> AbstractContextManager[None]:
    """The grad mode in which to make an operator's result.

    A view of an ordinary tensor must be an ordinary tensor, even when it is taken in inference mode.
    """
    if func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
        return torch.inference_mode(False)
    return nullcontext()


def run(func: Any, args: Any, kwargs: dict[str, Any], packed: type[Tensor] | None = None) -> Any:
    """Runs an aten operator on the values of any `packed` or `DequantizedView` arguments."""
    # Inference mode skips the step that splits operators like `reshape` into ones that have handlers.
    if func.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
        return func.decompose(*args, **kwargs)

    if func.namespace == "c10d":  # whose schemas do not say what they write to
        raise refuse_write(func)
    from_packed = (DequantizedView, packed or DequantizedView)
    is_view = False
    for position, argument in enumerate(schema_of(func).arguments):
        value = args[position] if position < len(args) else kwargs.get(argument.name)
        if argument.alias_info and any(isinstance(leaf, from_packed) for leaf in tree_leaves(value)):
            if argument.alias_info.is_write:
                raise refuse_write(func)
            is_view = True

    given = args
    if packed:
        warn_once(str(func.overloadpacket))
        args, kwargs = tree_map_only(packed, lambda tensor: tensor.dequantize(), (args, kwargs))
    args, kwargs = tree_map_only(DequantizedView, lambda view: view.dense, (args, kwargs))
    check_addressing(func, given, kwargs, args)
    result = func(*args, **kwargs)
    if not is_view:
        return result
    return tree_map_only(Tensor, lambda view: mark_decoded_view(DequantizedView(view), given[0], args[0]), result)


class DequantizedView(NoAddress):
    """The values of a view that cuts across blocks, such as `weight[:, :3]`.

    They are a copy, so a write would never reach the weight. Unlike a plain tensor, this one says so.
    """

    dense: Tensor

    def __new__(cls, dense: Tensor) -> Any:
        view = without_memory(cls, dense.shape, dense.stride(), dtype=dense.dtype, device=dense.device)
        view.dense = dense
        return view

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(kind is not cls and hasattr(kind, "from_blocks") for kind in types):
            return NotImplemented  # Let the packed argument's handlers go first.
        with mode_of_result(func, args):
            return run(func, args, kwargs or {})

    def dequantize(self) -> Tensor:
        return self.dense.clone()

    def numpy(self, *, force: bool = False) -> Any:
        return read_only_array(self.dense, force)

    def tolist(self) -> Any:
        return self.dense.tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return repr(self.dense)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["dense"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> Tensor:
        return DequantizedView(inner["dense"])


class DeferredView(DequantizedView):
    """Values that are dequantized only if they are read. Many callers want no more than a weight's dtype or device."""

    compute: Callable[[], Tensor]

    def __new__(cls, compute: Callable[[], Tensor], shape: Sequence[int], like: Tensor) -> Any:
        view = without_memory(cls, shape, dtype=like.dtype, device=like.device)
        view.compute = compute
        return view

    @functools.cached_property
    def dense(self) -> Tensor:  # type: ignore[override]
        warn_once("reading the weight of an assembled layer")
        return self.compute()


mark_initialized(DeferredView)


def read_only_array(values: Tensor, force: bool) -> Any:
    """`values` as a NumPy array that cannot be written to.

    `Tensor.numpy` promises shared memory, so an array of copied values must not take writes.
    """
    array = values.numpy(force=force)
    array.flags.writeable = False
    return array
