"""Dequantizes all rows of a matrix, or chosen ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.triton.card import card_of
from torch_gguf.backends.triton.floats import narrow
from torch_gguf.backends.triton.launch import Launch, cdiv, planned
from torch_gguf.backends.triton.unpacker import UNIT, decode_tile, table_on, unpacker_for
from torch_gguf.formats import Format

TILE_ROWS, TILE_UNITS = 4, 32  # a unit for each thread


@triton.jit(do_not_specialize=["stored_rows", "rows"])
def decode_kernel(
    blocks: tl.tensor,
    table: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    stored_rows: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    UNPACKER: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    tiles_per_row = tl.cdiv(columns, 32 * UNITS)
    row = (tl.program_id(0) // tiles_per_row).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first_unit = tl.program_id(0) % tiles_per_row * UNITS
    source = tl.minimum(row, rows - 1)
    if ids is not None:
        source = tl.load(ids + source)
        known = (source >= 0) & (source < stored_rows)
        tl.device_assert(known, "index out of range for a packed weight")
        source = tl.where(known, source, 0)
    unit = tl.minimum(first_unit + tl.arange(0, UNITS)[None, :], columns // 32 - 1)
    values = decode_tile(blocks + source * row_stride, unit, table, UNPACKER)
    column = first_unit.to(tl.int64) * 32 + tl.arange(0, 32 * UNITS)[None, :]
    tl.store(out + row * columns + column, narrow(values, out.dtype.element_ty), (row < rows) & (column < columns))


def plan(blocks: Tensor, table: Tensor | None, ids: Tensor | None, *out: Tensor, format: Format) -> Launch:
    """A launch that takes these arguments, of which the last is its output."""
    rows, columns = len(blocks if ids is None else ids), format.columns(blocks.shape[1])
    # A lookup is too small for its layout to matter, and compiles sooner this way.
    unpacker = unpacker_for(blocks, format, as_ptx=ids is not None)
    return Launch(
        decode_kernel,
        (cdiv(rows, TILE_ROWS) * cdiv(columns, UNIT * TILE_UNITS),),
        blocks.device,
        *(len(blocks), rows, columns, blocks.stride(0), unpacker, TILE_ROWS, TILE_UNITS),
        num_warps=TILE_ROWS * TILE_UNITS // card_of(blocks.device).lanes,
        debug=ids is not None,
    )


_launch = planned(plan)


def rows(blocks: Tensor, ids: Tensor | None, format: Format, dtype: torch.dtype) -> Tensor:
    """Dequantizes rows. The rows of `blocks` may be strided, so a range of columns needs no copy."""
    out = blocks.new_empty(((blocks if ids is None else ids).shape[0], format.columns(blocks.shape[1])), dtype=dtype)
    _launch(blocks, table_on(blocks.device, format), ids, out, format=format)
    return out
