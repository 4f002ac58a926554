"""A copy of a model's structure, which can be edited without touching the model or copying its weights."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def shallow_tree(model: Any, convert: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
    """Copies each module in `model`, and passes each parameter and buffer through `convert`."""
    copies: dict[int, nn.Module] = {}

    def copied(value: Any) -> Any:
        if isinstance(value, nn.Module):
            if id(value) not in copies:
                copies[id(value)] = twin = object.__new__(type(value))
                vars(twin).update(copied(vars(value)))
            return copies[id(value)]
        if type(value) in (dict, OrderedDict):
            return type(value)({name: copied(member) for name, member in value.items()})
        if type(value) is set:
            return set(value)
        return convert(value) if isinstance(value, Tensor) else value

    return copied(model)
