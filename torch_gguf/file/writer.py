"""Writes a GGUF file one tensor at a time, and replaces the target only once the whole file is on disk."""

import contextlib
import math
import os
import secrets
import shutil
import stat
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from torch_gguf.errors import GGUFError
from torch_gguf.file.header import ALIGNMENT_KEY, MAGIC, align, alignment_of, parse_header, stored_bytes
from torch_gguf.file.reader import SPLIT_KEYS, shard_names
from torch_gguf.file.values import ValueType, element_type_of, type_of
from torch_gguf.formats import Format, PlainType

_VERSION = 3


class PendingTensor(NamedTuple):
    """A tensor whose bytes are made only when their turn comes, so that one at a time is in memory."""

    format: Format | PlainType
    shape: tuple[int, ...]
    stored: Callable[[], torch.Tensor]  # blocks, or plain values


def write_file(path: str | os.PathLike[str], metadata: Mapping[str, Any], tensors: Mapping[str, PendingTensor]) -> None:
    write_shards(Path(path), metadata, tensors, None)


def write_shards(
    path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, PendingTensor], limit: int | None
) -> Path:
    """As few files as hold at most `limit` bytes of tensors each, or one tensor. Returns the path of the first."""
    metadata = {key: value for key, value in metadata.items() if key not in SPLIT_KEYS}  # they were the source's
    if ALIGNMENT_KEY in metadata:
        metadata[ALIGNMENT_KEY] = alignment_of(metadata)  # readers accept only uint32 here
    groups = _group(tensors, limit or math.inf)
    stem = path.stem if path.suffix.lower() == ".gguf" else path.name
    names = shard_names(f"{stem}-00001-of-{len(groups):05}.gguf") if len(groups) > 1 else [path.name]
    with contextlib.ExitStack() as replacements:  # none takes an old file's place until all are complete
        for index, (name, group) in enumerate(zip(names, groups, strict=True)):
            keys = metadata if index == 0 else {key: metadata[key] for key in metadata.keys() & {ALIGNMENT_KEY}}
            if len(groups) > 1:
                place = np.uint16(index), np.uint16(len(groups)), np.int32(len(tensors))
                keys = keys | dict(zip(SPLIT_KEYS, place, strict=True))
            header = _encode_header(keys, group, alignment_of(keys))
            with replacements.enter_context(_replacing(path.with_name(name))).open("r+b") as file:
                _write(file, header, group, alignment_of(keys))
    return path.with_name(names[0])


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


def _write(file: BinaryIO, header: bytes, tensors: Mapping[str, PendingTensor], alignment: int) -> None:
    file.write(header)
    for name, tensor in tensors.items():
        file.write(bytes(-file.tell() % alignment))
        stored = tensor.stored().detach().cpu().contiguous()
        if stored.nbytes != stored_bytes(tensor.format, tensor.shape):
            raise ValueError(f"the bytes of {name!r} are not a {tensor.format.name} tensor of shape {tensor.shape}")
        if stored.nbytes:
            file.write(stored.as_strided([stored.numel()], [1]).view(torch.uint8).numpy().data)
    file.write(bytes(-file.tell() % alignment))
    file.flush()
    os.fsync(file.fileno())


def check_target(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write {path}: it is a folder or a device, not a file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A new file that takes the place of `path` on success. Maps of the old file keep the old contents.

    A link is replaced, not followed: in the Hub's cache it leads to a blob that is named after its contents.
    """
    check_target(path)
    temporary = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.part")
    try:
        temporary.touch(exist_ok=False)
        if path.exists():  # as private as the old file from the start, yet writable
            temporary.chmod(path.stat().st_mode | stat.S_IRUSR | stat.S_IWUSR)
        yield temporary
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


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
