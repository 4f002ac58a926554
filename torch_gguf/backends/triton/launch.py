"""Starts a kernel on its tensors' device."""

import functools
from typing import Any

import torch


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """How many multiprocessors the device has.

    In the interpreter, a small card's worth, so that small matmuls are split too.
    """
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    """Launches a kernel.

    Pass `debug=True` to keep a kernel's assertions. Overflow is never one: the unpackers rely on it.
    """
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, device, *args, **options)
    if torch.version.hip:
        options.pop("maxnreg", None)  # NVIDIA's alone
    kernel[grid](*args, sanitize_overflow=False, enable_fp_fusion=True, **options)
