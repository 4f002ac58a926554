"""Loads from the named fields of blocks, as wide as each field's alignment allows.

One thread decodes one *unit*: 32 consecutive weights of a row. Tensors here are `[rows, units]`, or broadcast to that.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl


class Unit(NamedTuple):
    row: tl.tensor  # a pointer at or just before the row, aligned to at least 4 bytes
    block: tl.tensor  # bytes from there to the block; rows share this, and the work on it, if they are all aligned
    index: tl.tensor  # which unit of the block
    table: tl.tensor  # the codebook
    unpacker: Any


@triton.constexpr_function
def _start(unpacker: Any, field: str) -> int:
    return unpacker.format.fields[field].start


@triton.constexpr_function
def _alignment(unpacker: Any, field: str, size: int) -> int:
    return math.gcd(unpacker.format.block_bytes, unpacker.format.fields[field].start, size, 16)


@triton.jit
def load(pointer: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """The `SIZE` bytes at each pointer, which is aligned to that size, as one, two or four int32.

    Triton deals addresses to threads by what it can prove about them, and moves values through shared memory when two
    loads disagree. A flat list with no known neighbours leaves it one choice.
    """
    COUNT: tl.constexpr = (SIZE + 3) // 4
    TYPE: tl.constexpr = tl.pointer_type(tl.uint8 if SIZE == 1 else tl.uint16 if SIZE == 2 else tl.int32)
    # As integers, since Triton 3.8 cannot reshape pointers for AMD's cards.
    flat = tl.multiple_of(tl.max_contiguous(pointer.to(tl.int64).reshape(pointer.numel).to(TYPE), 1), SIZE)
    if COUNT == 1:
        loaded = [tl.load(flat).to(tl.int32)]
    elif COUNT == 2:
        loaded = tl.split(tl.load(flat[:, None] + tl.arange(0, 2)))
    else:
        even, odd = tl.split(tl.load(flat[:, None] + tl.arange(0, 4)).reshape(pointer.numel, 2, 2))
        even, odd = tl.split(even), tl.split(odd)
        loaded = [even[0], odd[0], even[1], odd[1]]
    return [word.reshape(pointer.shape) for word in loaded]


@triton.jit
def as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def byte(u: Unit, FIELD: tl.constexpr, index: tl.tensor = 0) -> tl.tensor:
    return load(u.row + (u.block + index) + _start(u.unpacker, FIELD), 1)[0]


@triton.jit
def short(u: Unit, FIELD: tl.constexpr, index: tl.tensor = 0) -> tl.tensor:
    return load(u.row + (u.block + 2 * index) + _start(u.unpacker, FIELD), 2)[0]


@triton.jit
def half(u: Unit, FIELD: tl.constexpr) -> tl.tensor:
    return as_half(short(u, FIELD))


@triton.jit
def words(u: Unit, FIELD: tl.constexpr, COUNT: tl.constexpr, index: tl.tensor = 0) -> tl.tuple:
    """The `index`th run of `COUNT` 32-bit words, counted from the start of a field."""
    ALIGNMENT: tl.constexpr = _alignment(u.unpacker, FIELD, 4 * COUNT)
    at = u.block + 4 * COUNT * index + _start(u.unpacker, FIELD)
    loaded = []
    if ALIGNMENT >= 4:
        for i in tl.static_range(0, 4 * COUNT, ALIGNMENT):
            loaded += load(u.row + at + i, ALIGNMENT)
    else:
        # Cut the run out of the aligned words around it. Each of those holds a byte of the run, so all are mapped.
        first, skew = u.row + (at & -4), 8 * (at & 3)
        low = load(first, 4)[0]
        for i in tl.static_range(1, COUNT + 1):
            high = load(first + 4 * i if i < COUNT else u.row + ((at + 4 * COUNT - 1) & -4), 4)[0]
            loaded += [(((high.to(tl.int64) << 32) | low.to(tl.uint32).to(tl.int64)) >> skew).to(tl.int32)]
            low = high
    return loaded
