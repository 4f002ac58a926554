"""Tensors as rows: up to three leading dimensions with any strides, and a last one that is contiguous."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.shapes import strides_as
from torch_gguf.backends.triton.launch import cdiv, next_power_of_2

TILE = 1024  # values in a program of four warps: 16 bytes of 16-bit floats for each thread


def veiled(size: int) -> int:
    """A positive size as an odd number above 1, which a kernel halves to get it back.

    Triton compiles a kernel anew when an integer becomes 1 or a multiple of 16. In a tuple that cannot be turned off.
    """
    return 2 * size + 1


def layout_of(x: Tensor, like: Tensor | None = None) -> tuple[int, ...]:
    """What `row_at` needs: the sizes of the second and third dimension, and three strides. `x` may broadcast `like`."""
    leading = (1, 1, 1, *(x if like is None else like).shape[:-1])[-3:]
    return veiled(leading[1]), veiled(leading[2]), *strides_as(x, leading)


@triton.jit
def row_at(x: tl.tensor, row: tl.tensor, layout: tl.tuple) -> tl.tensor:
    middle, last = layout[0] >> 1, layout[1] >> 1
    first, second, third = row // last // middle, row // last % middle, row % last
    return x + first.to(tl.int64) * layout[2] + second.to(tl.int64) * layout[3] + third.to(tl.int64) * layout[4]


@triton.jit
def tile_rows(count: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """This program's rows, as a column. Past the end it repeats the last, which spares every access a mask."""
    return tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), count - 1)[:, None]


class Tile(NamedTuple):
    rows: int
    columns: int

    def programs(self, x: Tensor) -> int:
        """How many cover the rows of `x`."""
        return cdiv(x.shape[:-1].numel(), self.rows)


def tile_for(width: int, most_columns: int = TILE) -> Tile:
    columns = min(next_power_of_2(width), most_columns)
    return Tile(max(1, TILE // columns), columns)
