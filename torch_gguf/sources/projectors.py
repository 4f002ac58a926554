"""Finds the projector that goes with a model: beside it, or in its repository."""

import contextlib
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from torch_gguf.errors import GGUFError
from torch_gguf.file import GGUFFile
from torch_gguf.file.reader import shard_stem
from torch_gguf.file.shard import Shard
from torch_gguf.sources.finding import find_file
from torch_gguf.sources.nearby import Source, Surroundings

_PRECISIONS = ("f16", "bf16", "q8_0", "f32")  # the best first. The first two are as good as the last, at half its size.
_NO_PART_OF_A_NAME = re.compile(r"mmproj|model|gguf|ud|(b?fp?|i?q)\d+(_\w+)?|")


def find_projector(
    source: Source, model: GGUFFile, named: bool | Source, hub: Mapping[str, Any], check: Callable[[Path], object]
) -> Path:
    """The local path of the projector that is `named`, or else of the one for `model`.

    `check` raises a `GGUFError` for a projector that the model cannot take.
    """
    near = Surroundings(source, model.path, hub, _has_projector_name)
    if not isinstance(named, bool):
        return near.named(named, find_file)
    names = (
        _fitting(near.folder, near.names(), model, check) if near.folder else filter(_has_projector_name, near.names())
    )
    return near.get(_likeliest(list(names), model.path, near.place), find_file)


def _has_projector_name(name: str) -> bool:
    return bool(re.match(r"(?!\.).*mmproj", PurePosixPath(name).name, re.IGNORECASE))


def _fitting(folder: Path, names: Collection[str], model: GGUFFile, check: Callable[[Path], object]) -> list[str]:
    """The projectors that the model could take. If some bear its `general.name`, only those."""
    titles, refusals = {}, []
    for name in names:
        if _has_projector_name(name) or (not Path(name).suffix and _is_projector_blob(folder / name)):
            try:
                check(folder / name)
                titles[name] = Shard(folder / name).header.metadata.get("general.name")
            except GGUFError as error:
                refusals.append(error)
    if refusals and not titles:
        raise refusals[0]
    namesakes = [name for name, title in titles.items() if title and title == model.metadata.get("general.name")]
    return namesakes or list(titles)


def _is_projector_blob(path: Path) -> bool:
    with contextlib.suppress(GGUFError):
        return Shard(path).header.metadata.get("general.architecture") == "clip"
    return False


def _likeliest(names: Collection[str], model: Path, place: str) -> str:
    """The one that is named after the model's file, or else after its model, in the best precision."""
    if not names:
        raise FileNotFoundError(
            f"{place} holds no projector for {model.name}; give its path, as in mmproj='mmproj.gguf'"
        )
    own = _words(f"{model.parent.name}/{model.name}")

    def kinship(name: str) -> tuple[bool, int, int]:
        is_its_own = PurePosixPath(name).stem == f"mmproj-{shard_stem(model.name) or model.stem}"
        return is_its_own, len(_words(name) & own), -len(_words(name) - own)

    nearest = sorted(name for name in names if kinship(name) == max(map(kinship, names)))
    if len({frozenset(_words(name)) for name in nearest}) > 1:
        raise ValueError(f"{place} holds several projectors that may be {model.name}'s. Name one: {', '.join(nearest)}")
    by_precision = (name for each in _PRECISIONS for name in nearest if each in re.split(r"[-.]", name.lower()))
    return next(by_precision, nearest[0])


def _words(name: str) -> set[str]:
    return {word for word in re.split(r"[-./]", name.lower()) if not _NO_PART_OF_A_NAME.fullmatch(word)}
