"""What a kernel is told about a packed weight, and how it gets from there to floats."""

import functools
import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.triton import unpack
from torch_gguf.backends.triton.fields import Unit
from torch_gguf.backends.triton.stacks import stacked
from torch_gguf.formats import Format, codebook

UNIT = 32
MANTISSA_BITS, EXPONENT_BIAS = tl.constexpr(23), tl.constexpr(127)  # of float32
INT8_SIGN = tl.constexpr(128)


@dataclass(frozen=True, eq=False, repr=False)
class Unpacker:
    """The compile-time constant that specializes a kernel for a format."""

    format: Format
    unpack: Any
    block_bytes: int
    units_per_block: int
    aligned_rows: bool  # Every row starts on a multiple of 4 bytes.
    as_ptx: bool  # See `fields.load`.

    def __repr__(self) -> str:
        """What identifies this constant in Triton's disk cache, which cannot see that a kernel calls `unpack`."""
        source = zlib.crc32(f"{self.format.fields} {self.unpack.cache_key}".encode())
        kind = ("" if self.aligned_rows else "_skewed") + ("_ptx" if self.as_ptx else "")
        return f"{self.format.name}{kind}_{source:08x}"


@functools.cache
def _unpacker(format: Format, aligned_rows: bool, as_ptx: bool) -> Unpacker:
    function = getattr(unpack, format.name.lower())
    return Unpacker(format, function, format.block_bytes, format.block_size // UNIT, aligned_rows, as_ptx)


def unpacker_for(blocks: Tensor, format: Format, as_ptx: bool = False) -> Unpacker:
    return _unpacker(format, (blocks.data_ptr() | blocks.stride(-2)) % 4 == 0, as_ptx)


def aligned(blocks: Tensor, format: Format) -> Tensor:
    """`blocks`, copied if they are misaligned.

    Loads rely on blocks being as aligned as their size allows, which only a view into a byte buffer breaks.
    """
    return blocks.clone() if blocks.data_ptr() % math.gcd(format.block_bytes, 16) else blocks


@functools.cache
def table_on(device: torch.device, format: Format) -> Tensor | None:
    """The codebook, as words."""
    table = codebook(format)
    if table is None:
        return None
    if format.name.startswith("IQ1"):
        table = ((table[:, :4] + 1) << 3) | (table[:, 4:] + 1)  # Halved, random lookups touch fewer cache lines.
    elif table.size == 16:  # One lookup serves both nibbles of a byte.
        levels = table.reshape(-1).view(np.uint8).astype(np.int32)
        table = np.append((levels[:, None] << 16) | levels, table.reshape(-1).view(np.int32))
    return torch.tensor(table.reshape(-1).view(np.int32), device=device)


@triton.constexpr_function
def row_bytes(unpacker: Any, row_units: int) -> int:
    return row_units // unpacker.units_per_block * unpacker.block_bytes


@triton.constexpr_function
def item_of(constants: tuple[Any, ...], index: int) -> Any:
    """Takes a constant out of a tuple. In Triton 3.6, an item that a kernel takes itself is no longer a constant."""
    return constants[index]


@triton.jit
def unpack_units(row: tl.tensor, unit: tl.tensor, table: tl.tensor, UNPACKER: tl.constexpr) -> unpack.Unpacked:
    """Unpacks the units `[1, units]` of the rows that start at the pointers `[rows, 1]`."""
    block = unit // UNPACKER.units_per_block * UNPACKER.block_bytes
    if not UNPACKER.aligned_rows:
        skew = row.to(tl.int64).to(tl.int32) & 3
        row, block = row - skew, block + skew
    return UNPACKER.unpack(Unit(row, block, unit % UNPACKER.units_per_block, table, UNPACKER))


@triton.jit
def code_as_float(word: tl.tensor, i: tl.constexpr, zero: tl.tensor) -> tl.tensor:
    """`code - zero` of byte `i`.

    A byte is masked where it lies, under the exponent that makes its lowest bit worth 1. That skips the conversion
    unit, which has an eighth of the speed, and takes one shift for four weights.
    """
    PLACE: tl.constexpr = i % 2 * 8
    # No grid has a third axis, so the factor is 1. An instruction holds one constant, and two would cost a second.
    mask = tl.num_programs(2) * (255 << PLACE)
    EXPONENT: tl.constexpr = (EXPONENT_BIAS + MANTISSA_BITS - PLACE) << MANTISSA_BITS
    pair = word >> ((i & 2) * 8)  # the half of the word that holds the code
    biased = (pair & mask) ^ (EXPONENT | (INT8_SIGN << PLACE))  # flipping its sign bit adds 128 to an int8
    return biased.to(tl.float32, bitcast=True) - (zero + (2.0 ** (MANTISSA_BITS - PLACE) + INT8_SIGN))


@triton.jit
def decode_tile(row: tl.tensor, unit: tl.tensor, table: tl.tensor, UNPACKER: tl.constexpr) -> tl.tensor:
    """The float32 weights `[rows, 32 * units]`."""
    w = unpack_units(row, unit, table, UNPACKER)
    words, scales, values = stacked(w.codes, 3), stacked(w.scales, 3), []
    for i in tl.static_range(4):
        value = scales * code_as_float(words, i, w.zero)
        if len(w.offsets) > 0:
            value -= stacked(w.offsets, 3)
        values += [value]
    return stacked(values, 2).reshape(row.shape[0], 32 * unit.shape[1])
