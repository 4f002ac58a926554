"""Tells when an operator's kernel may be called directly.

Going through the dispatcher costs a matmul about 20 µs once the weights have pushed Python out of the caches. A model
makes hundreds of matmuls for each token.
"""

import contextvars

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_gguf.backends.extension import listener

_C = torch._C
_PLAIN = Tensor, torch.nn.Parameter
_USUAL_KEYS = (_C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView)).raw_repr()


# True while a step is recorded for replay. No shape may then depend on a tensor's values.
is_recording = contextvars.ContextVar("is_recording", default=False)


def is_needed(*tensors: Tensor | None) -> bool:
    """Whether the profiler, or anything that traces, has to see a call."""
    return is_traced(*tensors) or (torch.autograd.profiler._is_profiler_enabled and not listener.get())


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether autograd, a compiler, a mode, a transform or a tensor subclass has to see a call."""
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return True
    has_mode = _C._is_torch_function_mode_enabled() or _C._dispatch_tls_local_include_set().raw_repr() & ~_USUAL_KEYS
    if has_mode and not listener.get():  # A recording is a mode too, but it listens to the kernels themselves.
        return True
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN
            or tensor.is_meta
            or tensor.is_neg()
            or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return True
    return False


def is_transformed() -> bool:
    """Whether forward-mode autograd or one of `torch.func`'s transforms has yet to see a call.

    Neither can use the backward pass that an operator registers. Forward mode would take its derivative for zero.
    """
    if forward_ad._current_level < 0 and not _C._are_functorch_transforms_active():
        return False
    return not _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality)
