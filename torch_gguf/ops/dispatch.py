"""Tells when an operator's kernel may be called directly.

Going through the dispatcher costs a matmul about 20 µs once the weights have pushed Python out of the caches. A model
makes hundreds of matmuls for each token.
"""

import contextvars

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from torch_gguf.backends.extension import listener
from torch_gguf.internals.of_torch import (
    has_dispatch_mode,
    in_forward_mode,
    in_func_transform,
    is_below_autograd,
    is_profiling,
)

_PLAIN = Tensor, torch.nn.Parameter


# True while a step is recorded for replay. No shape may then depend on a tensor's values.
is_recording = contextvars.ContextVar("is_recording", default=False)


def is_needed(*tensors: Tensor | None) -> bool:
    """Whether the profiler, or anything that traces, has to see a call."""
    return is_traced(*tensors) or (is_profiling() and not listener.get())


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether autograd, a compiler, a mode, a transform or a tensor subclass has to see a call."""
    if torch.compiler.is_compiling() or in_forward_mode():
        return True
    has_mode = has_torch_function_unary(None) or has_dispatch_mode()  # Only a mode can override for None.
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
    return (in_forward_mode() or in_func_transform()) and not is_below_autograd()
