"""Parameters of one number each, which a file lists under a key and holds in no tensor."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_gguf.hf.architectures.settings import Settings
from torch_gguf.hf.architectures.table import Architecture, generalize


def listed_tensors(architecture: Architecture, metadata: Mapping[str, Any], layers: int) -> dict[str, Tensor]:
    """The listed parameters, as if the file had a tensor for each."""
    keys = Settings(metadata, "")
    return {
        pattern.format(layer): torch.tensor([value])
        for pattern, key in architecture.listed.items()
        for layer, value in enumerate(keys.numbers_per_layer(key, layers))
    }


def take_listed(
    architecture: Architecture, weights: dict[str, Any], read: Callable[[Any], Tensor]
) -> dict[str, list[float]]:
    """The keys that list parameters. Takes those out of `weights`, which are in the order of their layers."""
    keys: dict[str, list[float]] = {}
    for name in list(weights):
        if key := architecture.listed.get(generalize(name)[0]):
            keys.setdefault(key, []).append(read(weights.pop(name)).item())
    return keys
