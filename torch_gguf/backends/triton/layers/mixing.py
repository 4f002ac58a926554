"""The weighted sum of each token's experts."""

import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.shapes import check_fit
from torch_gguf.backends.triton.floats import narrow
from torch_gguf.backends.triton.launch import Launch, cdiv, planned
from torch_gguf.backends.triton.overlap import wait_for_inputs

COLUMNS = tl.constexpr(512)


@triton.jit
def mix_kernel(out: tl.tensor, outputs: tl.tensor, weights: tl.tensor, width: tl.tensor, SLOTS: tl.constexpr) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    wait_for_inputs()
    total = tl.zeros((COLUMNS,), tl.float32)
    for slot in tl.static_range(SLOTS):
        values = tl.load(outputs + (token * SLOTS + slot) * width + column, column < width, 0.0)
        total += values.to(tl.float32) * tl.load(weights + token * SLOTS + slot).to(tl.float32)
    tl.store(out + token * width + column, narrow(total, out.dtype.element_ty), column < width)


@planned
def _launch(out: Tensor, outputs: Tensor, weights: Tensor) -> Launch:
    check_fit(outputs.shape[:2] == weights.shape, outputs, weights)
    tokens, slots, width = outputs.shape
    return Launch(mix_kernel, (tokens, cdiv(width, COLUMNS.value)), out.device, width, slots, overlaps=True)


def mix(outputs: Tensor, weights: Tensor) -> Tensor:
    out = outputs.new_empty((len(outputs), outputs.shape[2]))
    _launch(out, outputs.contiguous(), weights.contiguous())
    return out
