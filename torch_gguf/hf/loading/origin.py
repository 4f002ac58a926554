"""What a loaded model remembers of its file: an adapter must name that file's tensors, and saving keeps the rest."""

import os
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


def has_outgrown_tokenizer(model: Any) -> bool:
    """Whether the embedding has been resized, so that the tokenizer in the model's file no longer goes with it."""
    origin, size = origin_of(model), model.config.get_text_config().vocab_size
    if not (tokens := origin.metadata.get("tokenizer.ggml.tokens")):
        return False
    recorded = origin.metadata.get(f"{origin.metadata.get('general.architecture')}.vocab_size")
    return size not in (len(tokens), origin.config.get_text_config().vocab_size if origin.config else recorded)


def name_of(source: str | os.PathLike[str]) -> str:
    """A model's `name_or_path`. PEFT looks on the Hub for any that could be a repository's, which `./name` cannot."""
    name = os.fspath(source)
    is_local = os.path.exists(name) or os.path.exists(name.rpartition(":")[0])  # It may have a tag.
    return f"./{name}" if is_local and not os.path.isabs(name) and not name.startswith(".") else name
