"""The dtype of a model's activations, by its file, its family and its devices."""

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_gguf.hf.architectures.table import Architecture

_FIRST_WITH_BFLOAT16 = (8, 0)  # compute capability


def choose_dtype(
    asked: torch.dtype | str | None, device_map: Any, tensors: Mapping[str, Tensor], architecture: Architecture
) -> torch.dtype:
    if asked not in (None, "auto"):
        chosen = getattr(torch, asked, None) if isinstance(asked, str) else asked
        if not isinstance(chosen, torch.dtype) or not chosen.is_floating_point:
            raise ValueError(f"dtype must be a floating-point dtype, its name or 'auto', not {asked!r}")
        return chosen
    gpus, own = _gpus(device_map), _commonest_dtype(tensors)
    if any(torch.cuda.get_device_capability(gpu) < _FIRST_WITH_BFLOAT16 for gpu in gpus):
        return torch.float32 if architecture.overflows_float16 else torch.float16
    if own in (torch.float16, torch.bfloat16):  # any other dtype would copy the whole model out of the map
        return own
    return torch.bfloat16 if gpus else torch.float32


def _commonest_dtype(tensors: Mapping[str, Tensor]) -> torch.dtype:
    weights: collections.Counter[torch.dtype] = collections.Counter()
    for tensor in tensors.values():
        weights[tensor.dtype] += tensor.numel()
    return max(weights, key=weights.__getitem__)


def _gpus(device_map: Any) -> list[Any]:
    if not torch.cuda.is_available():
        return []
    if isinstance(device_map, dict):
        return [gpu for device in device_map.values() for gpu in _gpus(device)]
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return list(range(torch.cuda.device_count()))
    return [device_map] if isinstance(device_map, int) or str(device_map).startswith("cuda") else []
