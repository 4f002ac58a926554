"""Makes each kernel prove itself on the user's device, since few cards and few releases of Triton can be tested.

When a call has launched a kernel for the first time, some of its result is compared with the reference. If they
differ, or the kernel does not compile, the reference serves that call and all later ones.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
import triton
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch_gguf.backends import extension, selection
from torch_gguf.backends.triton import launch

Function = TypeVar("Function", bound=Callable[..., Any])
Proof = Callable[..., bool]  # takes a call's result and then its arguments

_TOLERANCE = 0.03  # above the rounding of bfloat16, and far below the effect of a wrong code or address


def proven(proof: Proof, fallback: Callable[..., Any]) -> Callable[[Function], Function]:
    """Decorates a function that launches kernels. `fallback` takes the same arguments, and runs on torch."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if selection.triton_fault is None:
                try:
                    result = function(*arguments)
                    if not launch.thread.has_new_kernel or _passes(proof, result, arguments):
                        return result
                    fault = "differs from the reference"
                except launch.CompileError as error:
                    fault = f"does not compile or start ({error})"
                selection.give_up_triton(f"its {function.__name__} {fault}, {_describe(arguments)}")
            return fallback(*arguments)

        return cast(Function, call)

    return decorate


def _passes(proof: Proof, result: Any, arguments: tuple[Any, ...]) -> bool:
    launch.thread.has_new_kernel = False
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():  # No value can be read now.
        return True
    with unrecorded(), torch._C._DisableAutocast():
        return proof(result, *arguments)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Hides some work from the recording of a step."""
    token = extension.listener.set(None)
    try:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            yield
    finally:
        extension.listener.reset(token)


def _describe(arguments: tuple[Any, ...]) -> str:
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    shown = [f"{x.dtype} {list(x.shape)}" for x in tensors]
    shown += [leaf.name for leaf in tree_leaves(arguments) if hasattr(leaf, "block_bytes")]
    card = torch.cuda.get_device_name(tensors[0].device) if tensors[0].is_cuda else "the CPU"
    return f"for {', '.join(shown)} on {card} with Triton {triton.__version__}"


def is_close(found: Any, expected: Any, scale: float = 0.0) -> bool:
    """For tensors or sequences of them, where `expected` is finite. Errors count against at least `scale`."""
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        rounded = theirs.detach().to(ours.device, ours.dtype)
        ours, theirs = (x.detach().float().masked_fill(~rounded.isfinite(), 0) for x in (ours, rounded))
        top = theirs.abs().max().clamp(min=torch.finfo(rounded.dtype).tiny)  # so that no square overflows
        if not ((ours - theirs) / top).norm() <= _TOLERANCE * max((theirs / top).norm(), scale / top, 1):
            return False
    return True
