"""Whether a kernel's result is the reference's, up to rounding."""

from typing import Any

import torch
from torch import Tensor

from torch_gguf.internals.of_torch import tree_leaves

_TOLERANCE = 0.03  # above the rounding of bfloat16, and far below the effect of a wrong code or address


def few(count: int) -> list[int]:
    """Indices from the first to the last."""
    return sorted({(count - 1) * i // 15 for i in range(16)})


def is_close(found: Any, expected: Any, scale: float = 0.0) -> bool:
    """Compares tensors, or sequences of them, where `expected` is finite. Errors count against at least `scale`."""
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if ours is None and theirs is None:
            continue
        rounded = theirs.detach().to(ours.dtype).to(ours.device)  # in this order, since MPS has no float64
        ours, theirs = (x.detach().float().masked_fill(~rounded.isfinite(), 0) for x in (ours, rounded))
        top = theirs.abs().max().clamp(min=torch.finfo(rounded.dtype).tiny)  # so that no square overflows
        if not ((ours - theirs) / top).norm() <= _TOLERANCE * max((theirs / top).norm(), scale / top, 1):
            return False
    return True


def is_product(found: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> bool:
    """Whether `found` is `x @ weights.T + bias`. Errors count against the size of the terms, which may cancel."""
    scale = float((x.square() @ weights.square().T).nan_to_num(0, 0, 0).sum().sqrt())
    return is_close(found, x @ weights.T + (0 if bias is None else bias.cpu()), scale)
