"""ggml's tensor types: the layout of each block format, the plain types, and the codebooks."""

import functools
import itertools
from dataclasses import dataclass, field

import numpy as np
import torch


@dataclass(frozen=True)
class Format:
    """A block format: `block_size` consecutive weights of a row, packed into named fields."""

    name: str
    type_id: int
    block_size: int
    block_bytes: int
    fields: dict[str, slice] = field(compare=False, repr=False)  # each field's bytes within a block

    def __hash__(self) -> int:
        return self.type_id  # every matmul on a GPU looks its plan up by this

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_size

    def row_bytes(self, columns: int) -> int:
        if columns % self.block_size:
            raise ValueError(f"a {self.name} row holds a multiple of {self.block_size} weights, not {columns}")
        return columns // self.block_size * self.block_bytes

    def columns(self, row_bytes: int) -> int:
        if row_bytes % self.block_bytes:
            raise ValueError(f"a {self.name} row takes a multiple of {self.block_bytes} bytes, not {row_bytes}")
        return row_bytes // self.block_bytes * self.block_size


def _format(name: str, type_id: int, block_size: int, /, **sizes: int) -> Format:
    ends = list(itertools.accumulate(sizes.values()))
    fields = {key: slice(end - size, end) for (key, size), end in zip(sizes.items(), ends, strict=True)}
    return Format(name, type_id, block_size, ends[-1], fields)


# Field names follow ggml's structs; where ggml packs two arrays into one field, each has its own name.
FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        _format("Q1_0", 41, 128, d=2, qs=16),
        _format("Q2_0", 42, 64, d=2, qs=16),
        _format("Q4_0", 2, 32, d=2, qs=16),
        _format("Q4_1", 3, 32, d=2, m=2, qs=16),
        _format("Q5_0", 6, 32, d=2, qh=4, qs=16),
        _format("Q5_1", 7, 32, d=2, m=2, qh=4, qs=16),
        _format("Q8_0", 8, 32, d=2, qs=32),
        _format("Q8_1", 9, 32, d=2, sum=2, qs=32),
        _format("Q2_K", 10, 256, scales=16, qs=64, d=2, dmin=2),
        _format("Q3_K", 11, 256, hmask=32, qs=64, scales=12, d=2),
        _format("Q4_K", 12, 256, d=2, dmin=2, scales=12, qs=128),
        _format("Q5_K", 13, 256, d=2, dmin=2, scales=12, qh=32, qs=128),
        _format("Q6_K", 14, 256, ql=128, qh=64, scales=16, d=2),
        _format("Q8_K", 15, 256, d=4, qs=256, sums=32),
        _format("IQ1_S", 19, 256, d=2, qs=32, qh=16),
        _format("IQ1_M", 29, 256, qs=32, qh=16, scales=8),
        _format("IQ2_XXS", 16, 256, d=2, qs=64),
        _format("IQ2_XS", 17, 256, d=2, qs=64, scales=8),
        _format("IQ2_S", 22, 256, d=2, qs=32, signs=32, qh=8, scales=8),
        _format("IQ3_XXS", 18, 256, d=2, qs=64, signs=32),
        _format("IQ3_S", 21, 256, d=2, qs=64, qh=8, signs=32, scales=4),
        _format("IQ4_NL", 20, 32, d=2, qs=16),
        _format("IQ4_XS", 23, 256, d=2, scales_h=2, scales_l=4, qs=128),
        _format("TQ1_0", 34, 256, qs=48, qh=4, d=2),
        _format("TQ2_0", 35, 256, qs=64, d=2),
        _format("MXFP4", 39, 32, e=1, qs=16),
        _format("NVFP4", 40, 64, d=4, qs=32),
    )
}


def get_format(format: str | Format) -> Format:
    """The format of this name, in any letter case."""
    if isinstance(format, Format):
        return format
    if format in FORMATS:
        return FORMATS[format]
    if format.upper() not in FORMATS:
        raise ValueError(f"unknown block format {format!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[format.upper()]


# A model whose activations have another dtype holds its F16 and BF16 matrices as packed ones, with blocks of one.
HALVES = {"F16": Format("F16", 1, 1, 2, {}), "BF16": Format("BF16", 30, 1, 2, {})}


def held_format(name: str) -> Format:
    """The format of a packed tensor."""
    return HALVES.get(name) or get_format(name)


@dataclass(frozen=True)
class PlainType:
    """A tensor type that torch holds as it is stored."""

    name: str
    type_id: int
    dtype: torch.dtype

    def row_bytes(self, columns: int) -> int:
        return columns * self.dtype.itemsize


PLAIN_TYPES: dict[str, PlainType] = {
    plain.name: plain
    for plain in (
        PlainType("F32", 0, torch.float32),
        PlainType("F16", 1, torch.float16),
        PlainType("BF16", 30, torch.bfloat16),
        PlainType("F64", 28, torch.float64),
        PlainType("F8_E4M3", 43, torch.float8_e4m3fn),
        PlainType("I8", 24, torch.int8),
        PlainType("I16", 25, torch.int16),
        PlainType("I32", 26, torch.int32),
        PlainType("I64", 27, torch.int64),
    )
}

_SHARED_CODEBOOKS = {"IQ1_M": "IQ1_S", "IQ4_XS": "IQ4_NL", "NVFP4": "MXFP4"}


@functools.cache
def codebook(format: Format) -> np.ndarray | None:
    """The int8 table `[entries, codes per entry]` in which a format looks its codes up, if it has one."""
    if not format.name.startswith("IQ") and not format.name.endswith("FP4"):
        return None
    from gguf import quants  # slow to import, and most formats do not need it

    source = getattr(quants, _SHARED_CODEBOOKS.get(format.name, format.name))
    if hasattr(source, "kvalues"):
        return np.array(source.kvalues, np.int8).reshape(-1, 1)
    source.init_grid()
    return source.grid.reshape(source.grid_shape).astype(np.int8)
