"""Rotary position embedding, of queries and keys in one launch."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.shapes import check_rotation, with_rows
from torch_gguf.backends.triton.floats import narrow
from torch_gguf.backends.triton.launch import Launch, next_power_of_2, planned
from torch_gguf.backends.triton.layers.rows import layout_of, row_at, tile_for, tile_rows, veiled
from torch_gguf.backends.triton.overlap import wait_for_inputs


@triton.jit
def load_halves(row: tl.tensor, pair: tl.tensor, SECOND: tl.constexpr, HALF: tl.constexpr) -> tl.tuple:
    first, second = tl.load(row + pair, pair < HALF, 0.0), tl.load(row + SECOND + pair, pair < HALF, 0.0)
    return first.to(tl.float32), second.to(tl.float32)


@dataclass(frozen=True)
class Rotation:
    """The compile-time constant that describes a rotation."""

    width: int
    half: int
    angles: int
    transposed: bool
    padded_half: int
    padded_rest: int


@triton.jit
def rotate_rows(
    targets: tl.tuple, x: tl.tensor, cos: tl.tensor, sin: tl.tensor, row: tl.tensor, layouts: tl.tuple, R: tl.constexpr
) -> None:
    """Writes these rows of the result to each of `targets`, which point to their starts."""
    x, pair = row_at(x, row, layouts[0]), tl.arange(0, R.padded_half)[None, :]
    a, b = load_halves(x, pair, R.half, R.half)
    cos_a, cos_b = load_halves(row_at(cos, row, layouts[1]), pair, R.angles - R.half, R.half)
    sin_a, sin_b = load_halves(row_at(sin, row, layouts[2]), pair, R.angles - R.half, R.half)
    from_b, from_a = (sin_b, -sin_a) if R.transposed else (-sin_a, sin_b)
    a, b = (
        narrow(tl.fma(a, cos_a, b * from_b), x.dtype.element_ty),
        narrow(tl.fma(b, cos_b, a * from_a), x.dtype.element_ty),
    )
    for i in tl.static_range(len(targets)):
        tl.store(targets[i] + pair, a, pair < R.half)
        tl.store(targets[i] + R.half + pair, b, pair < R.half)
        if R.width > 2 * R.half:
            kept = 2 * R.half + tl.arange(0, R.padded_rest)[None, :]
            tl.store(targets[i] + kept, tl.load(x + kept, kept < R.width), kept < R.width)


@triton.jit
def rotate_kernel(
    outs: tl.tuple,
    inputs: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    counts: tl.tuple,
    layouts: tl.tuple,  # of each input, and of the cosines and sines as they broadcast to it
    ROWS: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
    wait_for_inputs()
    for i in tl.static_range(len(inputs)):
        if (tl.program_id(1) == i) & (tl.program_id(0) * ROWS < counts[i] >> 1):
            row = tile_rows(counts[i] >> 1, ROWS)
            out = outs[i] + row.to(tl.int64) * ROTATION.width
            rotate_rows((out,), inputs[i], cos, sin, row, layouts[3 * i : 3 * i + 3], ROTATION)


@planned
def _launch(
    outs: tuple[Tensor, ...], inputs: tuple[Tensor, ...], cos: Tensor, sin: Tensor, *, half: int, transposed: bool
) -> Launch:
    width, angles = inputs[0].shape[-1], cos.shape[-1]
    check_rotation(inputs, cos, sin, half)
    tile = tile_for(width)
    return Launch(
        rotate_kernel,
        (max(map(tile.programs, inputs)), len(inputs)),
        cos.device,
        tuple(veiled(x.shape[:-1].numel()) for x in inputs),
        tuple(layout_of(each, like=x) for x in inputs for each in (x, cos, sin)),
        tile.rows,
        Rotation(width, half, angles, transposed, next_power_of_2(half), next_power_of_2(width - 2 * half)),
        overlaps=True,
    )


def rotate_each(inputs: Sequence[Tensor], cos: Tensor, sin: Tensor, half: int, transposed: bool) -> list[Tensor]:
    outs = [x.new_empty(x.shape) for x in inputs]
    _launch(
        tuple(outs), tuple(map(with_rows, inputs)), with_rows(cos), with_rows(sin), half=half, transposed=transposed
    )
    return outs


def rotate(x: Tensor, cos: Tensor, sin: Tensor, half: int, transposed: bool) -> Tensor:
    return rotate_each([x], cos, sin, half, transposed)[0]


def rotate_backward(grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, half: int, transposed: bool) -> tuple[Tensor]:
    return (rotate(grad, cos, sin, half, not transposed),)
