"""The header of one GGUF file, parsed without trusting any number in it."""

import itertools
import math
import mmap
import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torch_gguf.errors import GGUFError
from torch_gguf.file.values import ValueType, remember_type
from torch_gguf.formats import FORMATS, PLAIN_TYPES, Format, PlainType

MAGIC = b"GGUF"
ALIGNMENT_KEY = "general.alignment"
DEFAULT_ALIGNMENT = 32

# Far above any real model, yet low enough to bound what a damaged header can cost.
MAX_HEADER_BYTES = 2**28
MAX_KEYS = 2**16
MAX_TENSORS = 2**17
MAX_ELEMENTS = 2**24  # in all arrays together
MAX_ARRAYS = 2**16
MAX_NESTING = 8
MAX_DIMENSIONS = 8
MAX_STRING_BYTES = 2**26
MAX_NAME_BYTES = 2**16

_TENSOR_TYPES: dict[int, Format | PlainType] = {
    **{format.type_id: format for format in FORMATS.values()},
    **{plain.type_id: plain for plain in PLAIN_TYPES.values()},
}
_LENGTH = struct.Struct("<Q")


class TruncatedHeaderError(GGUFError):
    """The bytes end before the header does."""


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's entry in the header. `shape` is in torch's order, the reverse of the file's."""

    name: str
    format: Format | PlainType
    shape: tuple[int, ...]
    offset: int = field(repr=False)  # from the start of the file's tensor data

    @property
    def nbytes(self) -> int:
        return stored_bytes(self.format, self.shape)


@dataclass(frozen=True)
class Header:
    version: int
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    data_start: int


def stored_bytes(format: Format | PlainType, shape: tuple[int, ...]) -> int:
    return math.prod(shape[:-1]) * format.row_bytes(shape[-1] if shape else 1)


def alignment_of(metadata: dict[str, Any]) -> int:
    alignment = metadata.get(ALIGNMENT_KEY, DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int | np.integer) or not 0 < alignment < 2**32:
        raise GGUFError(f"{ALIGNMENT_KEY} must be a positive 32-bit integer")
    return int(alignment)


def align(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def parse_header(data: mmap.mmap | bytes) -> Header:
    """Parses the header that `data` starts with. Errors give the cause; the caller adds the file's name."""
    if data[:4] != MAGIC:
        raise GGUFError(f"not a GGUF file{_guess_contents(data[:256])}")
    cursor = _Cursor(data, len(MAGIC))
    version = cursor.integer(4)
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise GGUFError("the file is big-endian; convert it with gguf-convert-endian")
    if version not in (2, 3):
        raise GGUFError(f"GGUF version {version} is not supported, only 2 and 3")
    tensor_count, key_count = cursor.count(8, MAX_TENSORS, "tensors"), cursor.count(8, MAX_KEYS, "metadata keys")

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.name()
        if key in metadata:
            raise GGUFError(f"duplicate metadata key {key!r:.200}")
        metadata[key] = cursor.value(cursor.value_type())

    tensors: dict[str, TensorInfo] = {}
    for _ in range(tensor_count):
        tensor = cursor.tensor()
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise GGUFError(f"duplicate tensor {tensor.name!r:.200}")

    return Header(version, metadata, tensors, align(cursor.position, alignment_of(metadata)))


def _guess_contents(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return " but a Git LFS pointer; run `git lfs pull` to download the file itself"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return " but an HTML page; the download probably failed"
    if start[:4][::-1] in (b"ggml", b"ggmf", b"ggjt", b"ggla"):
        return " but an old GGML file; download or convert the model again"
    return f": it starts with {start[:8]!r}"


def check_layout(header: Header, file_bytes: int) -> None:
    """Checks where the tensors lie. The tensors must follow one another, aligned and inside the file."""
    alignment, data_bytes = alignment_of(header.metadata), max(file_bytes - header.data_start, 0)
    tensors = sorted(header.tensors.values(), key=lambda tensor: (tensor.offset, tensor.nbytes))
    for tensor in tensors:
        if tensor.offset % alignment:
            raise GGUFError(f"tensor {tensor.name!r:.200} is misaligned: its offset is no multiple of {alignment}")
        if (missing := tensor.offset + tensor.nbytes - data_bytes) > 0:
            raise GGUFError(
                f"tensor {tensor.name!r:.200} ends {missing:,} bytes past the end of the file: "
                "the file is truncated, or the tensor's offset is out of range"
            )
    # Forks of llama.cpp reuse type ids for blocks of other sizes, which shows only as an overlap or a gap.
    for tensor, following in itertools.pairwise(tensors):
        expected = align(tensor.offset + tensor.nbytes, alignment)
        if following.offset != expected:
            relation = "overlaps" if following.offset < expected else "leaves a gap before"
            raise GGUFError(
                f"tensor {tensor.name!r:.200} {relation} {following.name!r:.200}: the file is damaged, "
                f"or comes from a fork of llama.cpp with another layout for {tensor.format.name}"
            )


class _Cursor:
    """Reads the header's fields in order, never past the end of the file."""

    def __init__(self, data: mmap.mmap | bytes, position: int) -> None:
        self.data = data
        self.position = position
        self.arrays = self.elements = 0

    def take(self, size: int) -> bytes:
        self.expect(size)
        start, self.position = self.position, self.position + size
        return self.data[start : self.position]

    def expect(self, size: int) -> None:
        if self.position + size > len(self.data):
            kind = TruncatedHeaderError if self.position + size <= MAX_HEADER_BYTES else GGUFError
            raise kind("truncated: the header runs past the end of the file")
        if self.position + size > MAX_HEADER_BYTES:
            raise GGUFError(f"the header is longer than the limit of {MAX_HEADER_BYTES:,} bytes")

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, size: int, limit: int, what: str) -> int:
        count = self.integer(size)
        if count > limit:
            raise GGUFError(f"the header claims {count:,} {what}; the limit is {limit:,}")
        return count

    def string(self, limit: int = MAX_STRING_BYTES, what: str = "bytes in a string") -> str:
        # Some vocabularies hold invalid UTF-8; surrogate escapes let it be written back unchanged.
        return self.take(self.count(8, limit, what)).decode(errors="surrogateescape")

    def name(self) -> str:
        return self.string(MAX_NAME_BYTES, "bytes in a name")

    def strings(self, count: int) -> list[str]:
        """Reads a vocabulary's tokens, three times as fast as calling `string` for each."""
        self.expect(count * _LENGTH.size)
        data, position, strings = self.data, self.position, []
        last, read_length = min(len(data), MAX_HEADER_BYTES) - _LENGTH.size, _LENGTH.unpack_from
        for _ in range(count):
            start = position + 8
            end = start + (length := read_length(data, position)[0])
            if end > last or length > MAX_STRING_BYTES:
                break
            strings.append(data[start:end].decode("utf-8", "surrogateescape"))
            position = end
        self.position = position
        strings += [self.string() for _ in range(count - len(strings))]  # the header's last, or one that is at fault
        return strings

    def value_type(self) -> ValueType:
        type_id = self.integer(4)
        if type_id > max(ValueType):
            raise GGUFError(f"unknown metadata value type {type_id}")
        return ValueType(type_id)

    def value(self, stored_as: ValueType) -> Any:
        if stored_as is ValueType.STRING:
            return self.string()
        if stored_as is ValueType.ARRAY:
            return self.array(depth=1)
        return remember_type(self.numbers(stored_as, 1)[0], stored_as)

    def numbers(self, stored_as: ValueType, count: int) -> list:
        dtype = stored_as.dtype
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def array(self, depth: int) -> list:
        stored_as = self.value_type()
        count = self.count(8, MAX_ELEMENTS - self.elements, "more array elements")
        self.arrays += 1
        self.elements += count
        if depth > MAX_NESTING:
            raise GGUFError(f"arrays are nested more than {MAX_NESTING} deep")
        if self.arrays > MAX_ARRAYS:
            raise GGUFError(f"the header holds more than {MAX_ARRAYS:,} arrays")
        if stored_as is ValueType.ARRAY:
            return remember_type([self.array(depth + 1) for _ in range(count)], stored_as)
        values = self.strings(count) if stored_as is ValueType.STRING else self.numbers(stored_as, count)
        return remember_type(values, stored_as)

    def tensor(self) -> TensorInfo:
        name = self.name()
        dimensions = self.count(4, MAX_DIMENSIONS, f"dimensions in tensor {name!r:.200}")
        shape = tuple(self.numbers(ValueType.UINT64, dimensions)[::-1])
        type_id, offset = self.integer(4), self.integer(8)
        if type_id not in _TENSOR_TYPES:
            raise GGUFError(f"tensor {name!r:.200} has the unknown type id {type_id}{_origin_of_type(type_id)}")
        format = _TENSOR_TYPES[type_id]
        if isinstance(format, Format) and (not shape or shape[-1] % format.block_size):
            raise GGUFError(
                f"tensor {name!r:.200} of shape {shape} ends in a partial {format.name} block of {format.block_size}"
            )
        if math.prod(size or 1 for size in shape) >= 2**60:  # also when a zero makes the tensor empty
            raise GGUFError(f"tensor {name!r:.200} has the impossible shape {shape}")
        return TensorInfo(name, format, shape, offset)


def _origin_of_type(type_id: int) -> str:
    if type_id in (142, 143):
        return ", which is Prism's own PQ2_0 or PTQ1_0; get the model's Q2_0 file instead"
    if type_id in (97, 98, 99) or 133 <= type_id <= 399:
        return ", which is one of ik_llama.cpp's own; get a file that was made for llama.cpp"
    if type_id in (31, 32, 33, 36, 37, 38):
        return ", a repacked form that llama.cpp has dropped; get the Q4_0 or IQ4_NL file instead"
    return ", under which Ollama's first gpt-oss blobs held MXFP4; pull the model again" if type_id == 4 else ""
