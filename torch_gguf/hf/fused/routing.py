"""Runs a block of experts with fused adapters, so that LoRA on its router leaves the router's weight unchanged."""

import inspect
from typing import Any

from torch import Tensor

from torch_gguf.hf.fused.layer import with_adapters
from torch_gguf.hf.fused.stock import Code


def fused_forward(stock: Any, code: Code) -> Any:
    if "experts" not in inspect.unwrap(stock.forward).__code__.co_names:
        return None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_usual = args and isinstance(args[0], Tensor) and code.is_unchanged()
        return stock.forward(with_adapters(self, args[0]) if is_usual else self, *args, **kwargs)

    return forward
