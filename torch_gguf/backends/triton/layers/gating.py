"""The gated activation of an MLP, and its gradients."""

import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.shapes import check_fit, with_rows
from torch_gguf.backends.triton.floats import GELU_CUBIC, GELU_LINEAR, activate, narrow, sigmoid_argument
from torch_gguf.backends.triton.launch import Launch, cdiv, planned
from torch_gguf.backends.triton.layers.rows import layout_of, row_at, tile_for, tile_rows
from torch_gguf.backends.triton.overlap import wait_for_inputs


@triton.jit
def slope(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The derivative of `activate`."""
    share = tl.sigmoid(sigmoid_argument(gate, ACTIVATION))
    inner = 1.0 if ACTIVATION == "silu" else 3 * gate * gate * GELU_CUBIC + GELU_LINEAR
    return share + gate * share * (1 - share) * inner


@triton.jit(do_not_specialize=["count"])
def gated_kernel(
    outs: tl.tuple,
    inputs: tl.tuple,
    layouts: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes `activation(gate) * up`, or given the result's gradient as a third input, their gradients."""
    row, column = tile_rows(count, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    wait_for_inputs()
    values = []
    for i in tl.static_range(len(inputs)):
        values += [tl.load(row_at(inputs[i], row, layouts[i]) + column, column < width, 0.0).to(tl.float32)]
    opened = activate(values[0], ACTIVATION)
    if len(inputs) == 2:
        results = [opened * values[1]]
    else:
        results = [values[2] * values[1] * slope(values[0], ACTIVATION), values[2] * opened]
    for i in tl.static_range(len(outs)):
        result = narrow(results[i], outs[i].dtype.element_ty)
        tl.store(outs[i] + row.to(tl.int64) * width + column, result, column < width)


@planned
def _launch(outs: tuple[Tensor, ...], inputs: tuple[Tensor, ...], *, activation: str) -> Launch:
    gate = inputs[0]
    check_fit(all(each.shape == gate.shape for each in inputs), *inputs)
    tile, width = tile_for(gate.shape[-1]), gate.shape[-1]
    settings = tuple(map(layout_of, inputs)), gate.shape[:-1].numel(), width, activation, *tile
    return Launch(gated_kernel, (tile.programs(gate), cdiv(width, tile.columns)), gate.device, *settings, overlaps=True)


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    out = gate.new_empty(gate.shape)
    _launch((out,), (with_rows(gate), with_rows(up)), activation=activation)
    return out


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    outs = gate.new_empty(gate.shape), up.new_empty(up.shape)
    _launch(outs, (with_rows(gate), with_rows(up), with_rows(grad)), activation=activation)
    return outs
