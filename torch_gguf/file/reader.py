"""`GGUFFile`: the header of a model, gathered from all of its shards."""

import copy
import os
import re
from pathlib import Path
from typing import Any

import torch

from torch_gguf.errors import GGUFError
from torch_gguf.file.header import TensorInfo
from torch_gguf.file.shard import Shard

SPLIT_KEYS = _INDEX, _COUNT, _TENSOR_COUNT = "split.no", "split.count", "split.tensors.count"
DIGEST_KEY = "split.digest"  # ours: a hash of all the shards of one save, in each of them
_IDENTITY_KEYS = {"general.architecture", "general.name", "general.uuid"}
_SHARD_NAME = re.compile(r"(?P<stem>.*)-\d{5}(?P<of>-of-)(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


def shard_names(name: str) -> list[str]:
    """The names of all the shards that belong with this one, in order; just `name` if it is not a shard's."""
    match = _SHARD_NAME.fullmatch(name)
    if not match or not int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}{match['of']}{match['count']}{match['suffix']}" for number in numbers]


def shard_stem(name: str) -> str | None:
    """`NAME`, if `name` is `NAME-00001-of-0000N.gguf` or one of its fellows."""
    return match["stem"] if (match := _SHARD_NAME.fullmatch(name)) else None


class GGUFFile:
    """The metadata and the list of tensors of a GGUF file. Opening one checks the header and reads no weights.

    Args:
        path: the file, or any shard of a split model.

    Attributes:
        metadata: each key's value, as a number, a string or a list.
        tensors: each tensor's `name`, `format`, `shape` and `nbytes`, by name and in the file's order.
        path: the file, or the first shard.
        version: the version of the GGUF format.

    Raises:
        GGUFError: if the file is not GGUF, is damaged, or lacks a shard.
        OSError: if it cannot be opened.

    Example:
        >>> tg.GGUFFile("model.gguf").metadata["general.architecture"]
        'llama'
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._gather(Shard(Path(path)))

    def _gather(self, given: Shard) -> None:
        self._shards = _open_shards(given)
        first = self._shards[0]
        self.path: Path = first.path
        self.version: int = first.header.version
        self.metadata: dict[str, Any] = first.header.metadata
        self.tensors: dict[str, TensorInfo] = {}
        for shard in self._shards:
            if repeated := self.tensors.keys() & shard.header.tensors.keys():
                raise GGUFError(f"{shard.path}: duplicate tensor {min(repeated)!r}, also in an earlier shard")
            self.tensors |= shard.header.tensors
        if len(self._shards) > 1 and self.metadata.get(_TENSOR_COUNT, len(self.tensors)) != len(self.tensors):
            raise GGUFError(f"{self.path}: the shards do not hold the number of tensors in {_TENSOR_COUNT}")

    def __repr__(self) -> str:
        return f"<GGUFFile {str(self.path)!r}: {len(self.metadata)} keys, {len(self.tensors)} tensors>"


def gather_shards(given: Shard) -> GGUFFile:
    """The file that an open shard belongs to."""
    file = object.__new__(GGUFFile)
    file._gather(given)
    return file


def with_shard(file: GGUFFile, extra: Shard) -> GGUFFile:
    """The file together with one that is no part of its series, and whose tensors replace those of the same names."""
    joined = copy.copy(file)
    joined._shards, joined.tensors = [*file._shards, extra], file.tensors | extra.header.tensors
    return joined


def shards_of(file: GGUFFile) -> list[Shard]:
    return file._shards


def map_stored(file: GGUFFile) -> dict[str, torch.Tensor]:
    """Every tensor as the file stores it. Writing to one changes neither the file nor any other map."""
    return {name: tensor for shard in file._shards for name, tensor in shard.map().items()}


def kept_open(file: GGUFFile) -> GGUFFile:
    """A copy that can be mapped for as long as it lives, whatever becomes of the paths. It has no metadata."""
    kept = copy.copy(file)
    kept.metadata, kept._shards = {}, [shard.kept_open() for shard in file._shards]
    return kept


def _open_shards(given: Shard) -> list[Shard]:
    metadata = given.header.metadata
    count = metadata.get(_COUNT, 1)
    if count in (0, 1):  # merging shards leaves a count of 0
        return [given]
    paths = [given.path.with_name(name) for name in shard_names(given.path.name)]
    if len(paths) != count or given.path not in paths:
        raise GGUFError(f"{given.path}: one of {count!r:.20} shards, but not named NAME-00001-of-0000N.gguf to match")
    shards: list[Shard] = []
    for index, path in enumerate(paths):
        shard = given if path == given.path else given.beside(path)
        own = shard.header.metadata
        is_in_place = [own.get(key) for key in SPLIT_KEYS] == [index, count, metadata.get(_TENSOR_COUNT)]
        if not is_in_place or (shards and _contradicts(own, shards[0].header.metadata)):
            raise GGUFError(f"{path}: not shard {index + 1} of the model that {given.path.name} belongs to")
        # llama-gguf-split copies keys into the first shard alone, so a digest there proves nothing of the others.
        if shards and DIGEST_KEY in own and own[DIGEST_KEY] != shards[0].header.metadata.get(DIGEST_KEY):
            raise GGUFError(
                f"{path}: from another save than {paths[0].name}. A save was cut short, or files were mixed; "
                "save or download all the shards again"
            )
        shards.append(shard)
    return shards


def _contradicts(later: dict[str, Any], first: dict[str, Any]) -> bool:
    """Whether a later shard names another model than the first.

    GGUF has no key that ties shards together, but some converters repeat the model's name in each.
    """
    return any(later[key] != first[key] for key in _IDENTITY_KEYS & later.keys() & first.keys())
