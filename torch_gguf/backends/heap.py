"""Keeps the memory of activations and caches small, and its page faults few. Nothing here changes a global setting.

Autograd's small nodes settle between activations, and glibc often cannot reuse the aligned blocks that those leave. The
heap then grows by a layer's activations for each layer, even with checkpointing. Trimming gives those holes back.
"""

import ctypes
import functools
import math
import mmap
import platform
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.internals.of_torch import has_dispatch_mode

SLACK_BYTES = 64 << 20  # of growth between trims. Pages that were given back cost a fault when they are used again.
_LARGE_BYTES = 1 << 20  # Smaller activations leave no holes that matter.
_MAPPED_VALUES = 8 << 20  # glibc maps each block of 32 MB anew.
_LAZY_BYTES = 64 << 10

_lowest = 0  # the least resident memory since the last trim
_is_thrifty = True


def set_thrifty(is_thrifty: bool) -> None:
    """Says whether the model that trains now trades time for memory, as it does with checkpointing.

    Otherwise its holes are about half of what is live, and every step reuses them. Trimming those would cost a tenth of
    its time, so the process may double between trims.
    """
    global _is_thrifty
    _is_thrifty = is_thrifty


def release_holes(activation: Tensor) -> None:
    """Trims the heap if the process has grown by its slack. So it holds at most that much more than was once live."""
    global _lowest
    if type(activation) is not Tensor or not activation.is_cpu or activation.nbytes < _LARGE_BYTES:
        return
    if glibc := _find_glibc():
        _lowest = min(_lowest, resident := _anonymous_bytes())
        if resident > _lowest + (SLACK_BYTES if _is_thrifty else _lowest):
            glibc.malloc_trim(0)
            _lowest = _anonymous_bytes()


def new_output(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, for a kernel to fill. A large one asks for huge pages, as NumPy's arrays do."""
    out = like.new_empty(shape, dtype=dtype)
    if math.prod(shape) >= _MAPPED_VALUES and (glibc := _find_glibc()):
        skipped = -out.data_ptr() % mmap.PAGESIZE
        glibc.madvise(out.data_ptr() + skipped, out.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return out


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.zeros`. On the CPU a large one takes memory only where it is written, and leaves no hole when it goes."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _LAZY_BYTES or has_dispatch_mode():  # A tracer must see it being made.
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(shape)


@functools.cache
def _find_glibc() -> Any:
    if platform.system() != "Linux":
        return None
    try:
        _anonymous_bytes()
        glibc = ctypes.CDLL(None)
        glibc.malloc_trim.argtypes = [ctypes.c_size_t]
    except (AttributeError, OSError):  # another C library, or no /proc
        return None
    glibc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return glibc


def _anonymous_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, of_files, *_ = map(int, file.read(256).split())
    return (resident - of_files) * mmap.PAGESIZE
