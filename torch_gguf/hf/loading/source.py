"""Finds the file that a user means by a path, a folder, a Hub repository, or either with a `:Q4_K_M` tag."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError

from torch_gguf.file.header import MAGIC
from torch_gguf.file.reader import shard_names

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")

_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# Files that lie beside a model: a projector, an importance matrix, or a draft model for speculative decoding.
_COMPANION = re.compile(r"mmproj|^imatrix|\.imatrix\.gguf$|^(mtp|dflash|dspark|eagle3)-", re.IGNORECASE)
# Elsewhere in a path these words may also describe a model, so such a file only comes second.
_DOUBTFUL = re.compile(r"(?<![a-z])(imatrix|mtp|dflash|dspark|eagle3|draft)(?![a-z])", re.IGNORECASE)


def find_file(
    source: str | os.PathLike[str], gguf_file: str | None = None, *, subfolder: str | None = None, **hub: Any
) -> Path:
    """The local path of the model's file, with all its shards beside it. Downloads them if `source` is on the Hub."""
    location, tag = os.path.expanduser(source), None
    if not os.path.exists(location) and (tagged := re.fullmatch(r"(.{2,}):([^:/\\]+)", location)):
        location, tag = tagged.groups()
    if tag and gguf_file:
        raise ValueError(f"give either the tag {tag!r} or gguf_file={gguf_file!r}, not both")
    named = PurePosixPath(subfolder or "", gguf_file).as_posix() if gguf_file else None

    def pick(names: list[str]) -> str:
        return _match(names, named, location) if named else _choose(names, tag, subfolder, location)

    path = Path(location)
    if path.is_dir():
        if named and (path / named).is_file():
            return path / named
        # Large models keep their shards one folder down.
        return path / pick(_files_in(path, depth=len(PurePosixPath(named or subfolder or "").parts) + 2))
    if path.exists():
        if tag or gguf_file:
            raise ValueError(f"{path} is a file, so there is nothing for {tag or gguf_file!r} to choose from")
        return path
    is_file_name = _is_gguf(location) and not (tag or gguf_file)  # some repositories are named like one too
    if not isinstance(source, str) or not _REPOSITORY.fullmatch(location) or is_file_name:
        raise FileNotFoundError(f"no such file or folder: {location}")
    if named:
        with contextlib.suppress(FileNotFoundError):  # an exact name needs no listing
            return _download(location, named, **hub)
    return _download(location, pick(_files_on_hub(location, **hub)), **hub)


def _download(repository: str, name: str, **hub: Any) -> Path:
    paths = []
    for shard in shard_names(name):
        try:
            paths.append(huggingface_hub.hf_hub_download(repository, shard, **hub))
        except EntryNotFoundError as error:
            raise FileNotFoundError(f"cannot get {shard} from {repository}: {error}") from None
    return Path(paths[0])


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _files_in(folder: Path, depth: int) -> list[str]:
    """The GGUF files, including those with no extension, such as Ollama's blobs."""

    def is_blob(path: Path) -> bool:
        if path.suffix or "-partial" in path.name or not os.access(path, os.R_OK):
            return False
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC

    paths = [path for level in range(depth) for path in folder.glob("*/" * level + "*") if path.is_file()]
    return [path.relative_to(folder).as_posix() for path in paths if _is_gguf(path.name) or is_blob(path)]


def _files_on_hub(repository: str, local_files_only: bool = False, **hub: Any) -> list[str]:
    revision, token = hub.get("revision"), hub.get("token")

    def cached() -> list[str]:
        try:
            snapshot = huggingface_hub.snapshot_download(
                repository,
                revision=revision,
                cache_dir=hub.get("cache_dir"),
                local_files_only=True,
                ignore_patterns="*",
            )
        except FileNotFoundError:
            what = f"its revision {revision!r}" if revision else "it"
            raise FileNotFoundError(f"{repository} is not a local path, and the offline cache lacks {what}") from None
        return [path.relative_to(snapshot).as_posix() for path in Path(snapshot).rglob("*") if path.is_file()]

    if local_files_only or huggingface_hub.is_offline_mode():
        return list(filter(_is_gguf, cached()))
    try:
        names = huggingface_hub.list_repo_files(repository, revision=revision, token=token)
    except Exception as unreachable:  # its class depends on the Hub's HTTP client, which changes between versions
        try:
            names = cached()
        except FileNotFoundError:
            raise OSError(f"{repository} is not a local path, and the Hub cannot list it: {unreachable}") from None
    return list(filter(_is_gguf, names))


def _match(names: list[str], wanted: str, place: str) -> str:
    """The file that is called `wanted` in any letter case, or else is so in some folder."""
    for pattern in (re.escape(wanted), f"(?i){re.escape(wanted)}", f"(?i).*/{re.escape(wanted)}"):
        if matches := sorted(name for name in names if re.fullmatch(pattern, name)):
            if len(matches) > 1:
                raise ValueError(f"{wanted!r} could be any of these files in {place}: {', '.join(matches)}")
            return matches[0]
    raise FileNotFoundError(f"found no {wanted!r} in {place}, among: {', '.join(sorted(names)) or 'no GGUF files'}")


def _choose(names: Iterable[str], tag: str | None, subfolder: str | None, place: str) -> str:
    """The one model among `names` that `tag` names."""
    folder = PurePosixPath((subfolder or "").lower())
    models = sorted(
        {
            shard_names(name)[0]
            for name in names
            if (path := PurePosixPath(name.lower())).is_relative_to(folder)
            and not _COMPANION.search(path.name)
            and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        }
    )
    if not models:
        raise FileNotFoundError(f"{place} holds no GGUF model{f' under {subfolder}' if subfolder else ''}")
    matches = _likeliest(models, tag)
    if len(matches) == 1:
        return matches[0]
    choices = f"Name one with a tag, as in {place}:Q4_K_M, or with gguf_file: {', '.join(matches or models)}"
    if not matches:
        raise FileNotFoundError(f"no model in {place} matches {tag!r}. {choices}")
    raise ValueError(f"{place} holds {len(matches)} models{f' that match {tag!r}' if tag else ''}. {choices}")


def _likeliest(models: list[str], tag: str | None) -> list[str]:
    """The models that match, less those that look more like a companion than another does."""
    doubts = {model: len(_DOUBTFUL.findall(model)) for model in models}
    for limit in sorted(set(doubts.values())):
        likely = [model for model in models if doubts[model] <= limit]
        if matches := _tagged(likely, shard_names(tag)[0]) if tag else likely:
            return matches
    return []


def _tagged(models: list[str], tag: str) -> list[str]:
    """Those whose name ends with the tag, or else holds it as a word. `Q6_K` is not `Q6_K_L`, nor `F16` `BF16`."""
    word = rf"(^|[-._/]){re.escape(tag)}"
    for pattern in (rf"{word}((-\d+-of-\d+)?\.gguf)?$", rf"{word}[-./]"):
        if matches := [model for model in models if re.search(pattern, model, re.IGNORECASE)]:
            return matches
    return []
