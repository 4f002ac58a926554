"""Searches for a model's other files, in its folder or its repository."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch_gguf.file.reader import shard_stem
from torch_gguf.sources.choosing import match
from torch_gguf.sources.finding import files_in, list_on_hub, repository_of, untagged

Source = str | os.PathLike[str]
Found = TypeVar("Found")


class Surroundings:
    """The folder or repository in which to look for a file whose name `is_wanted`.

    Its methods take `find_file` or `find_header` as their `find`.
    """

    def __init__(self, source: Source, model: Path, hub: Mapping[str, Any], is_wanted: Callable[[str], bool]) -> None:
        self._hub = {name: value for name, value in hub.items() if name != "subfolder"}
        self.folder: Path | None = None  # unless it is a repository
        if on_hub := repository_of(source):
            self.place, self._hub["revision"] = on_hub[0], hub.get("revision") or on_hub[1]
        else:
            self.folder, self._depth = _where_to_search(source, model, is_wanted)
            self.place = str(self.folder)

    def names(self) -> list[str]:
        return files_in(self.folder, self._depth) if self.folder else list_on_hub(self.place, **self._hub)

    def get(self, name: str, find: Callable[..., Found]) -> Found:
        return find(self.place, name, **self._hub)

    def named(self, named: Source, find: Callable[..., Found]) -> Found:
        """The file that a user means by a path, by a name among these, or by a link."""
        if (path := Path(named).expanduser()).is_file():
            return find(path)
        try:
            name = match(self.names(), Path(named).as_posix(), self.place)
        except FileNotFoundError:
            if ".gguf" not in os.fspath(named).lower():  # A repository's name would fetch its model.
                raise
            return find(named, **self._hub | {"revision": None})  # It may be a link, or lie in another repository.
        return self.get(name, find)


def _where_to_search(source: Source, model: Path, is_wanted: Callable[[str], bool]) -> tuple[Path, int]:
    """Chooses a folder and a depth. The model's own comes first; shards often lie one below the other files."""
    if any(map(is_wanted, files_in(model.parent, depth=1))):
        return model.parent, 1
    if (named := Path(untagged(source)[0])).is_dir():
        return named, 2
    return model.absolute().parent.parent if shard_stem(model.name) else model.parent, 1
