"""Turns packed modules back into stock ones with dense, trainable weights."""

import copy
import functools
from collections.abc import Iterable
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn

from torch_gguf.internals.of_transformers import restore_ties
from torch_gguf.nn import QuantLinear
from torch_gguf.nn.assembled import Assembled, ScaledMatrix, held_weight
from torch_gguf.nn.experts import PackedExperts
from torch_gguf.tensor import GGUFTensor


def make_stock(model: Any) -> None:
    """Makes every weight dense, and every module one that a checkpoint of the stock class can hold."""
    make_dense(model, model.modules())
    skeleton = functools.cache(functools.partial(_skeleton, model))
    for path, module in list(model.named_modules()):
        if isinstance(module, PackedExperts):
            if ".base_layer" in path:
                raise ValueError("packed experts cannot be dequantized under an adapter; call merge_and_unload() first")
            model.set_submodule(path, _stock_experts(module, skeleton().get_submodule(path)))
        elif stock := vars(type(module)).get("_stock_class"):
            module.__class__ = stock
            vars(module).pop("_loops", None)  # the recordings of hand-written loops


def make_dense(model: nn.Module, layers: Iterable[Any]) -> None:
    """Dequantizes these layers' own weights, together with any that are tied to them."""
    if any(map(has_offloaded_params, model.modules())):
        raise RuntimeError("an offloaded packed weight cannot be unpacked; load the model on one device")
    layers = list(layers)
    _make_tied_ends_stock(model, layers)
    dense: dict[Tensor, nn.Parameter] = {}
    for layer in layers:
        if isinstance(layer, Assembled):
            layer.become_stock()
        elif not isinstance(layer, PackedExperts | ScaledMatrix):
            for name, weight in layer.named_parameters(recurse=False):
                if isinstance(weight, GGUFTensor) and weight not in dense:
                    dense[weight] = nn.Parameter(weight.dequantize().contiguous())
                elif name in vars(layer).get("_packed_as", ()):  # a merge made it dense, and left it frozen
                    weight.requires_grad_()
    for layer in model.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight in dense:
                setattr(layer, name, dense[weight])
        if type(layer) is QuantLinear and not isinstance(layer.weight, GGUFTensor):
            layer.__class__ = nn.Linear  # type: ignore[assignment]


def _make_tied_ends_stock(model: Any, layers: list[Any]) -> None:
    """Gives a rotated head and embedding that are tied one dense weight, and tells transformers of the tie."""
    head, embedding = ends = model.get_output_embeddings(), model.get_input_embeddings()
    is_tied = all(isinstance(end, Assembled) for end in ends) and held_weight(head) is held_weight(embedding)
    if is_tied and (head in layers or embedding in layers):
        head.disassemble()
        head.weight = embedding.become_stock()
        restore_ties(model)


def _skeleton(model: Any) -> nn.Module:
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


def _stock_experts(packed: PackedExperts, stock: nn.Module) -> nn.Module:
    for name, _ in list(stock.named_parameters(recurse=False)):
        values = packed.stock_bias(name.removesuffix("_bias")) if name.endswith("_bias") else packed.stock_values(name)
        setattr(stock, name, nn.Parameter(values.detach().contiguous()))
    return stock.train(packed.training)
