"""The matmul of a few tokens with an F16 or BF16 matrix, or with their experts', in any dtype."""

import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.triton.floats import narrow
from torch_gguf.backends.triton.launch import Launch, cdiv, planned

ROWS, COLUMNS = 8, 512


@triton.jit(do_not_specialize=["slots", "slots_per_input", "experts"])
def half_linear_kernel(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    slots_per_input: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    slot = (tl.program_id(0) % slots).to(tl.int64)  # Neighbours in the grid share their weights, through L2.
    row = tl.minimum(tl.program_id(0) // slots * ROWS + tl.arange(0, ROWS), rows - 1).to(tl.int64)
    if ids is not None:
        expert = tl.load(ids + slot)
        known = (expert >= 0) & (expert < experts)
        tl.device_assert(known, "expert index out of range")
        weights += tl.where(known, expert, 0) * rows * columns
    x += slot // slots_per_input * columns
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, columns, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        tile = tl.load(weights + row[:, None] * columns + column, column < columns, 0.0).to(tl.float32)
        totals += tile * tl.load(x + column, column < columns, 0.0).to(tl.float32)
    total = tl.sum(totals, 1)
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)
    tl.store(out + slot * rows + row, narrow(total, out.dtype.element_ty))


@planned
def half_linear(out: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None, ids: Tensor | None) -> Launch:
    (slots, rows), (inputs, columns) = out.shape, x.shape
    settings = slots, slots // inputs, len(weights), rows, columns, ROWS, COLUMNS
    return Launch(half_linear_kernel, (slots * cdiv(rows, ROWS),), x.device, *settings, debug=ids is not None)
