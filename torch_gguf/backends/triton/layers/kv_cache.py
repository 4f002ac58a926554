"""Writes keys and values to their cache, in one launch."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.triton.floats import narrow
from torch_gguf.backends.triton.launch import Launch, cdiv, planned
from torch_gguf.backends.triton.layers.rows import (
    check_fit,
    layout_of,
    row_at,
    strides_as,
    tile_for,
    tile_rows,
    with_rows,
)


@triton.jit
def store_kernel(
    caches: tl.tuple,
    states: tl.tuple,
    slots: tl.tensor,
    shapes: tl.tuple,  # of each of the states: rows, heads, tokens and width
    strides: tl.tuple,
    layouts: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    for i in tl.static_range(len(states)):
        shape = shapes[i]
        if (tl.program_id(2) == i) & (tl.program_id(0) * ROWS < shape[0]):
            row, column = tile_rows(shape[0], ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            values = tl.load(row_at(states[i], row, layouts[i]) + column, column < shape[3], 0.0).to(tl.float32)
            token, head = row % shape[2], (row // shape[2]).to(tl.int64)
            slot = token.to(tl.int64) if slots is None else tl.load(slots + token)
            target = caches[i] + head // shape[1] * strides[i][0] + head % shape[1] * strides[i][1]
            tl.store(target + slot * strides[i][2] + column, narrow(values, target.dtype.element_ty), column < shape[3])


@planned
def _launch(caches: tuple[Tensor, ...], states: tuple[Tensor, ...], slots: Tensor | None) -> Launch:
    for cache, new in zip(caches, states, strict=True):
        tokens = cache.shape[2] if slots is None else len(slots)
        check_fit(new.shape == (*cache.shape[:2], tokens, cache.shape[3]) and cache.stride(3) == 1, cache, new, slots)
    width = max(new.shape[3] for new in states)
    tile = tile_for(width)
    return Launch(
        store_kernel,
        (max(map(tile.programs, states)), cdiv(width, tile.columns), len(states)),
        states[0].device,
        tuple((new.shape[:3].numel(), *new.shape[1:]) for new in states),
        tuple(strides_as(cache, cache.shape[:3]) for cache in caches),
        *(tuple(map(layout_of, states)), *tile),
    )


def store(caches: Sequence[Tensor], states: Sequence[Tensor], slots: Tensor | None) -> None:
    _launch(tuple(caches), tuple(map(with_rows, states)), slots)
