"""Turns a tape's calls into a CUDA graph, so that a token costs the host one launch."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_gguf.internals.of_torch import free_cublas_workspaces

_GRAPHED_DEVICES = {"cuda"}
_capturing = threading.Lock()  # torch allows one capture at a time in a process


def is_graphed(device: torch.device) -> bool:
    return device.type in _GRAPHED_DEVICES


class Pool:
    """A memory pool for CUDA graphs that run in turn, and leave nothing in it.

    torch's pool lives as long as one of its graphs does, so this keeps the newest.
    """

    def __init__(self) -> None:
        self.newest: Any = None


class Graphed:
    """Calls `run` eagerly once, which compiles its kernels, and from then on through a CUDA graph.

    If a capture fails twice, as for lack of memory, it goes on without a graph.
    """

    def __init__(self, run: Callable[[], Any], device: torch.device, pool: Pool) -> None:
        self._run, self._device, self._pool = run, device, pool
        self._calls, self._graph = 0, None

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def __call__(self) -> None:
        self._calls += 1
        if self._calls == 2:
            self._graph = self._capture()
            if self._graph is None:
                self._pool.newest = None
                torch.cuda.empty_cache()  # During a capture, the allocator cannot do this for itself.
                self._graph = self._capture()
        with torch.cuda.device(self._device):
            self._graph.replay() if self._graph else self._run()

    def _capture(self) -> Any:
        graph, newest = torch.cuda.CUDAGraph(), self._pool.newest
        try:
            with _capture(graph, self._device, newest and newest.pool()):
                self._run()
        except RuntimeError:  # The same calls have just run, so the fault is the capture's.
            return None
        self._pool.newest = graph
        return graph


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The stream to capture on. It has a high priority, since other threads share the default priority's streams."""
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def _capture(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> Iterator[None]:
    """Captures a graph. `torch.cuda.graph` would also wait for the whole device and empty the allocator's cache."""
    with _capturing, torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)):
        # A capture in torch 2.11 claims the default generator's state, and other threads could then not sample.
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        state = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
        try:
            graph.capture_begin(pool, capture_error_mode="thread_local")
        finally:
            generator.graphsafe_set_state(state)
        with contextlib.ExitStack() as ending:
            # torch keeps a cuBLAS workspace for each stream. The next graph must not get this one, which lies in this
            # graph's pool, even if the capture fails. Inductor's graph trees do the same.
            ending.callback(free_cublas_workspaces)
            ending.callback(graph.capture_end)
            yield
