"""The state in which torch runs a call: under autocast, or in a backward pass."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

_tracker = ModuleTracker()  # It hooks nothing until it is entered.


def is_autocast(x: Tensor) -> bool:
    """Whether autocast is on for the device of `x`."""
    if x.is_cpu or x.is_cuda:  # Every matmul asks, and `x.device` is slow.
        return torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if is_autocast(x) else contextlib.nullcontext()


def in_backward_pass() -> bool:
    """Whether autograd is running a backward pass, which includes a layer that checkpointing repeats."""
    return _tracker.is_bw
