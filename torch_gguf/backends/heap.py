"""Gives the holes in glibc's heap back to the system while a model trains.

Autograd's small nodes settle between activations, and glibc often cannot reuse the aligned blocks that those leave. The
heap then grows by a layer's activations for each layer, even with checkpointing. Trimming changes no setting.
"""

import ctypes
import functools
import mmap
import platform
from collections.abc import Callable

from torch import Tensor

SLACK_BYTES = 64 << 20  # of growth between trims. Pages that were given back cost a fault when they are used again.
_LARGE_BYTES = 1 << 20  # Smaller activations leave no holes that matter.

_lowest = 0  # the least resident memory since the last trim


def release_holes(activation: Tensor) -> None:
    """Trims the heap if the process has grown by SLACK_BYTES. So it holds at most that much more than was once live."""
    global _lowest
    if type(activation) is not Tensor or not activation.is_cpu or activation.nbytes < _LARGE_BYTES:
        return
    if trim := _find_trim():
        _lowest = min(_lowest, resident := _anonymous_bytes())
        if resident > _lowest + SLACK_BYTES:
            trim(0)
            _lowest = _anonymous_bytes()


@functools.cache
def _find_trim() -> Callable[[int], int] | None:
    if platform.system() != "Linux":
        return None
    try:
        _anonymous_bytes()
        trim = ctypes.CDLL(None).malloc_trim
    except (AttributeError, OSError):  # another C library, or no /proc
        return None
    trim.argtypes = [ctypes.c_size_t]
    return trim


def _anonymous_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, of_files, *_ = map(int, file.read(256).split())
    return (resident - of_files) * mmap.PAGESIZE
