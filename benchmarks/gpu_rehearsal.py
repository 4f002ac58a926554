"""Stands in for the parts of CUDA that the GPU check uses, so that it runs through in Triton's interpreter."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers import gpu, simulated_cuda

_for_good = contextlib.ExitStack()


class _Event:
    def __init__(self, enable_timing: bool) -> None:
        pass

    def record(self) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return (end.time - self.time) * 1e3


@contextlib.contextmanager
def _capturing(graph: Any) -> Iterator[None]:
    graph.capture_begin(None, "global")
    try:
        yield
    finally:
        graph.capture_end()


def _shapes_only(operator: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """For an operator that the CPU lacks. With fake tensors it still checks its arguments."""

    def run(*args: Any) -> torch.Tensor:
        with _disable_current_modes(), FakeTensorMode() as mode:
            result = operator(*tree_map_only(torch.Tensor, mode.from_tensor, args))
        return torch.zeros(result.shape, dtype=result.dtype)

    return run


def stand_in_for_cuda() -> None:
    simulated_cuda.install(pytest.MonkeyPatch())
    gpu.quicken_interpreter()
    _for_good.enter_context(gpu.with_large_tiles())
    vars(torch.cuda).update(Event=_Event, graph=_capturing, get_device_name=lambda: "none", max_memory_allocated=int)
    vars(torch.cuda).update(dict.fromkeys(["synchronize", "reset_peak_memory_stats"], lambda: None))
    for name in ("_convert_weight_to_int4pack", "_weight_int4pack_mm"):
        setattr(torch, name, _shapes_only(getattr(torch, name)))
