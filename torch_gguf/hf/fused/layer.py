"""Wraps a decoder layer for training: turns needless autocast off, and cuts a long batch into pieces."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from torch_gguf.backends import allocation, heap
from torch_gguf.backends.modes import is_autocast
from torch_gguf.backends.selection import is_native
from torch_gguf.hf.fused import layer_pieces
from torch_gguf.hf.fused.hooks import is_hooked
from torch_gguf.hf.fused.lora import adapted_children, with_fused_adapters
from torch_gguf.hf.fused.stock import Code, code_of
from torch_gguf.internals.of_torch import has_global_hooks
from torch_gguf.ops.dispatch import is_traced


class _Current(threading.local):
    is_checkpointed = False  # whether the layer that runs now trades time for memory


current = _Current()


def fused_forward(stock: Any, code: Code) -> Any:
    if not issubclass(stock, GradientCheckpointingLayer):
        return None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        if torch.compiler.is_compiling() or not isinstance(x, Tensor) or not (self.training or is_autocast(x)):
            return stock.forward(self, *args, **kwargs)
        is_stock = is_native(x) and code.is_unchanged() and has_only_stock_parts(self)
        is_checkpointed = self.training and self.gradient_checkpointing
        run = partial(_run, partial(stock.forward, self), self.training and is_stock, is_checkpointed)
        if self.training:
            heap.set_thrifty(is_checkpointed)
        drops_autocast = is_stock and is_autocast(x) and _has_one_dtype(self, x)
        with torch.autocast("cpu", enabled=False) if drops_autocast else contextlib.nullcontext():
            is_long = is_stock and is_checkpointed and layer_pieces.is_long(stock, x) and not is_traced()
            out = layer_pieces.in_pieces(stock, run, *args, **kwargs) if is_long else None
            return run(*args, **kwargs) if out is None else out

    return forward


def _run(forward: Callable[..., Any], is_private: bool, is_checkpointed: bool, /, *args: Any, **kwargs: Any) -> Any:
    former = allocation.scope.is_private, current.is_checkpointed
    allocation.scope.is_private, current.is_checkpointed = is_private, is_checkpointed
    try:
        return forward(*args, **kwargs)
    finally:
        allocation.scope.is_private, current.is_checkpointed = former


def _has_one_dtype(layer: nn.Module, x: Tensor) -> bool:
    """Whether a layer can do without autocast, which would hide a mix of dtypes. PEFT's LoRA casts its own input.

    TRL turns autocast on by default. Our CPU kernels gain nothing by it, and torch's can be many times slower. A
    layer's output has the dtype of its input either way, so only code inside the layer could tell.
    """
    return all(weight.dtype == x.dtype or "lora_" in name for name, weight in layer.named_parameters())


def with_adapters(module: Any, x: Tensor) -> Any:
    """Returns a shallow copy of the module with fused LoRA layers where that is safe, and otherwise the module."""
    may_fuse = not torch.compiler.is_compiling() and adapted_children(module) and is_native(x)
    return with_fused_adapters(module) if may_fuse and is_unseen_inside(module) else module


def is_unseen_inside(module: nn.Module) -> bool:
    """A quick `has_only_stock_parts`, which skips the check inside a layer that has passed it."""
    return allocation.scope.is_private or has_only_stock_parts(module)


def has_only_stock_parts(module: nn.Module) -> bool:
    """Whether no user's code runs inside a module, which would see how we call its parts."""
    parts = list(module.modules())[1:]
    if has_global_hooks() or any(map(is_hooked, parts)):
        return False
    return all(code_of(kind, "forward").is_stock for kind in set(map(type, parts)))
