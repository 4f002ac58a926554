"""The setting that gives a config its `rope_parameters`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures.heads import FULL, SLIDING
from torch_gguf.hf.architectures.keys import Draft
from torch_gguf.hf.architectures.rope import ROPE_TENSORS, read_rope, write_rope
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.transforms import Config

_DIMENSIONS, _LOCAL_THETA = "rope.dimension_count", "rope.freq_base_swa"
_LOCAL_DIMENSIONS, _SHARE = "rope.dimension_count_swa", "partial_rotary_factor"


def head_size(config: Config) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


@dataclass(frozen=True)
class Rope:
    partial: bool = False  # whether the class can rotate only the start of each head
    size: Callable[[Config], int] = head_size
    yarn: Mapping[str, Any] = field(default_factory=dict)  # what the family's YaRN does where the file is silent

    def read(self, file: Contents, config: Config) -> None:
        size = self.size(config)
        rotated = _rotated(file, _DIMENSIONS, size, size, self.partial)
        parameters = read_rope(file, file.take(ROPE_TENSORS), rotated, config.max_position_embeddings)
        if parameters["rope_type"] == "yarn":
            parameters = {**self.yarn, **parameters}
        if self.partial:
            parameters[_SHARE] = share(rotated, size)
        config.rope_parameters = self.read_own(file, parameters)

    def write(self, config: Config, file: Draft) -> None:
        parameters = self.write_own(config.rope_parameters, file)
        rotated = int(self.size(config) * parameters.get(_SHARE, 1))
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
        return {FULL: parameters, SLIDING: {"rope_type": "default", "rope_theta": theta}}

    def write_own(self, parameters: dict[str, Any], file: Draft) -> dict[str, Any]:
        if local := parameters.get(SLIDING):
            if local["rope_type"] != "default":
                raise ValueError("GGUF cannot express RoPE scaling in layers with a sliding window")
            file.keys[_LOCAL_THETA] = float(local["rope_theta"])
        return parameters.get(FULL) or parameters[SLIDING]


@dataclass(frozen=True)
class PartialRopeByLayerType(RopeByLayerType):
    """The same, where each kind of layer also has its own partial rotary factor."""

    partial: bool = True

    def read(self, file: Contents, config: Config) -> None:
        super().read(file, config)
        size = self.size(config)
        rotated = _rotated(file, _LOCAL_DIMENSIONS, size, file.get(_DIMENSIONS, int, 0) or size)
        config.rope_parameters[SLIDING][_SHARE] = share(rotated, size)

    def write(self, config: Config, file: Draft) -> None:
        super().write(config, file)
        if local := config.rope_parameters.get(SLIDING):
            file.keys[_LOCAL_DIMENSIONS] = int(self.size(config) * local.get(_SHARE, 1))


class ProportionalRope:
    """RoPE that omits its lowest frequencies in layers without a window. A file gives them a huge divisor."""

    _DIVISORS, _STILL, _SIZE = "rope_freqs.weight", 1e30, "attention.key_length"

    def read(self, file: Contents, config: Config) -> None:
        size = file.positive(self._SIZE, int)
        file.require(_DIMENSIONS, size)
        config.rope_parameters = {
            SLIDING: {"rope_type": "default", "rope_theta": file.positive(_LOCAL_THETA, float, 10000.0)},
            FULL: {
                "rope_type": "proportional",
                "rope_theta": file.positive("rope.freq_base", float, 10000.0),
                _SHARE: share(2 * self._turning(file, size // 2), size),
            },
        }

    def _turning(self, file: Contents, frequencies: int) -> int:
        divisors = file.take([self._DIVISORS]).get(self._DIVISORS)
        if divisors is None:
            raise GGUFError(f"tensors are missing: {self._DIVISORS!r}")
        turning = int((divisors == 1).sum())
        if divisors.shape != (frequencies,) or not (divisors[turning:] > self._STILL / 2).all():
            raise GGUFError(f"tensor {self._DIVISORS!r} does not describe a proportional RoPE of {frequencies} angles")
        return turning

    def write(self, config: Config, file: Draft) -> None:
        local, full, size = config.rope_parameters[SLIDING], config.rope_parameters[FULL], file.keys[self._SIZE]
        kinds = ("proportional", "default") if full.get(_SHARE, 1) == 1 else ("proportional",)
        if local["rope_type"] != "default" or full["rope_type"] not in kinds or full.get("factor", 1) != 1:
            raise ValueError(f"a file of this architecture cannot express the RoPE parameters {config.rope_parameters}")
        bases = {"rope.freq_base": float(full["rope_theta"]), _LOCAL_THETA: float(local["rope_theta"])}
        file.keys.update(bases | {_DIMENSIONS: size})
        file.tensors[self._DIVISORS] = divisors = torch.ones(size // 2)
        divisors[int(full.get(_SHARE, 1) * size // 2) :] = self._STILL


def _rotated(file: Contents, key: str, size: int, default: int, partial: bool = True) -> int:
    rotated = file.get(key, int, 0) or default
    if rotated % 2 or not 0 < rotated <= size or (rotated < size and not partial):
        raise file.error(key, f"is {rotated}, which transformers cannot express for these heads of {size}")
    return rotated


def share(part: int, whole: int) -> float:
    """A fraction from which transformers' `int(whole * fraction)` recovers `part`."""
    return part / whole if int(whole * (part / whole)) == part else math.nextafter(part / whole, 1)
