"""Sorts tokens' slots by their experts, in one launch where torch's sort and search take about ten."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.triton.launch import Launch, planned

RUN = tl.constexpr(2048)  # slots at a time


@triton.jit(do_not_specialize=["slots"])
def sort_slots_kernel(order: tl.tensor, bounds: tl.tensor, ids: tl.tensor, slots: tl.tensor) -> None:
    """A counting sort. Each expert's program counts the slots before its own, and then lists those."""
    expert, before = tl.program_id(0), tl.zeros((RUN,), tl.int32)
    for start in range(0, slots, RUN):
        slot = start + tl.arange(0, RUN)
        chosen = tl.load(ids + slot, slot < slots, 0)
        tl.device_assert((chosen >= 0) & (chosen < tl.num_programs(0)), "expert index out of range")
        before += ((slot < slots) & (chosen < expert)).to(tl.int32)
    end = tl.sum(before)
    tl.store(bounds, 0, expert == 0)
    for start in range(0, slots, RUN):
        slot = start + tl.arange(0, RUN)
        is_own = tl.load(ids + slot, slot < slots, -1) == expert
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, slot, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(bounds + expert + 1, end)


@planned
def _launch(order: Tensor, bounds: Tensor, ids: Tensor) -> Launch:
    return Launch(sort_slots_kernel, (len(bounds) - 1,), ids.device, ids.numel(), num_warps=8, num_stages=1, debug=True)


def sorted_slots(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The slots in the order of their experts, and where each expert's begin. `ids` is contiguous."""
    order, bounds = ids.new_empty(ids.numel(), dtype=torch.int64), ids.new_empty(experts + 1, dtype=torch.int64)
    _launch(order, bounds, ids)
    return order, bounds
