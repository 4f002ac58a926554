"""The dtype of a model's activations, by its file, its family and its devices."""

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.quantization.presets import is_quantizable
from torch_gguf.tensor import GGUFTensor, half_precision
from torch_gguf.tensor.packed import Precision

_FIRST_WITH_BFLOAT16 = (8, 0)  # compute capability
UNSAID = (None, "auto")  # the values of `dtype` that leave the choice to us


def choose_dtype(
    asked: torch.dtype | str | None, device_map: Any, own: torch.dtype | None, architecture: Architecture
) -> torch.dtype:
    """Chooses the activations' dtype. An unquantized file passes its `own`, which it keeps where that is safe."""
    if asked not in UNSAID:
        chosen = getattr(torch, asked, None) if isinstance(asked, str) else asked
        if not isinstance(chosen, torch.dtype) or not chosen.is_floating_point:
            raise ValueError(f"dtype must be a floating-point dtype, its name or 'auto', not {asked!r}")
        return chosen
    gpus = gpus_in(device_map)
    if any(torch.cuda.get_device_capability(gpu) < _FIRST_WITH_BFLOAT16 for gpu in gpus):
        return torch.float32 if architecture.overflows_float16 else torch.float16
    if own == torch.bfloat16 or (own == torch.float16 and not architecture.overflows_float16):
        return own  # an ordinary dense model, which lies in the map
    return torch.bfloat16 if gpus else torch.float32


def is_quantized(tensors: Mapping[str, Tensor]) -> bool:
    return any(isinstance(tensor, GGUFTensor) for tensor in tensors.values())


def keep_halves_mapped(tensors: Mapping[str, Tensor], dtype: torch.dtype, precision: Precision) -> dict[str, Tensor]:
    """Wraps as packed tensors the 16-bit matrices that a cast to `dtype` would copy out of the map."""
    return {
        name: half_precision.as_packed(tensor, precision)
        if tensor.dtype in half_precision.NAMES and tensor.dtype != dtype and is_quantizable(name, tensor.shape)
        else tensor
        for name, tensor in tensors.items()
    }


def commonest_dtype(tensors: Mapping[str, Tensor]) -> torch.dtype:
    weights: collections.Counter[torch.dtype] = collections.Counter()
    for tensor in tensors.values():
        weights[tensor.dtype] += tensor.numel()
    return max(weights, key=weights.__getitem__)


def gpus_in(device_map: Any) -> list[Any]:
    if not torch.cuda.is_available():
        return []
    if isinstance(device_map, dict):
        return [gpu for device in device_map.values() for gpu in gpus_in(device)]
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return list(range(torch.cuda.device_count()))
    return [device_map] if isinstance(device_map, int) or str(device_map).startswith("cuda") else []
