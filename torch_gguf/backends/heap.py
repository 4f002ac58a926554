"""Decides when glibc's heap goes back to the system, without changing a global setting.

Autograd's small nodes settle between activations, and glibc often cannot reuse the aligned blocks that those leave. The
heap then grows by a layer's activations for each layer, even with checkpointing.
"""

import ctypes
import functools
import mmap
import platform
from typing import Any

import torch
from torch import Tensor

SLACK_BYTES = 64 << 20  # of growth between trims. Pages that were given back cost a fault when they are used again.
LARGE_BYTES = 1 << 20  # Smaller activations leave no holes that matter.

_lowest = 0  # the least resident memory since the last trim
_is_thrifty = True


def set_thrifty(is_thrifty: bool) -> None:
    """Says whether the model that trains now trades time for memory, as it does with checkpointing.

    Otherwise each step reuses most of the last one's holes. Trimming those would cost a tenth of its time, so the
    process may double between trims.
    """
    global _is_thrifty
    _is_thrifty = is_thrifty


def release_holes(activation: Tensor) -> None:
    """Trims the heap if the process has grown by its slack. So it holds at most that much more than was once live."""
    global _lowest
    if type(activation) is not Tensor or not activation.is_cpu or activation.nbytes < LARGE_BYTES:
        return
    if find_glibc():
        _lowest = min(_lowest, resident := _anonymous_bytes())
        if resident > _lowest + (SLACK_BYTES if _is_thrifty else _lowest):
            trim()
            _lowest = _anonymous_bytes()


@functools.cache
def keep_activations() -> None:
    """Frees one large block, which was never touched, as any program may.

    glibc hands memory back to the system as soon as twice the largest freed block is idle. A prompt's activations
    would then be faulted in anew for every layer. Blocks over 32 MB do not count.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def make_room() -> None:
    """Returns the heap's free pages to the system, before tensors that are too large for its holes."""
    if _is_thrifty:
        trim()


def trim() -> None:
    """Gives the heap's free pages back to the system."""
    if glibc := find_glibc():
        glibc.malloc_trim(0)


@functools.cache
def find_glibc() -> Any:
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
