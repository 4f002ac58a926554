"""Parameters of one number each, which a file lists under a key and holds in no tensor."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_gguf.hf.architectures.settings import Settings
from torch_gguf.hf.architectures.table import Architecture, generalize


def listed_tensors(architecture: Architecture, metadata: Mapping[str, Any], layers: int) -> dict[str, Tensor]:
    """Turns the parameters that a file lists in its metadata into tensors of one element."""
    keys = Settings(metadata, "")
    return {
        pattern.format(layer): torch.tensor([value])
        for pattern, key in architecture.listed.items()
        for layer, value in enumerate(keys.numbers_per_layer(key, layers))
    }


def take_listed(
    architecture: Architecture, weights: dict[str, Any], read: Callable[[Any], Tensor]
) -> dict[str, list[float]]:
    """Moves the listed parameters out of `weights`, which are in layer order, and returns them as metadata."""
    keys: dict[str, list[float]] = {}
    for name in list(weights):
        if key := architecture.listed.get(generalize(name)[0]):
            keys.setdefault(key, []).append(read(weights.pop(name)).item())
    return keys
