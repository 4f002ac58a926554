"""RMS norm, and the gradient of its input."""

import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.triton.floats import narrow
from torch_gguf.backends.triton.launch import Launch, planned
from torch_gguf.backends.triton.layers.rows import check_fit, layout_of, row_at, tile_for, tile_rows, with_rows


@triton.jit
def load_gain(weight: tl.tensor, offset: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return 1.0 if weight is None else offset + tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def rms_norm_kernel(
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
    """With `grad`, this is the backward pass."""
    row = tile_rows(count, ROWS)
    x = row_at(x, row, x_layout)
    squares, products = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x + column, column < WIDTH, 0.0).to(tl.float32)
        squares += values * values
        if grad is not None:
            incoming = tl.load(row_at(grad, row, grad_layout) + column, column < WIDTH, 0.0).to(tl.float32)
            products += values * incoming * load_gain(weight, offset, column, WIDTH)
    scale = tl.rsqrt(tl.sum(squares, 1) / WIDTH + epsilon)[:, None]
    along_x = tl.sum(products, 1)[:, None] / WIDTH * scale

    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        normed = tl.load(x + column, column < WIDTH, 0.0).to(tl.float32) * scale
        if grad is None:
            result = normed * load_gain(weight, offset, column, WIDTH)
        else:
            incoming = tl.load(row_at(grad, row, grad_layout) + column, column < WIDTH, 0.0).to(tl.float32)
            result = (incoming * load_gain(weight, offset, column, WIDTH) - normed * along_x) * scale
        tl.store(out + row.to(tl.int64) * WIDTH + column, narrow(result, out.dtype.element_ty), column < WIDTH)


@planned
def _launch(
    out: Tensor, grad: Tensor | None, x: Tensor, weight: Tensor | None, epsilon: float, offset: float
) -> Launch:
    check_fit(weight is None or weight.shape == x.shape[-1:], x, weight)
    tile = tile_for(x.shape[-1], most_columns=4096)  # A token's whole row is read at once, since latency sets its time.
    layouts = layout_of(x if grad is None else grad), layout_of(x)
    settings = x.shape[:-1].numel(), *layouts, x.shape[-1], *tile
    return Launch(rms_norm_kernel, (tile.programs(x),), x.device, *settings, num_warps=8 if tile.columns > 2048 else 4)


def _run(grad: Tensor | None, x: Tensor, weight: Tensor | None, epsilon: float, offset: float) -> Tensor:
    out = x.new_empty(x.shape)
    _launch(out, grad, with_rows(x), weight if weight is None else with_rows(weight), float(epsilon), float(offset))
    return out


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, offset: float) -> Tensor:
    return _run(None, x, weight, epsilon, offset)


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor | None, epsilon: float, offset: float) -> tuple[Tensor]:
    return (_run(with_rows(grad), x, weight, epsilon, offset),)
