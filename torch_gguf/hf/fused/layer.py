"""Whole layers of a model: what holds for all the modules in one while it trains."""

import threading
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from torch_gguf.backends import allocation, heap
from torch_gguf.backends.modes import is_autocast
from torch_gguf.backends.selection import is_native
from torch_gguf.hf.fused.hooks import is_hooked
from torch_gguf.hf.fused.lora import with_fused_adapters
from torch_gguf.hf.fused.stock import Code, code_of
from torch_gguf.internals.of_torch import has_global_hooks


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
        former = current.is_checkpointed, allocation.scope.is_private
        current.is_checkpointed = self.training and self.gradient_checkpointing
        allocation.scope.is_private = self.training and is_native(x) and has_only_stock_parts(self)
        if self.training:
            heap.set_thrifty(current.is_checkpointed)
        try:
            if code.is_unchanged() and _is_better_without_autocast(self, x):
                with torch.autocast("cpu", enabled=False):
                    return stock.forward(self, *args, **kwargs)
            return stock.forward(self, *args, **kwargs)
        finally:
            current.is_checkpointed, allocation.scope.is_private = former

    return forward


def _is_better_without_autocast(layer: nn.Module, x: Tensor) -> bool:
    """TRL turns autocast on by default. Our CPU kernels gain nothing by it, and torch's can be many times slower.

    A layer's output has the dtype of its input either way, so only code inside the layer could tell.
    """
    if not (is_native(x) and is_autocast(x)):
        return False
    # Autocast would hide a mix of dtypes. PEFT's LoRA casts its own input.
    is_alike = all(weight.dtype == x.dtype or "lora_" in name for name, weight in layer.named_parameters())
    return is_alike and has_only_stock_parts(layer)


def for_training(module: Any, x: Tensor) -> Any:
    """A module of a layer as it trains best: itself, or a twin with fused adapters."""
    is_trained = module.training and torch.is_grad_enabled() and not torch.compiler.is_compiling() and is_native(x)
    return with_fused_adapters(module) if is_trained and has_only_stock_parts(module) else module


def has_only_stock_parts(module: nn.Module) -> bool:
    """Whether no user's code runs inside a module, which would see how we call its parts."""
    parts = list(module.modules())[1:]
    if has_global_hooks() or any(map(is_hooked, parts)):
        return False
    return all(code_of(kind, "forward").is_stock for kind in set(map(type, parts)))
