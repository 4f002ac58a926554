"""Putting a packed weight into a module that was built with a dense one."""

from typing import Any

from torch import Tensor, nn

from torch_gguf.nn import QuantLinear
from torch_gguf.nn.first_use import announce_packed_module
from torch_gguf.pickling import Bound
from torch_gguf.tensor import GGUFTensor


def install(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Replaces a parameter or a buffer. A linear layer that gets a packed weight becomes a `QuantLinear`."""
    announce_packed_module()
    layer, attribute = place_of(model, name)
    if isinstance(tensor, GGUFTensor) and is_plain_linear(layer, attribute):
        layer.__class__ = QuantLinear  # in place, so that its hooks and every reference to it hold
    setattr(layer, attribute, tensor)


def is_plain_linear(layer: nn.Module, attribute: str) -> bool:
    """Whether this is the weight of a layer that can be replaced. A subclass may compute something else."""
    return attribute == "weight" and type(layer) in (nn.Linear, QuantLinear)


def place_of(model: nn.Module, name: str) -> tuple[Any, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def report_packed_size(model: nn.Module) -> None:
    """Corrects the `get_memory_footprint` of transformers and diffusers, which counts dequantized values."""
    if hasattr(model, "get_memory_footprint"):
        vars(model)["get_memory_footprint"] = Bound(_memory_footprint, model)


def _memory_footprint(model: nn.Module, return_buffers: bool = True) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *(model.buffers() if return_buffers else ())))
