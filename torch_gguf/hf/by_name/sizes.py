"""Makes accelerate, and so diffusers, place modules by their packed size. It would count dequantized values."""

from collections.abc import Callable
from typing import Any

from torch import nn

from torch_gguf.checkpoint.tensors import stored
from torch_gguf.nn.copying import shallow_tree


def module_sizes(stock: Callable[..., Any], _: None, /, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return stock(shallow_tree(model, stored), *args, **kwargs)
