"""Finds the file that a user means by a path, a folder, a Hub repository or a link, with or without a tag."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote

import huggingface_hub

from torch_gguf.file.header import MAGIC
from torch_gguf.file.reader import GGUFFile, shard_names
from torch_gguf.file.shard import Shard
from torch_gguf.sources.choosing import choose, match
from torch_gguf.sources.hub import HubFile, RemoteShard, UnreadableError

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")

_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SITE = re.compile(r"hf://|(https?://)?(www\.)?(hf|huggingface)\.co/")
_LINK = re.compile(
    r"(?P<repository>[^/@]+/[^/@]+)(@(?P<at>[^/]+))?"
    r"(/(blob|resolve|tree)/(?P<revision>refs/pr/\d+|[^/]+))?(/(?P<path>.*))?"
)


def take_hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the Hub's options from a caller's keywords, and returns them."""
    return {name: options.pop(name) for name in _HUB_OPTIONS & options.keys()}


def find_file(
    source: str | os.PathLike[str],
    gguf_file: str | None = None,
    *,
    check: Callable[[RemoteShard], None] | None = None,
    **hub: Any,
) -> Path:
    """The local path of the model's file, with all its shards beside it. Downloads them if `source` is on the Hub.

    Before anything is downloaded, `check` sees the first shard's header, and may raise a `GGUFError`.
    """
    if isinstance(files := _locate(source, gguf_file, **hub), Path):
        return files
    if check and any(file.would_download() for file in files):
        with contextlib.suppress(UnreadableError):  # The download has more ways than a range request.
            check(RemoteShard(files[0]))
    return [file.download() for file in files][0]  # noqa: RUF015


def find_header(source: str | os.PathLike[str], gguf_file: str | None = None, **hub: Any) -> Shard:
    """The shard that holds the model's metadata. From the Hub only its header is read, unless it is in the cache."""
    if not isinstance(path := _locate(source, gguf_file, **hub), Path):
        return RemoteShard(path[0]) if path[0].would_download() else Shard(path[0].download())
    first = path.with_name(shard_names(path.name)[0])
    return Shard(first if first.exists() else GGUFFile(path).path)  # which says what is missing


def names_gguf(source: str) -> bool:
    """Whether `convert` should open this as GGUF. A bare repository, or a folder with a config, is a checkpoint."""
    if (path := Path(source).expanduser()).is_dir():
        return not (path / "config.json").exists() and bool(files_in(path, depth=2))
    return path.exists() or _is_gguf(source) or not _REPOSITORY.fullmatch(source)


def is_gguf_source(source: str | os.PathLike[str], *, subfolder: str | None = None, **hub: Any) -> bool:
    """Whether a name means a GGUF model, and nothing that transformers could load without us.

    Only a repository with "gguf" in its name is listed, so that other names cost no request.
    """
    location = os.path.expanduser(source)
    if os.path.isfile(location):
        return _is_gguf(location) or _is_blob(Path(location))
    if os.path.isdir(location):
        folder = Path(location, subfolder or "")
        return not any(map(_is_checkpoint, map(str, folder.glob("*")))) and bool(files_in(folder, depth=2))
    if is_no_repository(location):
        return _is_gguf(location) or bool(_SITE.match(location) or re.fullmatch(r".{2,}:[^:/\\]+", location))
    if _is_gguf(location) or "gguf" not in location.lower():
        return _is_gguf(location)
    try:
        names = _all_files_on_hub(location, **hub)
    except OSError:
        return False
    return any(map(_is_gguf, names)) and not any(map(_is_checkpoint, names))


def is_no_repository(source: str | os.PathLike[str]) -> bool:
    """Whether this is neither a folder nor the bare name of a repository."""
    location = os.path.expanduser(source)
    return os.path.isfile(location) or not (os.path.isdir(location) or _REPOSITORY.fullmatch(location))


def repository_of(source: str | os.PathLike[str]) -> tuple[str, str | None] | None:
    """The repository and the revision that a source names, unless it is local."""
    location = untagged(source)[0]
    if os.path.exists(location):
        return None
    return link[:2] if (link := _as_link(location)) else (location, None)


def list_on_hub(repository: str, **hub: Any) -> list[str]:
    """The GGUF files in a repository."""
    return list(filter(_is_gguf, _all_files_on_hub(repository, **hub)))


def untagged(source: str | os.PathLike[str]) -> tuple[str, str | None]:
    location = os.path.expanduser(source)
    if os.path.exists(location) or not (tagged := re.fullmatch(r"(.{2,}):([^:/\\]+)", location)):
        return location, None
    return tagged[1], None if tagged[2] == "latest" else tagged[2]


def _locate(
    source: str | os.PathLike[str], gguf_file: str | None, *, subfolder: str | None = None, **hub: Any
) -> Path | list[HubFile]:
    """A local file, or the shards on the Hub."""
    location, tag = untagged(source)
    if isinstance(source, str) and not os.path.exists(location) and (link := _as_link(location)):
        location, revision, inside = link
        hub["revision"] = hub.get("revision") or revision
        if _is_gguf(inside) and gguf_file:
            raise ValueError(f"{source} names a file, so there is nothing for {gguf_file!r} to choose from")
        gguf_file, subfolder = (inside, None) if _is_gguf(inside) else (gguf_file, inside or subfolder)
        try:
            return _on_hub(location, _Picker(location, tag, gguf_file, subfolder), **hub)
        except OSError as error:
            if _SITE.match(source):
                raise
            raise FileNotFoundError(f"no such file or folder: {source}. Nor is it on the Hub: {error}") from None
    picker, path = _Picker(location, tag, gguf_file, subfolder), Path(location)
    if path.is_dir():
        if picker.name and (path / picker.name).is_file():
            return path / picker.name
        # Large models keep their shards one folder down.
        names = files_in(path, depth=len(PurePosixPath(picker.name or subfolder or "").parts) + 2)
        return path / picker.pick(names, guesses=False)
    if path.exists():
        if tag or gguf_file:
            raise ValueError(f"{path} is a file, so there is nothing for {tag or gguf_file!r} to choose from")
        return path
    is_file_name = _is_gguf(location) and not (tag or gguf_file)  # some repositories are named like one too
    if not isinstance(source, str) or not _REPOSITORY.fullmatch(location) or is_file_name:
        raise FileNotFoundError(f"no such file or folder: {location}")
    return _on_hub(location, picker, **hub)


def _as_link(location: str) -> tuple[str, str | None, str] | None:
    """The repository, revision and path in a link to the Hub, or in `org/repository/file.gguf`."""
    if site := _SITE.match(location):
        address, _, query = location[site.end() :].partition("#")[0].partition("?")
    elif _is_gguf(location) and location.count("/") > 1 and not os.path.exists(location.partition("/")[0] or "/"):
        address, query = location, ""
    else:
        return None
    found = _LINK.fullmatch(address.rstrip("/"))
    if not found or not _REPOSITORY.fullmatch(found["repository"]):
        return None
    revision, shown = found["revision"] or found["at"], parse_qs(query).get("show_file_info", [""])[0]
    return found["repository"], revision and unquote(revision), unquote(found["path"] or "") or shown


class _Picker:
    """Picks a model among the files of a folder or a repository, by its name or by a tag."""

    def __init__(self, place: str, tag: str | None, gguf_file: str | None, subfolder: str | None) -> None:
        if tag and gguf_file:
            raise ValueError(f"give either the tag {tag!r} or gguf_file={gguf_file!r}, not both")
        self.place, self.tag, self.subfolder = place, tag, subfolder
        self.name = gguf_file and PurePosixPath(subfolder or "", gguf_file).as_posix()

    def pick(self, names: list[str], guesses: bool) -> str:
        if self.name:
            return match(names, self.name, self.place)
        return choose(names, self.tag, self.subfolder, self.place, guesses)


def _on_hub(repository: str, picker: _Picker, **hub: Any) -> list[HubFile]:
    def shards(name: str) -> list[HubFile]:
        return [HubFile(repository, each, hub) for each in shard_names(name)]

    if picker.name and (named := shards(picker.name))[0].exists():  # an exact name needs no listing
        return named
    return shards(picker.pick(list_on_hub(repository, **hub), guesses=True))


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _is_checkpoint(name: str) -> bool:
    return bool(re.search(r"\.safetensors$|(pytorch|adapter)_model[^/]*\.bin$", name))


def _is_blob(path: Path) -> bool:
    if path.suffix or "-partial" in path.name or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def files_in(folder: Path, depth: int) -> list[str]:
    """The GGUF files, including those with no extension, such as Ollama's blobs."""

    paths = [path for level in range(depth) for path in folder.glob("*/" * level + "*") if path.is_file()]
    return [path.relative_to(folder).as_posix() for path in paths if _is_gguf(path.name) or _is_blob(path)]


def _all_files_on_hub(repository: str, local_files_only: bool = False, **hub: Any) -> list[str]:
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
        return cached()
    try:
        names = huggingface_hub.list_repo_files(repository, revision=revision, token=token)
    except Exception as unreachable:  # its class depends on the Hub's HTTP client, which changes between versions
        try:
            names = cached()
        except FileNotFoundError:
            raise OSError(f"{repository} is not a local path, and the Hub cannot list it: {unreachable}") from None
    return names
