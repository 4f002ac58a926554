"""Lets the rotated layers of an exact model transform their common input once. Fused modules do that already."""

import functools
from typing import Any

import torch
from torch import nn

from torch_gguf.hf.fused.stock import code_of
from torch_gguf.nn.rotated import RotatedLinear
from torch_gguf.nn.shared_input import SharedInput
from torch_gguf.pickling import subclass


def share_rotations(model: nn.Module) -> None:
    for module in model.modules():
        if sum(isinstance(child, RotatedLinear) for child in module.children()) > 1:
            stock: Any = type(module)
            module.__class__ = _sharing(stock)


@functools.cache
def _sharing(stock: Any) -> Any:
    if not (code := code_of(stock, "forward")).is_stock or code.kernel_packages:
        return stock

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not code.is_unchanged():  # A patch may write to the input between layers.
            return stock.forward(self, *args, **kwargs)
        with SharedInput(self.children()):
            return stock.forward(self, *args, **kwargs)

    return subclass(stock, "sharing_rotations", forward=forward)
