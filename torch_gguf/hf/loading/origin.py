"""What a loaded model remembers of its file: an adapter must name that file's tensors, and saving keeps the rest."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from torch_gguf.pickling import PickledByKey


@dataclass(frozen=True)
class Origin(PickledByKey):
    metadata: dict[str, Any] = field(default_factory=dict)
    names: frozenset[str] = frozenset()  # of the tensors
    # The file's own config, and its tensors in a map that nothing writes to. A pickle goes without these.
    config: PreTrainedConfig | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    projector: "Origin | None" = None  # the same of a multimodal model's second file

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, config=None, tensors={}))


def remember(model: nn.Module, origin: Origin) -> None:
    vars(model)["_gguf_origin"] = origin


def origin_of(model: nn.Module) -> Origin:
    """What a model remembers of its file. Empty for a model that did not come from a GGUF file."""
    return vars(model).get("_gguf_origin") or Origin()
