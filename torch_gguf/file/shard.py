"""One file on disk: its header, and its tensors as views of a copy-on-write memory map."""

import contextlib
import copy
import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from torch_gguf.errors import GGUFError, naming
from torch_gguf.file.header import TensorInfo, check_layout, parse_header
from torch_gguf.formats import Format

_MAP_NORESERVE = 0x4000  # Linux's flag, which the mmap module has only from Python 3.13


class Shard:
    """One GGUF file on disk. Holds the file open only while it parses, and for as long as mapped tensors live."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        if path.exists() and not path.is_file():  # opening a pipe would wait for its writer
            raise GGUFError(f"{path}: a folder, a pipe or a device, not a file")
        with path.open("rb") as file:
            self._identity = _identify(file.fileno())
            if not self._identity.size:
                raise GGUFError(f"{path}: the file is empty")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data, naming(path):
                self.header = parse_header(data)
                check_layout(self.header, len(data))

    def beside(self, path: Path) -> "Shard":
        """Another shard of the same model."""
        if not path.is_file():
            raise GGUFError(f"{self.path}: the shard {path.name} is missing")
        return Shard(path)

    def kept_open(self) -> "Shard":
        """A copy that holds the file open, but not its metadata, which `read_metadata` gives."""
        kept = copy.copy(self)
        kept.header = replace(self.header, metadata={})
        kept._descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(kept, os.close, kept._descriptor)
        return kept

    def read_metadata(self) -> dict[str, Any]:
        with self._open_again() as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return parse_header(data).metadata

    def map(self) -> dict[str, torch.Tensor]:
        """Every tensor in a new map: plain types as themselves, block formats as uint8 `[..., row_bytes]`."""
        with self._open_again() as file:
            data = _map_copy_on_write(file.fileno())
        return {name: _view(data, self.header.data_start, info) for name, info in self.header.tensors.items()}

    @contextlib.contextmanager
    def _open_again(self) -> Iterator[BinaryIO]:
        with open(self.path if self._descriptor is None else os.dup(self._descriptor), "rb") as file:
            if _identify(file.fileno()) != self._identity:
                raise GGUFError(f"{self.path}: the file has changed since its header was read")
            yield file


class _Identity(NamedTuple):
    inode: int
    size: int
    modified: int


def _identify(descriptor: int) -> _Identity:
    status = os.fstat(descriptor)
    return _Identity(status.st_ino, status.st_size, status.st_mtime_ns)


def _map_copy_on_write(descriptor: int) -> mmap.mmap:
    if sys.platform == "linux":  # which otherwise refuses a writable map that is larger than memory
        return mmap.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)


def stored_as(info: TensorInfo) -> tuple[torch.dtype, tuple[int, ...]]:
    """The dtype and shape of a tensor in a map."""
    if isinstance(info.format, Format):
        return torch.uint8, (*info.shape[:-1], info.format.row_bytes(info.shape[-1]))
    return info.format.dtype, info.shape


def _view(data: mmap.mmap, data_start: int, info: TensorInfo) -> torch.Tensor:
    dtype, shape = stored_as(info)
    if not info.nbytes:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # Each tensor gets its own storage, or pickling one of them would copy the whole file.
    start = data_start + info.offset
    stored = torch.frombuffer(data, dtype=torch.uint8, count=info.nbytes, offset=start)
    if start % dtype.itemsize:  # a file may be aligned less strictly than torch's kernels need
        stored = stored.clone()
    return stored.view(dtype).view(shape)
