"""What a loaded model remembers of its file: an adapter must name that file's tensors, and saving keeps its keys."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from torch_gguf.file import GGUFFile


@dataclass(frozen=True)
class Origin:
    metadata: dict[str, Any]
    formats: dict[str, str]  # of each tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return self


def remember(model: nn.Module, file: GGUFFile) -> None:
    vars(model)["_gguf_origin"] = Origin(file.metadata, {name: info.format.name for name, info in file.tensors.items()})


def origin_of(model: nn.Module) -> Origin:
    """Empty for a model that did not come from a GGUF file."""
    return vars(model).get("_gguf_origin") or Origin({}, {})
