"""Finds the file that a user means by a path, a folder, a Hub repository, or either with a `:Q4_K_M` tag."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from torch_gguf.file.reader import shard_names

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")

_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_COMPANION = re.compile(r"mmproj|^imatrix|[.-]imatrix\.gguf$", re.IGNORECASE)  # files that lie beside a model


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

    path = Path(location)
    if path.is_dir():
        return path / (named or _choose(_files_in(path), tag, subfolder, location))
    if path.exists():
        if tag or gguf_file:
            raise ValueError(f"{path} is a file, so there is nothing for {tag or gguf_file!r} to choose from")
        return path
    if not isinstance(source, str) or not _REPOSITORY.fullmatch(location) or location.endswith(".gguf"):
        raise FileNotFoundError(f"no such file or folder: {location}")
    chosen = named or _choose(_files_on_hub(location, **hub), tag, subfolder, location)
    shards = [huggingface_hub.hf_hub_download(location, name, **hub) for name in shard_names(chosen)]
    return Path(shards[0])


def _files_in(folder: Path) -> list[str]:
    """Large models keep their shards one folder down."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _files_on_hub(repository: str, local_files_only: bool = False, **hub: Any) -> list[str]:
    revision, token = hub.get("revision"), hub.get("token")

    def cached() -> list[str]:
        snapshot = huggingface_hub.snapshot_download(
            repository, revision=revision, cache_dir=hub.get("cache_dir"), local_files_only=True, ignore_patterns="*"
        )
        return _files_in(Path(snapshot))

    if local_files_only or huggingface_hub.is_offline_mode():
        return cached()
    try:
        return huggingface_hub.list_repo_files(repository, revision=revision, token=token)
    except Exception as unreachable:  # its class depends on the Hub's HTTP client, which changes between versions
        try:
            return cached()
        except FileNotFoundError:
            raise OSError(f"{repository} is not a local path, and the Hub cannot list it: {unreachable}") from None


def _choose(names: Iterable[str], tag: str | None, subfolder: str | None, place: str) -> str:
    """The one model among `names` that `tag` names."""
    models = sorted(
        {
            shard_names(name)[0]
            for name in names
            if name.lower().endswith(".gguf")
            and PurePosixPath(name).is_relative_to(subfolder or "")
            and not _COMPANION.search(PurePosixPath(name).name)
            and not PurePosixPath(name).name.startswith(".")
        }
    )
    if not models:
        raise FileNotFoundError(f"{place} holds no GGUF model")
    matches = _tagged(models, tag) if tag else models
    if len(matches) == 1:
        return matches[0]
    choices = f"Name one with a tag, as in {place}:Q4_K_M, or with gguf_file: {', '.join(matches or models)}"
    if not matches:
        raise FileNotFoundError(f"no model in {place} matches {tag!r}. {choices}")
    raise ValueError(f"{place} holds {len(matches)} models{f' that match {tag!r}' if tag else ''}. {choices}")


def _tagged(models: list[str], tag: str) -> list[str]:
    """Those whose name ends with the tag, or else holds it as a word. `Q6_K` is not `Q6_K_L`, nor `F16` `BF16`."""
    word = rf"(^|[-._/]){re.escape(tag)}"
    for pattern in (rf"{word}((-\d+-of-\d+)?\.gguf)?$", rf"{word}[-./]"):
        if matches := [model for model in models if re.search(pattern, model, re.IGNORECASE)]:
            return matches
    return []
