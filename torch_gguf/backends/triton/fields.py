"""Loads from the named fields of blocks, as wide as each field's alignment allows.

One thread decodes one *unit*: 32 consecutive weights of a row. Tensors here are `[rows, units]`, or broadcast to that.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from torch_gguf.backends.triton.floats import INTERPRETED
from torch_gguf.backends.triton.stacks import unstacked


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


@triton.constexpr_function
def _instruction(size: int, offset: int) -> str:
    kind, count = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[size], (size + 3) // 4
    return f"ld.global.{kind} {{ {', '.join(f'${i}' for i in range(count))} }}, [ ${count} + {offset} ];"


@triton.jit
def load(pointer: tl.tensor, SIZE: tl.constexpr, AS_PTX: tl.constexpr, OFFSET: tl.constexpr = 0) -> tl.tuple:
    """The `SIZE` bytes that lie `OFFSET` bytes after each pointer, aligned to that size, as one, two or four int32.

    For each `tl.load`, Triton searches the whole kernel for a layout, which can be half the time to compile it.
    `AS_PTX` avoids that on NVIDIA's cards, for kernels that keep the default layout and pipeline no loop.
    """
    TEXT: tl.constexpr = _instruction(SIZE, OFFSET)
    if not AS_PTX or INTERPRETED or not is_cuda():
        loaded = _load_flat(pointer.to(tl.pointer_type(tl.uint8)) + OFFSET, SIZE)
    elif SIZE == 16:
        loaded = tl.inline_asm_elementwise(
            TEXT, "=r,=r,=r,=r,l", [pointer.to(tl.int64)], (tl.int32, tl.int32, tl.int32, tl.int32), False, 1
        )
    elif SIZE == 8:
        loaded = tl.inline_asm_elementwise(TEXT, "=r,=r,l", [pointer.to(tl.int64)], (tl.int32, tl.int32), False, 1)
    else:
        loaded = [tl.inline_asm_elementwise(TEXT, "=r,l", [pointer.to(tl.int64)], tl.int32, False, 1)]
    return loaded


@triton.jit
def _load_flat(pointer: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """`load` through `tl.load`.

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
def _load_eight(pointer: tl.tensor) -> tl.tuple:
    """Eight words from each pointer on, in one `tl.load`. Triton analyses the kernel anew for each pipelined one."""
    addresses = pointer.to(tl.int64).reshape(1, pointer.numel) + 4 * tl.arange(0, 8)[:, None]
    stack = _load_flat(addresses, 4)[0].trans().reshape(pointer.numel, 2, 2, 2)
    return [word.reshape(pointer.shape) for word in unstacked(stack, 3)]


@triton.jit
def as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def byte(u: Unit, FIELD: tl.constexpr, index: tl.tensor = 0) -> tl.tensor:
    return load(u.row + (u.block + index), 1, u.unpacker.as_ptx, _start(u.unpacker, FIELD))[0]


@triton.jit
def short(u: Unit, FIELD: tl.constexpr, index: tl.tensor = 0) -> tl.tensor:
    return load(u.row + (u.block + 2 * index), 2, u.unpacker.as_ptx, _start(u.unpacker, FIELD))[0]


@triton.jit
def half(u: Unit, FIELD: tl.constexpr) -> tl.tensor:
    return as_half(short(u, FIELD))


@triton.jit
def _funnel(low: tl.tensor, high: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """The 32 bits of `high:low` from bit `shift` on, which is under 32."""
    if INTERPRETED or not is_cuda():
        word = (((high.to(tl.int64) << 32) | low.to(tl.uint32).to(tl.int64)) >> shift).to(tl.int32)
    else:
        TEXT: tl.constexpr = "shf.r.wrap.b32 $0, $1, $2, $3;"
        word = tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [low, high, shift], tl.int32, True, 1)
    return word


@triton.jit
def words(u: Unit, FIELD: tl.constexpr, COUNT: tl.constexpr, index: tl.tensor = 0) -> tl.tuple:
    """The `index`th run of `COUNT` 32-bit words, counted from the start of a field."""
    ALIGNMENT: tl.constexpr = _alignment(u.unpacker, FIELD, 4 * COUNT)
    AS_PTX: tl.constexpr = u.unpacker.as_ptx
    at = u.block + 4 * COUNT * index + _start(u.unpacker, FIELD)
    loaded = []
    if ALIGNMENT >= 4:
        for i in tl.static_range(0, 4 * COUNT, ALIGNMENT):
            loaded += load(u.row + at, ALIGNMENT, AS_PTX, i)
    else:
        # Cut the run out of the aligned words around it. Each of those holds a byte of the run, so all are mapped.
        first, last, skew = u.row + (at & -4), u.row + ((at + 4 * COUNT - 1) & -4), 8 * (at & 3)
        if AS_PTX or COUNT != 8:
            around = []
            for i in tl.static_range(COUNT):
                around += load(first, 4, AS_PTX, 4 * i)
        else:
            around = _load_eight(first)
        around += load(last, 4, AS_PTX)
        for i in tl.static_range(COUNT):
            loaded += [_funnel(around[i], around[i + 1], skew)]
    return loaded
