"""What describes an architecture. One table serves both directions, from a file and to one."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from torch_gguf.hf.architectures.transforms import Transform
from torch_gguf.hf.settings import Settings


class Key(NamedTuple):
    """A positive number in the metadata, and the config's attribute that equals it."""

    name: str  # without the architecture's prefix
    attribute: str
    kind: type = int
    # What GGUF defines an absent key to mean, given the attributes before it. Never the config class's default.
    default: Callable[[dict[str, Any]], Any] | None = None


@dataclass(frozen=True)
class Architecture:
    """In the names of modules and tensors, `{}` stands for the number of a layer."""

    name: str  # the value of general.architecture
    model_class: str  # in transformers
    keys: tuple[Key, ...]
    modules: Mapping[str, str]  # a module of the model, and the stem of its tensors in the file
    transforms: Mapping[str, Transform] = field(default_factory=dict)  # by stem
    # A stem that some converters write instead of several others, with their rows one after another.
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Boolean attributes of the config that only the presence of a tensor reveals.
    flags: Mapping[str, str] = field(default_factory=dict)
    # Attributes of the config that no file records, because every file means this value.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    # Among the architectures of one name, a file gets the first that applies to it.
    applies: Callable[[Settings], bool] = lambda settings: True

    def locate(self, parameter: str) -> tuple[str, Transform | None]:
        """The name of a parameter's tensor in the file, and the transform between the two."""
        module, _, suffix = parameter.rpartition(".")
        pattern, layers = generalize(module)
        if pattern not in self.modules:
            raise ValueError(f"a {self.name} file has no place for the parameter {parameter!r}")
        stem = self.modules[pattern]
        return f"{stem.format(*layers)}.{suffix}", self.transforms.get(stem)

    def parts(self, tensor: str) -> list[str]:
        """The tensors that this one of the file stands for: itself, unless it is fused."""
        stem, _, suffix = tensor.rpartition(".")
        pattern, layers = generalize(stem)
        if pattern not in self.fused or pattern.count("{}") != len(layers):
            return [tensor]
        return [f"{part.format(*layers)}.{suffix}" for part in self.fused[pattern]]

    def check_expressible(self, config: PreTrainedConfig) -> None:
        for attribute, value in self.fixed.items():
            if (actual := getattr(config, attribute)) != value:
                raise ValueError(f"a {self.name} file always means {attribute}={value!r}, but the model has {actual!r}")


def generalize(name: str) -> tuple[str, list[str]]:
    """`blk.3.attn_q` as `blk.{}.attn_q` and the layer's number."""
    number = re.compile(r"(?<=\.)\d+(?=\.)")
    return number.sub("{}", name), number.findall(name)
