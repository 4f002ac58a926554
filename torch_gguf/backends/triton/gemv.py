"""The matmul for a few tokens, which runs at the speed of memory.

A thread keeps one unit of each token in registers, and multiplies the same unit of several rows by it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.triton.fields import as_half, load
from torch_gguf.backends.triton.floats import narrow
from torch_gguf.backends.triton.launch import launch
from torch_gguf.backends.triton.unpack import Unpacked
from torch_gguf.backends.triton.unpacker import UNIT, code_as_float, table_on, unpack_units, unpacker_for
from torch_gguf.formats import Format


@triton.jit
def load_unit(x: tl.tensor) -> tl.tuple:
    """The 32 values at each pointer, as float32."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    values = []
    for start in tl.static_range(0, 32, 128 // DTYPE.primitive_bitwidth):
        quad = load(x + start, 16)
        for i in tl.static_range(4):
            if DTYPE == tl.float32:
                values += [quad[i].to(tl.float32, bitcast=True)]
            elif DTYPE == tl.bfloat16:
                values += (
                    (quad[i] << 16).to(tl.float32, bitcast=True),
                    (quad[i] & -65536).to(tl.float32, bitcast=True),
                )
            else:
                values += (as_half(quad[i]), as_half(quad[i] >> 16))
    return values


@triton.jit
def dot_unit(w: Unpacked, x: tl.tuple) -> tl.tensor:
    SIZE: tl.constexpr = 32 // len(w.scales)
    result = 0.0
    for group in tl.static_range(len(w.scales)):
        product, total = code_as_float(w, group * SIZE) * x[group * SIZE], x[group * SIZE]
        for i in tl.static_range(group * SIZE + 1, group * SIZE + SIZE):
            product += code_as_float(w, i) * x[i]
            total += x[i]
        result += w.scales[group] * product
        if len(w.offsets) > 0:
            result -= w.offsets[group] * total
    return result


@triton.jit(do_not_specialize=["experts", "rows"])
def gemv_kernel(
    x: tl.tensor,
    blocks: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    UNPACKER: tl.constexpr,
    ROW_UNITS: tl.constexpr,  # A constant row length turns each row's address into an immediate.
    TOKENS: tl.constexpr,
    SLOTS_PER_INPUT: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    ROW_BYTES: tl.constexpr = ROW_UNITS // UNPACKER.units_per_block * UNPACKER.block_bytes
    # The last program steps back and repeats some rows, which spares every load a mask.
    first_row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS, rows - ROWS)
    blocks += first_row * ROW_BYTES
    if ids is not None:
        slot = tl.program_id(1).to(tl.int64)
        expert = tl.load(ids + slot)
        known = (expert >= 0) & (expert < experts)
        tl.device_assert(known, "expert index out of range")
        blocks += tl.where(known, expert, 0) * rows * ROW_BYTES
        x += slot // SLOTS_PER_INPUT * ROW_UNITS * 32
        out += slot * rows

    row = blocks + tl.arange(0, ROWS)[:, None] * ROW_BYTES
    totals = [tl.zeros((ROWS, UNITS), tl.float32)] * TOKENS
    for first_unit in range(0, ROW_UNITS, UNITS):
        unit = first_unit + tl.arange(0, UNITS)[None, :]
        inside = unit < ROW_UNITS
        unit = tl.minimum(unit, ROW_UNITS - 1)
        w = unpack_units(row, unit, table, UNPACKER)
        updated = []
        for token in tl.static_range(TOKENS):
            part = dot_unit(w, load_unit(x + (token * ROW_UNITS + unit) * 32))
            updated += [totals[token] + (part if ROW_UNITS % UNITS == 0 else tl.where(inside, part, 0.0))]
        totals = updated

    output = first_row + tl.arange(0, ROWS)
    for token in tl.static_range(TOKENS):
        result = tl.sum(totals[token], 1)
        if bias is not None:
            result += tl.load(bias + output).to(tl.float32)
        tl.store(out + token * rows.to(tl.int64) + output, narrow(result, out.dtype.element_ty))


class Tile(NamedTuple):
    rows: int
    warps: int


def choose_tile(tokens: int, rows: int, columns: int) -> Tile:
    warps = min(4, triton.next_power_of_2(triton.cdiv(columns, 32 * UNIT)))
    return Tile(min(8 if tokens == 1 else 4, 1 << (rows.bit_length() - 1)), warps)


def product(x: Tensor, blocks: Tensor, bias: Tensor | None, ids: Tensor | None, format: Format) -> Tensor:
    """Launches the GEMV. With `ids`, each slot is a matmul of one token with the matrix of its expert."""
    rows, columns = blocks.shape[-2], x.shape[-1]
    inputs = x.numel() // columns
    tokens, slots = (inputs, 1) if ids is None else (1, ids.numel())
    out = x.new_empty((*(x.shape[:-1] if ids is None else ids.shape), rows))
    tile = choose_tile(tokens, rows, columns)
    launch(
        gemv_kernel,
        (triton.cdiv(rows, tile.rows), slots),
        x.device,
        *(x.clone() if x.data_ptr() % 16 else x, blocks, table_on(x.device, format), bias, ids, out, len(blocks), rows),
        *(unpacker_for(blocks, format), columns // UNIT, tokens, max(1, slots // inputs)),
        *(tile.rows, 32 * tile.warps),
        num_warps=tile.warps,
        num_stages=1,
        maxnreg=None if tokens == 1 else 255,  # Given no limit, ptxas spills a few to fit one more program.
        debug=ids is not None,
    )
    return out
