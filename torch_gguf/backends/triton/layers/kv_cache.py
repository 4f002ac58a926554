"""Writes keys and values to their cache in one launch, which may also normalize and rotate the queries and keys."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.shapes import check_fit, with_rows
from torch_gguf.backends.triton.floats import narrow
from torch_gguf.backends.triton.launch import Launch, next_power_of_2, planned
from torch_gguf.backends.triton.layers.norm import Norm, normalize_first
from torch_gguf.backends.triton.layers.rotation import Rotation, rotate_rows
from torch_gguf.backends.triton.layers.rows import layout_of, row_at, tile_for, tile_rows, veiled
from torch_gguf.backends.triton.overlap import wait_for_inputs


@triton.jit
def slots_of(cache: tl.tensor, row: tl.tensor, slots: tl.tensor, layout: tl.tuple) -> tl.tensor:
    """Where these rows of the new states go. `layout` has the states' sizes and the cache's strides."""
    target = row_at(cache, row, layout)
    if slots is not None:
        token = row % (layout[1] >> 1)
        target += (tl.load(slots + token) - token) * layout[4]
    return target


@triton.jit
def copy_rows(target: tl.tensor, source: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr) -> None:
    column = tl.arange(0, COLUMNS)[None, :]
    values = tl.load(source + column, column < width, 0.0).to(tl.float32)
    tl.store(target + column, narrow(values, target.dtype.element_ty), column < width)


@triton.jit
def store_kernel(
    caches: tl.tuple,
    states: tl.tuple,
    slots: tl.tensor,
    shapes: tl.tuple,  # of each of the states: its rows and its width
    layouts: tl.tuple,  # of each cache, and of its states
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    wait_for_inputs()
    for i in tl.static_range(len(states)):
        if (tl.program_id(1) == i) & (tl.program_id(0) * ROWS < shapes[i][0] >> 1):
            row = tile_rows(shapes[i][0] >> 1, ROWS)
            target = slots_of(caches[i], row, slots, layouts[2 * i])
            copy_rows(target, row_at(states[i], row, layouts[2 * i + 1]), shapes[i][1], COLUMNS)


@triton.jit
def rotate_and_store_kernel(
    outs: tl.tuple,
    inputs: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    caches: tl.tuple,
    values: tl.tensor,
    slots: tl.tensor,
    norms: tl.tuple,  # None, or the `Norm` whose output each input is
    counts: tl.tuple,
    layouts: tl.tuple,
    cache_layouts: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
    """`rotate_kernel` for queries and keys, and then `store_kernel` for those keys and values of their shape."""
    part = tl.program_id(1)
    count = tl.where(part == 0, counts[0], counts[1]) >> 1
    row = tile_rows(count, ROWS)
    first = row.to(tl.int64) * ROTATION.width
    wait_for_inputs()
    if tl.program_id(0) * ROWS < count:
        if part == 0:
            if norms is not None:
                normalize_first(norms[0], row, ROTATION.width, COLUMNS)
            rotate_rows((outs[0] + first,), inputs[0], cos, sin, row, layouts[:3], ROTATION)
        elif part == 1:
            if norms is not None:
                normalize_first(norms[1], row, ROTATION.width, COLUMNS)
            cached = slots_of(caches[0], row, slots, cache_layouts[0])
            rotate_rows((outs[1] + first, cached), inputs[1], cos, sin, row, layouts[3:], ROTATION)
        else:
            cached = slots_of(caches[1], row, slots, cache_layouts[1])
            copy_rows(cached, row_at(values, row, cache_layouts[2]), ROTATION.width, COLUMNS)


def _layout_in(cache: Tensor, states: Tensor) -> tuple[int, ...]:
    return *layout_of(states)[:2], *cache.stride()[:3]


@planned
def _launch(caches: tuple[Tensor, ...], states: tuple[Tensor, ...], slots: Tensor | None) -> Launch:
    layouts = []
    for cache, new in zip(caches, states, strict=True):
        tokens = cache.shape[2] if slots is None else len(slots)
        check_fit(new.shape == (*cache.shape[:2], tokens, cache.shape[3]) and cache.stride(3) == 1, cache, new, slots)
        layouts += [_layout_in(cache, new), layout_of(new)]
    width = max(new.shape[3] for new in states)
    tile = tile_for(width, most_columns=next_power_of_2(width))
    return Launch(
        store_kernel,
        (max(map(tile.programs, states)), len(states)),
        states[0].device,
        tuple((veiled(new.shape[:3].numel()), new.shape[3]) for new in states),
        *(tuple(layouts), *tile),
        overlaps=True,
    )


@planned
def _launch_with_rotation(
    outs: tuple[Tensor, Tensor],
    inputs: tuple[Tensor, Tensor],
    cos: Tensor,
    sin: Tensor,
    caches: tuple[Tensor, Tensor],
    values: Tensor,
    slots: Tensor | None,
    norms: tuple[Any, ...] | None,
    *,
    rotation: Rotation,
) -> Launch:
    """For tensors that have passed the checks of the launches that this one replaces."""
    tile = tile_for(rotation.width, most_columns=next_power_of_2(rotation.width))
    return Launch(
        rotate_and_store_kernel,
        (max(map(tile.programs, inputs)), 3),
        cos.device,
        tuple(veiled(x.shape[:-1].numel()) for x in inputs),
        tuple(layout_of(each, like=x) for x in inputs for each in (x, cos, sin)),
        (*(_layout_in(cache, values) for cache in caches), layout_of(values)),
        *(*tile, rotation),
        overlaps=True,
    )


def rotate_and_store(norms: Sequence[Norm], *arguments: Any) -> None:
    """Takes both inputs' norms or none, the arguments of the kernel up to the slots, and the `Rotation`."""
    _launch_with_rotation(*arguments[:-1], tuple(map(tuple, norms)) or None, rotation=arguments[-1])


def store(caches: Sequence[Tensor], states: Sequence[Tensor], slots: Tensor | None) -> None:
    _launch(tuple(caches), tuple(map(with_rows, states)), slots)
