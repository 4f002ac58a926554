"""The memory that every back end's delta rule reads its state from and writes its results to."""

import torch
from torch import Tensor

from torch_gguf.backends.allocation import lazy_zeros
from torch_gguf.backends.shapes import as_floats


def delta_rule_buffers(
    key: Tensor, value: Tensor, state: Tensor | None, in_place: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    """An empty output, `state` as contiguous float32, and the next state, which with `in_place` is the same tensor."""
    (batch, _, heads, size), out = value.shape, value.new_empty(value.shape)
    state = state if state is None else as_floats(state)
    if in_place and state is not None:
        return out, state, state
    shape = batch, heads, key.shape[-1], size
    if value.is_cpu:  # The cache copies it, and in the heap each layer's would then leave a hole.
        return out, state, lazy_zeros(shape, torch.float32, value.device)
    return out, state, value.new_empty(shape, dtype=torch.float32)
