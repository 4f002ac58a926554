"""The GEMV's inner loop for a small batch, on the matrix instruction of NVIDIA's warps (`mma.m16n8k16`).

That instruction gives four neighbouring lanes a quarter each of one row's columns, and of one token's. Which columns
they are does not matter to a sum, so each lane takes a whole unit. The weights then go from the registers in which
they are unpacked straight to the tensor cores, where `tl.dot` would pass them through shared memory.

Tensors here are `[groups of 8 tokens, tiles of 16 rows, threads]`, or broadcast to that.
"""

import triton
import triton.language as tl

from torch_gguf.backends.triton.fields import load
from torch_gguf.backends.triton.stacks import stacked, unstacked
from torch_gguf.backends.triton.unpack import Unpacked
from torch_gguf.backends.triton.unpacker import INT8_SIGN, MANTISSA_BITS, item_of, row_bytes, unpack_units

GROUP_TOKENS, TILE_ROWS = tl.constexpr(8), tl.constexpr(16)
SIGN_BITS = tl.constexpr(0x80808080 - 2**32)


@triton.constexpr_function
def _pair_text(dtype: tl.dtype, byte: int) -> str:
    """Puts two bytes under the exponent of 2 ** 23, and packs `(each - $2) * $3 + $4` as two 16-bit floats."""
    steps = [
        f"prmt.b32 {name}, $1, 0x4B000000, {0x7440 + byte + i}; sub.rn.f32 {name}, {name}, $2; "
        f"fma.rn.f32 {name}, {name}, $3, $4; "
        for i, name in enumerate(("low", "high"))
    ]
    return f"{{ .reg .b32 low, high; {''.join(steps)}cvt.rn.{dtype.name.replace('fp', 'f')}x2.f32 $0, high, low; }}"


@triton.constexpr_function
def _mma_text(dtype: tl.dtype) -> str:
    name = dtype.name.replace("fp", "f")
    registers = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {registers};"


@triton.jit
def as_pairs(w: Unpacked, SCALES: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """A unit's dequantized weights, as 16 words of two."""
    words, scales = stacked(w.codes, 3) ^ SIGN_BITS, stacked(w.scales, 3)  # Flipping its sign bit adds 128 to an int8.
    added = -stacked(w.offsets, 3) if len(w.offsets) > 0 else 0.0
    operands = [words, w.zero + (2.0**MANTISSA_BITS + INT8_SIGN), scales, added]
    low = tl.inline_asm_elementwise(_pair_text(DTYPE, 0), "=r,r,f,f,f", operands, tl.int32, True, 1)
    high = tl.inline_asm_elementwise(_pair_text(DTYPE, 2), "=r,r,f,f,f", operands, tl.int32, True, 1)
    return unstacked(tl.join(low, high), 4)


@triton.jit
def multiply_units(upper: tl.tuple, lower: tl.tuple, x: tl.tuple, totals: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """Adds the products of a tile's upper and lower eight rows. A thread has two tokens' sums in a row of each."""
    for i in tl.static_range(0, 16, 2):
        a, b, c, d = totals
        totals = tl.inline_asm_elementwise(
            _mma_text(DTYPE),
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            [upper[i], lower[i], upper[i + 1], lower[i + 1], x[i], x[i + 1], a, b, c, d],
            (tl.float32, tl.float32, tl.float32, tl.float32),
            False,
            1,
        )
    return totals


@triton.jit
def add_fours(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, e: tl.tensor, f: tl.tensor, g: tl.tensor, h: tl.tensor
) -> tl.tuple:
    return a + e, b + f, c + g, d + h


@triton.jit
def dot_rows(
    x: tl.tensor,
    tokens: tl.tensor,
    starts: tl.tuple,
    tables: tl.tuple,
    UNPACKERS: tl.constexpr,
    FIRST: tl.constexpr,
    ROW_UNITS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
) -> tl.tuple:
    """Does the work of `gemv.dot_rows`, for up to `TOKENS` tokens. Each warp takes four of the `UNITS`."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    GROUPS: tl.constexpr = TOKENS // GROUP_TOKENS
    TILES: tl.constexpr = ROWS // TILE_ROWS
    group, tile = tl.arange(0, GROUPS)[:, None, None] * GROUP_TOKENS, tl.arange(0, TILES)[None, :, None] * TILE_ROWS
    thread = tl.arange(0, 8 * UNITS)[None, None, :]
    line = thread // 4 % 8  # the lane's token in a group, and its row in each half of a tile
    x += tl.minimum(group + line, tokens - 1) * (ROW_UNITS * 32)
    totals = [tl.zeros((GROUPS, TILES, 8 * UNITS), tl.float32)] * (4 * len(starts))
    for first_unit in range(0, ROW_UNITS, UNITS):
        unit = first_unit + thread // 32 * 4 + thread % 4
        inside = unit < ROW_UNITS
        unit, values = tl.minimum(unit, ROW_UNITS - 1), []
        for offset in tl.static_range(0, 64, 16):
            values += load(x + unit * 32, 16, True, offset)
        if ROW_UNITS % UNITS != 0:
            values = [tl.where(inside, pair, 0) for pair in values]
        updated = []
        for i in tl.static_range(len(starts)):
            halves = []
            for skipped in tl.static_range(0, TILE_ROWS, 8):
                row = starts[i] + (tile + skipped + line) * row_bytes(item_of(UNPACKERS, FIRST + i), ROW_UNITS)
                w = unpack_units(row, unit, tables[FIRST + i], item_of(UNPACKERS, FIRST + i))
                halves += [as_pairs(w, len(w.scales), DTYPE)]
            updated += multiply_units(halves[0], halves[1], values, totals[4 * i : 4 * i + 4], DTYPE)
        totals = updated

    sums, parts, lane = [], [], tl.arange(0, 32)[None, None, :]
    for i in tl.static_range(len(starts)):
        by_warp = [each.reshape(GROUPS, TILES, UNITS // 4, 32) for each in totals[4 * i : 4 * i + 4]]
        sums += [tl.reduce(by_warp, 2, add_fours)]
    for i in tl.static_range(4):
        parts += [(group + lane % 4 * 2 + i % 2, tile + lane // 4 + i // 2 * 8, [each[i] for each in sums])]
    return parts
