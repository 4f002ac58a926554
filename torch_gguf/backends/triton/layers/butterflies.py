"""The fast Walsh-Hadamard transform of each block of a row."""

import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.shapes import check_hadamard, with_rows
from torch_gguf.backends.triton.floats import narrow
from torch_gguf.backends.triton.launch import Launch, cdiv, planned
from torch_gguf.backends.triton.layers.rows import TILE, layout_of, row_at, tile_for, tile_rows
from torch_gguf.backends.triton.overlap import wait_for_inputs


@triton.jit
def butterfly(values: tl.tensor, APART: tl.constexpr) -> tl.tensor:
    """The sums and differences of values that are `APART`. As reductions they become shuffles, and move no layout."""
    pairs = tl.reshape(values, [values.numel // (2 * APART), 2, APART])
    is_first = tl.arange(0, 2)[None, :, None] == 0
    sums, differences = tl.sum(pairs, 1, True), tl.sum(tl.where(is_first, pairs, -pairs), 1, True)
    return tl.reshape(tl.where(is_first, sums, differences), values.shape)


@triton.jit(do_not_specialize=["count"])
def hadamard_kernel(
    out: tl.tensor,
    x: tl.tensor,
    signs: tl.tensor,
    layout: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    STAGES: tl.constexpr,
    INVERSE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tile_rows(count, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    wait_for_inputs()
    values = tl.load(row_at(x, row, layout) + column, column < width, 0.0).to(tl.float32) * 2 ** (-STAGES / 2)
    if signs is not None and not INVERSE:
        values *= tl.load(signs + column, column < width, 0.0).to(tl.float32)
    for stage in tl.static_range(STAGES):
        values = butterfly(values, 1 << stage)
    if signs is not None and INVERSE:
        values *= tl.load(signs + column, column < width, 0.0).to(tl.float32)
    tl.store(out + row.to(tl.int64) * width + column, narrow(values, out.dtype.element_ty), column < width)


@planned
def _launch(out: Tensor, x: Tensor, signs: Tensor | None, *, block: int, inverse: bool) -> Launch:
    width = x.shape[-1]
    check_hadamard(x, signs, block)
    tile = tile_for(width, max(block, TILE))
    settings = layout_of(x), x.shape[:-1].numel(), width, block.bit_length() - 1, inverse, *tile
    grid = tile.programs(x), cdiv(width, tile.columns)
    return Launch(hadamard_kernel, grid, x.device, *settings, overlaps=True, num_warps=4 if block <= 4 * TILE else 16)


def hadamard(x: Tensor, signs: Tensor | None, block: int, inverse: bool) -> Tensor:
    out = x.new_empty(x.shape)
    _launch(out, with_rows(x), signs if signs is None else with_rows(signs), block=block, inverse=inverse)
    return out
