"""accelerate's sizes of modules, by which it and diffusers place them. It would count dequantized values."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn

from torch_gguf.tensor import GGUFTensor


def module_sizes(stock: Callable[..., Any], _: None, /, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return stock(_with_bytes(model, {}), *args, **kwargs)


def _with_bytes(module: Any, twins: dict[int, Any]) -> Any:
    """A twin of a module, or of a tensor, that has each packed weight's blocks in its place."""
    if isinstance(module, GGUFTensor):
        return module.blocks
    if isinstance(module, nn.Module) and id(module) not in twins:
        twin = twins[id(module)] = nn.Module()
        twin._non_persistent_buffers_set = copy.copy(module._non_persistent_buffers_set)
        for kind in ("_parameters", "_buffers", "_modules"):
            vars(twin)[kind] = {name: _with_bytes(member, twins) for name, member in getattr(module, kind).items()}
    return twins.get(id(module), module)
