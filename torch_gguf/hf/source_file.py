"""What a loaded model remembers of its file: an adapter must name that file's tensors, and saving keeps the rest."""

import collections
import functools
import os
import pickle
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from torch_gguf.checkpoint.tensors import map_tensors
from torch_gguf.file.reader import GGUFFile, kept_open, shards_of
from torch_gguf.pickling import PickledByKey

_LONG = 4096  # items of a list


class _Pickled(bytes):
    """A long list that `CompactMetadata` has put away."""


class CompactMetadata(collections.UserDict[str, Any]):
    """Metadata whose long lists are rebuilt at each read. As Python's objects, a vocabulary takes tens of MB."""

    def __setitem__(self, key: str, value: Any) -> None:
        is_long = isinstance(value, list) and len(value) > _LONG
        self.data[key] = _Pickled(zlib.compress(pickle.dumps(value), level=1)) if is_long else value

    def __getitem__(self, key: str) -> Any:
        return pickle.loads(zlib.decompress(value)) if isinstance(value := self.data[key], _Pickled) else value


@dataclass(frozen=True)
class SourceFile(PickledByKey):
    metadata: Mapping[str, Any] = field(default_factory=dict)
    names: frozenset[str] = frozenset()  # of the tensors
    # The file's own config, and its tensors in a map that nothing writes to. A pickle goes without these.
    config: PreTrainedConfig | None = None
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    projector: "SourceFile | None" = None  # the same of a multimodal model's second file

    def __deepcopy__(self, memo: dict[int, Any]) -> "SourceFile":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, metadata=dict(self.metadata), config=None, tensors={}))


class UntouchedTensors(collections.UserDict[str, Tensor]):
    """A file's tensors as they are on disk, for saving. The model's own map will not do, since it is written to.

    They are mapped at their first use, even if the file has been replaced or deleted by then.
    """

    def __init__(self, file: GGUFFile, translate: Callable[..., tuple[Any, dict[str, Tensor]]]) -> None:
        self._file, self._translate = kept_open(file), translate

    @functools.cached_property
    def data(self) -> dict[str, Tensor]:  # type: ignore[override]
        return self._translate(shards_of(self._file)[0].read_metadata(), map_tensors(self._file))[1]


def set_source_file(model: nn.Module, source_file: SourceFile) -> None:
    vars(model)["_gguf_origin"] = source_file  # Pickles hold this name.


def source_file_of(model: nn.Module) -> SourceFile:
    """What a model remembers of its file. Empty for a model that did not come from a GGUF file."""
    return vars(model).get("_gguf_origin") or SourceFile()


def has_outgrown_tokenizer(model: Any) -> bool:
    """Whether the embedding has been resized, so that the tokenizer in the model's file no longer goes with it."""
    source_file, size = source_file_of(model), model.config.get_text_config().vocab_size
    if not (tokens := source_file.metadata.get("tokenizer.ggml.tokens")):
        return False
    recorded = source_file.metadata.get(f"{source_file.metadata.get('general.architecture')}.vocab_size")
    return size not in (
        len(tokens),
        source_file.config.get_text_config().vocab_size if source_file.config else recorded,
    )


def name_of(source: str | os.PathLike[str]) -> str:
    """A model's `name_or_path`. PEFT looks on the Hub for any that could be a repository's, which `./name` cannot."""
    name = os.fspath(source)
    is_local = os.path.exists(name) or os.path.exists(name.rpartition(":")[0])  # It may have a tag.
    return f"./{name}" if is_local and not os.path.isabs(name) and not name.startswith(".") else name
