"""Rotary position embedding, of queries and keys in one launch."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.triton.floats import narrow
from torch_gguf.backends.triton.launch import Launch, next_power_of_2, planned
from torch_gguf.backends.triton.layers.rows import check_fit, layout_of, row_at, tile_for, tile_rows, with_rows


@triton.jit
def load_halves(row: tl.tensor, pair: tl.tensor, SECOND: tl.constexpr, HALF: tl.constexpr) -> tl.tuple:
    first, second = tl.load(row + pair, pair < HALF, 0.0), tl.load(row + SECOND + pair, pair < HALF, 0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def rotate_kernel(
    outs: tl.tuple,
    inputs: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    counts: tl.tuple,
    layouts: tl.tuple,  # of each input, and of the cosines and sines as they broadcast to it
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    ANGLES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
) -> None:
    for i in tl.static_range(len(inputs)):
        if (tl.program_id(1) == i) & (tl.program_id(0) * ROWS < counts[i]):
            row, pair = tile_rows(counts[i], ROWS), tl.arange(0, PAIRS)[None, :]
            x, out = row_at(inputs[i], row, layouts[3 * i]), outs[i] + row.to(tl.int64) * WIDTH
            a, b = load_halves(x, pair, HALF, HALF)
            cos_a, cos_b = load_halves(row_at(cos, row, layouts[3 * i + 1]), pair, ANGLES - HALF, HALF)
            sin_a, sin_b = load_halves(row_at(sin, row, layouts[3 * i + 2]), pair, ANGLES - HALF, HALF)
            from_b, from_a = (sin_b, -sin_a) if TRANSPOSED else (-sin_a, sin_b)
            tl.store(out + pair, narrow(a * cos_a + b * from_b, out.dtype.element_ty), pair < HALF)
            tl.store(out + HALF + pair, narrow(b * cos_b + a * from_a, out.dtype.element_ty), pair < HALF)
            if WIDTH > 2 * HALF:
                kept = 2 * HALF + tl.arange(0, REST)[None, :]
                tl.store(out + kept, tl.load(x + kept, kept < WIDTH), kept < WIDTH)


@planned
def _launch(
    outs: tuple[Tensor, ...], inputs: tuple[Tensor, ...], cos: Tensor, sin: Tensor, *, half: int, transposed: bool
) -> Launch:
    width, angles = inputs[0].shape[-1], cos.shape[-1]
    has_angles = angles == sin.shape[-1] and angles in (half, 2 * half)
    check_fit(has_angles and all(x.shape[-1] == width >= 2 * half for x in inputs), *inputs, cos, sin)
    tile = tile_for(width)
    return Launch(
        rotate_kernel,
        (max(map(tile.programs, inputs)), len(inputs)),
        cos.device,
        tuple(x.shape[:-1].numel() for x in inputs),
        tuple(layout_of(each, like=x) for x in inputs for each in (x, cos, sin)),
        *(width, half, angles, transposed, tile.rows, next_power_of_2(half), next_power_of_2(width - 2 * half)),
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
