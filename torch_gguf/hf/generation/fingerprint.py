"""Everything about a model that a recording of its step depends on, except the values of its weights."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from torch_gguf.tensor import GGUFTensor

_BOOKKEEPING = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers"}
_PLAIN = (bool, int, float, str, type(None), torch.dtype)


def fingerprint(model: Any) -> list[Any]:
    """It changes with any weight's memory or format, and with any attribute of a module or of the config."""
    configs: dict[int, Any] = {}

    def freeze(value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, GGUFTensor):
            return freeze(value.blocks), value._encoding
        if isinstance(value, Tensor):  # a recording keeps its memory alive, so no other tensor can get this address
            return value.data_ptr(), value.dtype, value.shape, value.stride()
        if isinstance(value, dict):
            return [(key, freeze(item)) for key, item in value.items()]
        if isinstance(value, list | tuple | set):
            return [freeze(item) for item in value]
        if isinstance(value, PreTrainedConfig) and id(value) not in configs:
            configs[id(value)] = None
            return freeze(vars(value))
        return id(value)

    def of_module(module: nn.Module) -> Any:
        attributes = vars(module)
        return (
            id(module),
            type(module).forward,
            {name: freeze(attributes[name]) for name in attributes.keys() - _BOOKKEEPING},
        )

    device = model.device.type
    settings = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device), os.environ.get("TORCH_GGUF_BACKEND")
    return [settings, *map(of_module, model.modules())]
