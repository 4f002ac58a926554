"""Allocates large CPU tensors so that they cost few page faults, or no memory until they are written."""

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from torch_gguf.backends.heap import LARGE_BYTES, find_glibc
from torch_gguf.internals.of_torch import has_dispatch_mode

_MAPPED_BYTES = 32 << 20  # glibc maps each such block anew.
_ALIGNMENT = 64  # torch's
_LAZY_BYTES = 64 << 10


class _Scope(threading.local):
    is_private = False  # whether only stock code sees the outputs, as inside a layer that trains
    spare: list[np.ndarray] | None = None  # within `recycling`


scope = _Scope()


def new_output(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, for a kernel to fill. A large one asks for huge pages, as NumPy's arrays do."""
    if scope.is_private or scope.spare is not None:
        return new_gradient(like, shape, dtype)
    return _with_huge_pages(like.new_empty(shape, dtype=dtype))


def new_gradient(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`new_output` in memory that cannot be resized, but that fits the hole of an earlier one of its size.

    torch asks for aligned blocks, for which glibc before 2.38 needs a larger hole. Training would then double its heap.
    """
    dtype, count = dtype or like.dtype, math.prod(shape)
    size, spare = count * dtype.itemsize + _ALIGNMENT, scope.spare
    if size < LARGE_BYTES or (size >= _MAPPED_BYTES and spare is None) or not find_glibc() or has_dispatch_mode():
        return _with_huge_pages(like.new_empty(shape, dtype=dtype))
    memory = np.empty(size, np.uint8) if spare is None or size < _MAPPED_BYTES else _borrow(spare, size)
    aligned = torch.frombuffer(memory, dtype=dtype, count=count, offset=-memory.ctypes.data % _ALIGNMENT)
    return aligned.resize_(shape)  # A view could not be written to after an autograd function has returned it.


@contextlib.contextmanager
def recycling() -> Iterator[None]:
    """Lets large outputs reuse the pages of freed ones. It is for a loop whose outputs only our code sees."""
    former, scope.spare = scope.spare, []
    try:
        yield
    finally:
        scope.spare = former


def _borrow(spare: list[np.ndarray], size: int) -> np.ndarray:
    spare[:] = [each for each in spare if len(each) >= size]
    whole = spare.pop() if spare else np.empty(size, np.uint8)
    weakref.finalize(view := whole[:size], spare.append, whole)
    return view


def _with_huge_pages(out: Tensor) -> Tensor:
    if out.nbytes >= _MAPPED_BYTES and (glibc := find_glibc()):
        skipped = -out.data_ptr() % mmap.PAGESIZE
        glibc.madvise(out.data_ptr() + skipped, out.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return out


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.zeros`. On the CPU a large one takes memory only where it is written, and leaves no hole when it goes."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _LAZY_BYTES or has_dispatch_mode():  # A tracer must see it being made.
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(shape)
