"""One file on the Hub: downloading it, or reading only its header, by range requests."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from torch_gguf.errors import naming
from torch_gguf.file.header import Header, TruncatedHeaderError, check_layout, parse_header
from torch_gguf.file.shard import Shard, stored_as

_FIRST_BYTES = 2**16  # A later shard's header is shorter, and a vocabulary takes up to about 16 MB.
_GROWTH = 4
_MOST_SKIPPED = 2**26  # bytes, where a server ignores ranges
_TIMEOUT = 30  # seconds


class UnreadableError(OSError):
    """A range request failed, though the file may be there."""


class HubFile(NamedTuple):
    repository: str
    name: str
    options: Mapping[str, Any]  # those of `hf_hub_download`

    def download(self) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(self.repository, self.name, **self.options))
        except EntryNotFoundError as error:
            raise self._missing(error) from None

    def would_download(self) -> bool:
        """Whether the file has yet to come over the network."""
        if self.options.get("local_files_only") or huggingface_hub.is_offline_mode():
            return False
        place = {name: self.options.get(name) for name in ("cache_dir", "revision")}
        cached = huggingface_hub.try_to_load_from_cache(self.repository, self.name, **place)
        return bool(self.options.get("force_download")) or not isinstance(cached, str)

    def exists(self) -> bool:
        """Raises the Hub's own error if the repository is gated, or cannot be reached."""
        if self.would_download():
            with contextlib.suppress(Exception):  # The download below fails too, and says why.
                try:
                    return bool(huggingface_hub.get_hf_file_metadata(self._url(), token=self.options.get("token")))
                except EntryNotFoundError:
                    return False
        try:
            return bool(self.download())
        except FileNotFoundError:
            return False

    def read(self, start: int, count: int) -> tuple[bytes, int]:
        """At most `count` bytes, and the size of the whole file."""
        headers = build_hf_headers(token=self.options.get("token"))
        headers |= {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        try:
            session = huggingface_hub.get_session()
            with session.stream("GET", self._url(), headers=headers, follow_redirects=True, timeout=_TIMEOUT) as reply:
                hf_raise_for_status(reply)
                return _take(reply, start, count)
        except EntryNotFoundError as error:
            raise self._missing(error) from None
        except (GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError):
            raise
        except Exception as error:  # its class depends on the Hub's HTTP client, which changes between versions
            raise UnreadableError(f"cannot read the header of {self.name} in {self.repository}: {error}") from None

    def _url(self) -> str:
        return huggingface_hub.hf_hub_url(self.repository, self.name, revision=self.options.get("revision"))

    def _missing(self, error: Exception) -> FileNotFoundError:
        return FileNotFoundError(f"cannot get {self.name} from {self.repository}: {error}")


class RemoteShard(Shard):
    """A file that is not downloaded. Its `path` is the one in its repository, and its tensors have no values."""

    def __init__(self, file: HubFile) -> None:
        self.file, self.path = file, Path(file.name)
        with naming(f"{file.repository}/{file.name}"):
            self.header = _read_header(file)

    def beside(self, path: Path) -> "RemoteShard":
        return RemoteShard(self.file._replace(name=path.as_posix()))

    def kept_open(self) -> "RemoteShard":
        return self

    def map(self) -> dict[str, torch.Tensor]:
        """Every tensor on the meta device."""
        layouts = {name: stored_as(info) for name, info in self.header.tensors.items()}
        return {name: torch.empty(shape, dtype=dtype, device="meta") for name, (dtype, shape) in layouts.items()}

    def fetch(self, name: str) -> torch.Tensor:
        """The values of one tensor, as `Shard.map` gives them."""
        info = self.header.tensors[name]
        dtype, shape = stored_as(info)
        data = bytearray(self.file.read(self.header.data_start + info.offset, info.nbytes)[0])
        return torch.frombuffer(data, dtype=dtype).view(shape)


def _read_header(file: HubFile) -> Header:
    data, size = file.read(0, _FIRST_BYTES)
    while True:
        try:
            header = parse_header(data)
            break
        except TruncatedHeaderError:
            if len(data) >= size:
                raise
        data += file.read(len(data), (_GROWTH - 1) * len(data))[0]
    check_layout(header, size)
    return header


def _take(reply: Any, start: int, count: int) -> tuple[bytes, int]:
    """The bytes asked for, and the file's size. If the server ignores the range, reading stops after them."""
    is_range = reply.status_code == 206
    size = int(reply.headers["Content-Range"].rpartition("/")[2] if is_range else reply.headers["Content-Length"])
    if (skipped := 0 if is_range else start) > _MOST_SKIPPED:
        raise OSError("the server takes no range requests")
    data = bytearray()
    for chunk in reply.iter_bytes():
        data += chunk
        if not is_range and len(data) >= skipped + count:
            break
    if len(data := data[skipped : skipped + count]) < min(count, size - start):
        raise OSError("the server sent fewer bytes than it was asked for")
    return bytes(data), size
