"""Allocates large CPU tensors so that they cost few page faults, or no memory until they are written."""

import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_gguf.backends.heap import find_glibc
from torch_gguf.internals.of_torch import has_dispatch_mode

_MAPPED_VALUES = 8 << 20  # glibc maps each block of 32 MB anew.
_LAZY_BYTES = 64 << 10


def new_output(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, for a kernel to fill. A large one asks for huge pages, as NumPy's arrays do."""
    out = like.new_empty(shape, dtype=dtype)
    if math.prod(shape) >= _MAPPED_VALUES and (glibc := find_glibc()):
        skipped = -out.data_ptr() % mmap.PAGESIZE
        glibc.madvise(out.data_ptr() + skipped, out.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return out


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.zeros`. On the CPU a large one takes memory only where it is written, and leaves no hole when it goes."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _LAZY_BYTES or has_dispatch_mode():  # A tracer must see it being made.
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(shape)
