"""Starts a kernel on its tensors' device."""

import functools
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    multiprocessors: int
    hopper: bool  # or later


WITHOUT_GPU = Card(multiprocessors=4, hopper=False)


def card(device: torch.device) -> Card:
    return _cuda_card(device) if device.type == "cuda" else WITHOUT_GPU


@functools.cache
def _cuda_card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.major >= 9 and torch.version.hip is None)


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    """Pass `debug=True` to keep a kernel's assertions. Overflow is never one: the unpackers rely on it."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, device, *args, **options)
    kernel[grid](*args, sanitize_overflow=False, enable_fp_fusion=True, **options)
