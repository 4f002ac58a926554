"""RMS norm: alone, after a residual sum or on both sides of one, and the gradient of its input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.shapes import check_fit, with_rows
from torch_gguf.backends.triton.floats import narrow
from torch_gguf.backends.triton.launch import Launch, planned
from torch_gguf.backends.triton.layers.rows import layout_of, row_at, tile_for, tile_rows
from torch_gguf.backends.triton.overlap import wait_for_inputs


@triton.jit
def load_gain(weight: tl.tensor, offset: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return 1.0 if weight is None else offset + tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)


@triton.jit
def normalize_rows(
    out: tl.tensor,
    total: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    adds: tl.tensor,  # 1 to normalize `x + residual`, and to store that sum in `total`
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Normalizes some rows. The first four arguments are columns of pointers to their starts."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    squares, parts = tl.zeros((x.shape[0], COLUMNS), tl.float32), []
    for start in tl.static_range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x + column, column < WIDTH, 0.0)
        added = tl.load(residual + column, column < WIDTH * adds, 0.0)
        values = tl.where(adds != 0, narrow(values.to(tl.float32) + added.to(tl.float32), DTYPE), values)
        parts += [(values, load_gain(weight, offset, column, WIDTH))]
        squares += values.to(tl.float32) * values.to(tl.float32)
    scale = tl.rsqrt(tl.sum(squares, 1) / WIDTH + epsilon)[:, None]
    for i in tl.static_range(len(parts)):
        values, gain = parts[i]
        column = i * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        tl.store(total + column, values, column < WIDTH * adds)
        tl.store(out + column, narrow(values.to(tl.float32) * scale * gain, DTYPE), column < WIDTH)


@triton.jit
def normalize_first(norm: tl.tuple, row: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """Runs a `Norm` on these rows inside another kernel, whose program may then read them."""
    out, x = norm[0] + row.to(tl.int64) * WIDTH, norm[1] + row.to(tl.int64) * norm[2]
    normalize_rows(out, out, x, x, norm[3], norm[4], norm[5], 0, WIDTH, COLUMNS)
    tl.debug_barrier()


class Norm(NamedTuple):
    """The arguments of a norm that another kernel runs on its input, which saves a launch."""

    out: Tensor
    x: Tensor
    row_stride: int  # of `x`
    weight: Tensor
    epsilon: float
    offset: float


@triton.jit(do_not_specialize=["count", "adds"])
def rms_norm_kernel(
    out: tl.tensor,
    total: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    earlier: tl.tuple,  # None, or the `Norm` whose output is `x` or `residual`
    count: tl.tensor,
    adds: tl.tensor,
    layout: tl.tuple,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tile_rows(count, ROWS)
    x, residual, first = row_at(x, row, layout), row_at(residual, row, layout), row.to(tl.int64) * WIDTH
    wait_for_inputs()
    if earlier is not None:
        normalize_first(earlier, row, WIDTH, COLUMNS)
    normalize_rows(out + first, total + first, x, residual, weight, epsilon, offset, adds, WIDTH, COLUMNS)


@triton.jit(do_not_specialize=["count"])
def rms_norm_backward_kernel(
    out: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    count: tl.tensor,
    grad_layout: tl.tuple,
    x_layout: tl.tuple,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tile_rows(count, ROWS)
    x, grad = row_at(x, row, x_layout), row_at(grad, row, grad_layout)
    squares, products = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x + column, column < WIDTH, 0.0).to(tl.float32)
        incoming = tl.load(grad + column, column < WIDTH, 0.0).to(tl.float32)
        squares += values * values
        products += values * incoming * load_gain(weight, offset, column, WIDTH)
    scale = tl.rsqrt(tl.sum(squares, 1) / WIDTH + epsilon)[:, None]
    along_x = tl.sum(products, 1)[:, None] / WIDTH * scale

    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        normed = tl.load(x + column, column < WIDTH, 0.0).to(tl.float32) * scale
        incoming = tl.load(grad + column, column < WIDTH, 0.0).to(tl.float32)
        result = (incoming * load_gain(weight, offset, column, WIDTH) - normed * along_x) * scale
        tl.store(out + row.to(tl.int64) * WIDTH + column, narrow(result, out.dtype.element_ty), column < WIDTH)


def _plan(kernel: Any, x: Tensor, weight: Tensor | None, *settings: Any, **options: Any) -> Launch:
    check_fit(weight is None or weight.shape == x.shape[-1:], x, weight)
    tile = tile_for(x.shape[-1], most_columns=4096)  # A token's whole row is read at once, since latency sets its time.
    settings = x.shape[:-1].numel(), *settings, x.shape[-1], *tile
    return Launch(
        kernel, (tile.programs(x),), x.device, *settings, num_warps=8 if tile.columns > 2048 else 4, **options
    )


@planned
def _launch(
    out: Tensor, total: Tensor, x: Tensor, residual: Tensor, weight: Tensor | None, *others: Any, adds: bool
) -> Launch:
    """Plans the norm. `residual` is laid out as `x`, and only if the kernel `adds` does it use that or `total`."""
    return _plan(rms_norm_kernel, x, weight, int(adds), layout_of(x), overlaps=True)


@planned
def _launch_backward(out: Tensor, grad: Tensor, x: Tensor, weight: Tensor | None, *numbers: float) -> Launch:
    return _plan(rms_norm_backward_kernel, x, weight, layout_of(grad), layout_of(x))


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, offset: float) -> Tensor:
    out, x, weight = x.new_empty(x.shape), with_rows(x), weight if weight is None else with_rows(weight)
    _launch(out, out, x, x, weight, float(epsilon), float(offset), None, adds=False)
    return out


def add_and_normalize(
    norms: Sequence[Norm], out: Tensor, total: Tensor, x: Tensor, residual: Tensor, *settings: Any
) -> None:
    """Writes `x + residual` to `total`, and its `rms_norm` to `out`. All four are laid out alike.

    `norms` may hold one norm, which first writes one of the two terms.
    """
    _launch(out, total, x, residual, *settings, tuple(*norms) or None, adds=True)


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor | None, epsilon: float, offset: float) -> tuple[Tensor]:
    out, weight = x.new_empty(x.shape), weight if weight is None else with_rows(weight)
    _launch_backward(out, with_rows(grad), with_rows(x), weight, float(epsilon), float(offset))
    return (out,)
