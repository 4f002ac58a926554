"""Writes a GGUF file one tensor at a time, and replaces the target only once the whole file is on disk."""

import hashlib
import math
import os
import shutil
import stat
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_gguf.errors import GGUFError
from torch_gguf.file.header import ALIGNMENT_KEY, MAGIC, align, alignment_of, parse_header, stored_bytes
from torch_gguf.file.reader import DIGEST_KEY, SPLIT_KEYS, shard_names, shard_stem
from torch_gguf.file.temporaries import temporaries_for
from torch_gguf.file.values import ValueType, element_type_of, type_of
from torch_gguf.formats import Format, PlainType

_VERSION = 3
_NO_DIGEST = "?" * 32  # holds its place until the last tensor is made


class PendingTensor(NamedTuple):
    """A tensor whose bytes are made only when their turn comes, so that one at a time is in memory."""

    format: Format | PlainType
    shape: tuple[int, ...]
    stored: Callable[[], torch.Tensor]  # blocks, or plain values


def write_file(path: str | os.PathLike[str], metadata: Mapping[str, Any], tensors: Mapping[str, PendingTensor]) -> None:
    write_shards(Path(path), metadata, tensors, None)


def write_shards(
    path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, PendingTensor], limit: int | None
) -> list[Path]:
    """Writes as few files as hold at most `limit` bytes of tensors each, or one tensor. Returns their paths."""
    metadata = _own_keys(metadata)
    groups = _group(tensors, limit or math.inf)
    is_split = len(groups) > 1
    names = shard_names(f"{_stem(path)}-00001-of-{len(groups):05}.gguf") if is_split else [path.name]
    digest, digest_places = hashlib.sha256(), {}
    temporaries: dict[Path, Path] = {}  # None takes an old file's place until all are complete.
    for name in names:
        check_target(path.with_name(name))
    with temporaries_for(path) as new:
        for index, (name, group) in enumerate(zip(names, groups, strict=True)):
            keys = metadata if index == 0 else {key: metadata[key] for key in metadata.keys() & {ALIGNMENT_KEY}}
            if is_split:
                place = np.uint16(index), np.uint16(len(groups)), np.int32(len(tensors))
                keys = keys | dict(zip(SPLIT_KEYS, place, strict=True)) | {DIGEST_KEY: _NO_DIGEST}
            header = _encode_header(keys, group, alignment_of(keys))
            temporary = temporaries[path.with_name(name)] = new.file(_mode_for(path.with_name(name)))
            with temporary.open("r+b") as file:
                for piece in _contents(header, group, alignment_of(keys)):
                    file.write(piece)
                    if is_split:
                        digest.update(piece)
            if is_split:
                digest_places[temporary] = header.rindex(_NO_DIGEST.encode())
        for temporary in temporaries.values():
            with temporary.open("r+b") as file:
                if is_split:
                    file.seek(digest_places[temporary])
                    file.write(digest.hexdigest()[: len(_NO_DIGEST)].encode())
                    file.flush()
                os.fsync(file.fileno())
        try:
            _move_into_place(temporaries)
        except KeyboardInterrupt:  # To stop half way would leave neither model.
            _move_into_place(temporaries)
            raise
    return list(temporaries)


def file_size(metadata: Mapping[str, Any], tensors: Mapping[str, PendingTensor]) -> int:
    """The bytes that `write_file` would write."""
    metadata = _own_keys(metadata)
    alignment = alignment_of(metadata)
    sizes = [len(_encode_header(metadata, tensors, alignment)), *(stored_bytes(*each[:2]) for each in tensors.values())]
    return sum(align(size, alignment) for size in sizes)


def _own_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key: value for key, value in metadata.items() if key not in (*SPLIT_KEYS, DIGEST_KEY)}  # the source's
    if ALIGNMENT_KEY in keys:
        keys[ALIGNMENT_KEY] = alignment_of(keys)  # readers accept only uint32 here
    return keys


def remove_superseded(path: Path, kept: Collection[Path]) -> None:
    """Deletes what earlier saves to `path` left, except `kept`: a whole file, or shards of any count."""
    for other in earlier_saves(path):
        if not any(map(other.samefile, kept)):
            other.unlink()


def earlier_saves(path: Path) -> list[Path]:
    """The files that a save to `path` may have written."""
    named = (each for each in path.parent.iterdir() if each.name == path.name or shard_stem(each.name) == _stem(path))
    return [each for each in named if each.is_file()]


def _stem(path: Path) -> str:
    return shard_stem(path.name) or (path.stem if path.suffix.lower() == ".gguf" else path.name)


def _group(tensors: Mapping[str, PendingTensor], limit: float) -> list[dict[str, PendingTensor]]:
    groups: list[dict[str, PendingTensor]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        size = stored_bytes(tensor.format, tensor.shape)
        if groups[-1] and filled + size > limit:
            groups.append({})
            filled = 0
        groups[-1][name] = tensor
        filled += size
    return groups


def _contents(header: bytes, tensors: Mapping[str, PendingTensor], alignment: int) -> Iterator[bytes | memoryview]:
    yield header + bytes(-len(header) % alignment)
    for name, tensor in tensors.items():
        stored = tensor.stored().detach().cpu().contiguous()
        if stored.nbytes != stored_bytes(tensor.format, tensor.shape):
            raise ValueError(f"the bytes of {name!r} are not a {tensor.format.name} tensor of shape {tensor.shape}")
        if stored.nbytes:
            yield stored.as_strided([stored.numel()], [1]).view(torch.uint8).numpy().data
        yield bytes(-stored.nbytes % alignment)


def check_target(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write {path}: it is a folder or a device, not a file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")


def _mode_for(path: Path) -> int:
    """Returns a new file's permissions: as private as the old file, yet writable."""
    return path.stat().st_mode | stat.S_IRUSR | stat.S_IWUSR if path.exists() else 0o666


def _move_into_place(temporaries: Mapping[Path, Path]) -> None:
    """Renames the new files, the first one last, which a reader needs to notice a mix with shards that have no digest.

    Maps of an old file keep the old contents. A link is replaced, not followed: in the Hub's cache it leads to a blob
    that is named after its contents.
    """
    for path, temporary in reversed(list(temporaries.items())):
        if temporary.exists():
            if path.exists():
                shutil.copymode(path, temporary)
            os.replace(temporary, path)


def _encode_header(metadata: Mapping[str, Any], tensors: Mapping[str, PendingTensor], alignment: int) -> bytes:
    parts = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        try:
            stored_as = type_of(value)
            parts += [_encode_string(key), struct.pack("<I", stored_as), _encode_values([value], stored_as)]
        except (TypeError, ValueError, OverflowError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"cannot store the metadata key {key!r}: {error}") from None
    offset = 0
    for name, (format, shape, _) in tensors.items():
        entry = struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), format.type_id, offset)
        parts += [_encode_string(name), entry]
        offset = align(offset + stored_bytes(format, shape), alignment)
    header = b"".join(parts)
    try:
        parse_header(header)
    except GGUFError as error:
        raise ValueError(f"the file could not be read back: {error}") from None
    return header


def _encode_string(text: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"expected a string, not {text!r:.50}")
    encoded = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(encoded)) + encoded


def _encode_array(values: Any) -> bytes:
    stored_as = element_type_of(values)
    return struct.pack("<IQ", stored_as, len(values)) + _encode_values(list(values), stored_as)


def _encode_values(values: list, stored_as: ValueType) -> bytes:
    if stored_as is ValueType.STRING:
        return b"".join(map(_encode_string, values))
    if stored_as is ValueType.ARRAY:
        return b"".join(map(_encode_array, values))
    numbers = np.array(values, stored_as.dtype)
    if numbers.dtype.kind != "f" and numbers.tolist() != values:  # a list that was edited after loading
        raise ValueError(f"the values do not fit the list's type, {stored_as.name}")
    return numbers.tobytes()
