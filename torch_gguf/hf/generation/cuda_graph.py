"""A step as a CUDA graph, so that a token costs the host one launch."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torch_gguf.backends import extension
from torch_gguf.hf.generation.recording import Unrecordable, refuse_reading_values

_capturing = threading.Lock()  # torch allows one capture at a time in a process


class CudaGraph:
    """A `Recording` for CUDA."""

    def record(self, step: Callable[[], Any], cache: Sequence[Tensor], rewind: Callable[[], None]) -> Any:
        step()  # builds the kernels, which a capture cannot
        rewind()
        self._graph, self._addresses = torch.cuda.CUDAGraph(), [tensor.data_ptr() for tensor in cache]
        token = extension.listener.set(lambda call: None)  # The driver hears the kernels, so they skip the dispatcher.
        try:
            with _capture(self._graph, cache[0].device), _NoWaiting():
                result = step()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise Unrecordable(f"CUDA cannot capture its step ({error})") from error
        finally:
            extension.listener.reset(token)
        self.replay()  # a capture runs nothing
        return result

    def attach(self, cache: Sequence[Tensor]) -> bool:
        """A graph cannot move. `CacheMemory` brings a small cache to it, and a large one often comes back by itself."""
        return [tensor.data_ptr() for tensor in cache] == self._addresses

    def release(self) -> None:
        """It holds only the cache's addresses."""

    def replay(self) -> bool:
        self._graph.replay()
        return True


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch deals streams out of one small pool for each priority, and other threads mostly draw from the default."""
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def _capture(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    """Like `torch.cuda.graph`, which would also wait for the whole device and empty every thread's allocator cache."""
    with _capturing, torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)):
        # A capture in torch 2.11 claims the default generator's state, and other threads could then not sample.
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        state = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
        try:
            graph.capture_begin(capture_error_mode="thread_local")
        finally:
            generator.graphsafe_set_state(state)
        try:
            yield
        finally:
            graph.capture_end()


class _NoWaiting(TorchDispatchMode):
    """Stops a step before it waits for the GPU. CUDA would abort the capture, which torch does not clean up after."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor for kind in types):
            return NotImplemented
        with self:  # inference mode leaves operators such as `item` whole
            if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                return result
        refuse_reading_values(func, args)
        return func(*args, **(kwargs or {}))
