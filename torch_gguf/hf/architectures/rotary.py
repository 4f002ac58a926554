"""The setting that gives a config its `rope_parameters`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch_gguf.hf.architectures.keys import Draft
from torch_gguf.hf.architectures.rope import ROPE_TENSORS, read_rope, write_rope
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.transforms import Config

_DIMENSIONS, _LOCAL_THETA = "rope.dimension_count", "rope.freq_base_swa"


def head_size(config: Config) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


@dataclass(frozen=True)
class Rope:
    partial: bool = False  # whether the class can rotate only the start of each head
    size: Callable[[Config], int] = head_size
    yarn: Mapping[str, Any] = field(default_factory=dict)  # what the family's YaRN does where the file is silent

    def read(self, file: Contents, config: Config) -> None:
        size = self.size(config)
        rotated = file.get(_DIMENSIONS, int, 0) or size
        if rotated % 2 or not 0 < rotated <= size or (rotated < size and not self.partial):
            raise file.error(_DIMENSIONS, f"is {rotated}, which transformers cannot express for these heads of {size}")
        parameters = read_rope(file, file.take(ROPE_TENSORS), rotated, config.max_position_embeddings)
        if parameters["rope_type"] == "yarn":
            parameters = {**self.yarn, **parameters}
        if self.partial:
            parameters["partial_rotary_factor"] = share(rotated, size)
        config.rope_parameters = self.read_own(file, parameters)

    def write(self, config: Config, file: Draft) -> None:
        parameters = self.write_own(config.rope_parameters, file)
        rotated = int(self.size(config) * parameters.get("partial_rotary_factor", 1))
        if rotated != self.size(config) and not self.partial:
            raise ValueError("a file of this architecture cannot express partial_rotary_factor")
        keys, tensors = write_rope(parameters, rotated, config.max_position_embeddings)
        file.keys.update(keys | {_DIMENSIONS: rotated})
        file.tensors.update(tensors)

    def read_own(self, file: Contents, parameters: dict[str, Any]) -> dict[str, Any]:
        """Adds what is particular to the family."""
        file.require(_LOCAL_THETA, parameters["rope_theta"])
        return parameters

    def write_own(self, parameters: dict[str, Any], file: Draft) -> dict[str, Any]:
        """Writes what is particular to the family, and returns the rest."""
        return parameters


@dataclass(frozen=True)
class RopeByLayerType(Rope):
    """RoPE that differs between kinds of layers. Layers with a sliding window have their own base, and no scaling."""

    local_theta: float | None = None  # for a file without the key; None is that of the other layers

    def read_own(self, file: Contents, parameters: dict[str, Any]) -> dict[str, Any]:
        theta = file.positive(_LOCAL_THETA, float, self.local_theta or parameters["rope_theta"])
        return {"full_attention": parameters, "sliding_attention": {"rope_type": "default", "rope_theta": theta}}

    def write_own(self, parameters: dict[str, Any], file: Draft) -> dict[str, Any]:
        if parameters["sliding_attention"]["rope_type"] != "default":
            raise ValueError("GGUF cannot express RoPE scaling in layers with a sliding window")
        file.keys[_LOCAL_THETA] = float(parameters["sliding_attention"]["rope_theta"])
        return parameters["full_attention"]


def share(part: int, whole: int) -> float:
    """A fraction from which transformers' `int(whole * fraction)` recovers `part`."""
    return part / whole if int(whole * (part / whole)) == part else math.nextafter(part / whole, 1)
