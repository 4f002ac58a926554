"""The cross-entropy of each row of logits, and its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.shapes import check_fit, with_rows
from torch_gguf.backends.triton.floats import LOWEST, narrow
from torch_gguf.backends.triton.launch import Launch, next_power_of_2, planned


@triton.jit(do_not_specialize=["ignored"])
def cross_entropy_kernel(
    out: tl.tensor,
    grad: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    ignored: tl.tensor,
    stride: tl.tensor,
    classes: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes each row's loss, or with `grad` the gradient of its logits."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    label = tl.load(labels + row)
    known = (label >= 0) & (label < classes)
    tl.device_assert(known | (label == ignored), "label out of range")

    top, total = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, classes, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        values = tl.load(logits + column, column < classes, -float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(values))
        top, total = new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))

    if grad is None:
        chosen = tl.load(logits + label, known, 0.0).to(tl.float32)
        tl.store(out + row, tl.where(label == ignored, 0.0, top - chosen + tl.log(total)))
    else:
        incoming = tl.load(grad + row)
        for start in range(0, classes, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            values = tl.load(logits + column, column < classes, 0.0).to(tl.float32)
            result = (tl.exp(values - top) / total - (column == label).to(tl.float32)) * incoming
            result = narrow(tl.where(label == ignored, 0.0, result), out.dtype.element_ty)
            tl.store(out + row * classes + column, result, column < classes)


@planned
def _launch(out: Tensor, grad: Tensor | None, logits: Tensor, labels: Tensor, ignored: int) -> Launch:
    check_fit(logits.dim() == 2 and labels.shape == logits.shape[:1] and labels.dtype == torch.int64, logits, labels)
    settings = logits.stride(0), logits.shape[1], min(next_power_of_2(logits.shape[1]), 4096)
    return Launch(cross_entropy_kernel, (len(logits),), logits.device, *settings, num_warps=8, debug=True)


def cross_entropy(logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
    out = logits.new_empty(len(logits), dtype=torch.float32)
    _launch(out, None, with_rows(logits), labels.contiguous(), ignored)
    return out


def cross_entropy_backward(grad: Tensor, logits: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor]:
    out = logits.new_empty(logits.shape)
    _launch(out, grad.contiguous(), with_rows(logits), labels.contiguous(), ignored)
    return (out,)
