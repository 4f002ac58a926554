"""The decoding step as a tape of kernel calls: the CPU's counterpart of a CUDA graph.

Between its kernels, Inductor's code allocates buffers and goes through the dispatcher, in Python. On a small model
that takes longer than the products. A tape keeps the buffers of one run and repeats only the calls on them.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_gguf import ops
from torch_gguf.backends import native
from torch_gguf.backends.selection import backend_for
from torch_gguf.formats import get_format

_BINDERS: dict[Any, Callable[..., Any]] = {ops.linear: native.bind_linear, ops.experts: native.bind_experts}
_recording: contextvars.ContextVar["_Tape | None"] = contextvars.ContextVar("recording", default=None)


def record_tape(run: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
    """The result of `run`, and a function that does the same work again on the same memory."""
    tape = _Tape()
    token = _recording.set(tape)
    try:
        with tape:
            result = run()
    finally:
        _recording.reset(token)

    def replay() -> Tensor:
        for call in tape.calls:
            call()
        return result

    return result, replay


def make_recordable(generated: dict[str, Any]) -> None:
    """Lets a tape see the C++ kernels among the globals of Inductor's generated module. They bypass the dispatcher."""
    for name, kernel in generated.items():
        if name.startswith("cpp_fused") and not isinstance(kernel, functools.partial):
            generated[name] = functools.partial(_call_kernel, kernel)


def _call_kernel(kernel: Callable[..., None], *arguments: Any) -> None:
    if tape := _recording.get():
        tape.calls.append(functools.partial(kernel, *arguments))
    kernel(*arguments)


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], Any]] = []
        self.buffers: list[Any] = []  # what the calls know only by address

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = functools.partial(func, *args, **(kwargs or {}))
        result = call()
        if func in _BINDERS and (direct := _native_call(func, result, *args)):
            self.calls.append(direct)
            self.buffers.append((args, result))
        elif func._schema.is_mutable:
            self.calls.append(call)
        elif not func.is_view:
            self.calls.append(functools.partial(_call_into, tree_leaves(result), call))
        return result


def _call_into(outputs: list[Any], call: Callable[[], Any]) -> None:
    for output, value in zip(outputs, tree_leaves(call()), strict=True):
        output.copy_(value)


def _native_call(
    func: Any, out: Tensor, x: Tensor, blocks: Tensor, bias_or_ids: Tensor | None, format: str, fast: bool
) -> Any:
    inputs = (x, blocks) if bias_or_ids is None else (x, blocks, bias_or_ids)
    usable = all(tensor.is_contiguous() and tensor.numel() and tensor.dtype != torch.int32 for tensor in inputs)
    if usable and backend_for(x.device, x.dtype) is native:
        return _BINDERS[func](out, x, blocks, bias_or_ids, get_format(format), fast)
    return None
