"""Puts the fused operators into a stock model, through subclasses of its own modules.

A subclass has the stock name, parameters and hooks, and only another `forward`. That falls back to the stock one
wherever our kernels do not serve. A class is fused only while its code is transformers' own, and after that code has
agreed with ours on a small input. So no table of families is needed, and a patch or a change in transformers costs
speed rather than correctness.
"""

import functools
from typing import Any

import torch
from torch import nn

from torch_gguf.hf.fused import alibi, attention, layer, loss, mlp, norm, recurrent, rotation, routing
from torch_gguf.hf.fused.stock import Code, code_of
from torch_gguf.internals.of_accelerate import WRAPPED_FORWARD
from torch_gguf.nn.experts import Glu
from torch_gguf.pickling import subclass

_RECIPES = [recipe.fused_forward for recipe in (norm, mlp, rotation, attention, alibi, recurrent, layer, routing)]


def fuse(model: nn.Module) -> None:
    """Switches a model's loss, and each module that has a fused form, to our operators, in place."""
    loss.fuse_loss(model)
    for module in model.modules():
        stock: Any = type(module)
        module.__class__ = mlp.FusedGlu if stock is Glu else _fused_class(stock)
        if getattr(vars(module).get(WRAPPED_FORWARD), "__func__", None) is stock.forward:
            vars(module)[WRAPPED_FORWARD] = type(module).forward.__get__(module)


def _fused_class(stock: Any) -> Any:
    is_stock = stock.__module__.startswith("transformers.models.") and (code := code_of(stock, "forward")).is_stock
    return _fused_over(stock, code) if is_stock else stock


@functools.cache
def _fused_over(stock: Any, code: Code) -> Any:
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        forward = next(filter(None, (recipe(stock, code) for recipe in _RECIPES)), None)
    return stock if forward is None else subclass(stock, "fused", forward=forward)
