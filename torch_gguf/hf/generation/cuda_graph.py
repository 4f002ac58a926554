"""A step as a CUDA graph, so that a token costs the host one launch."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.hf.generation.recording import Unrecordable

_capturing = threading.Lock()  # torch allows one capture at a time in a process


class CudaGraph:
    """A `Recording` for CUDA."""

    def record(self, step: Callable[[], Any], cache: Sequence[Tensor], rewind: Callable[[], None]) -> Any:
        device = cache[0].device
        step()  # builds the kernels, which a capture cannot
        rewind()
        self._graph, self._addresses = torch.cuda.CUDAGraph(), [tensor.data_ptr() for tensor in cache]
        with _capturing, torch.cuda.device(device):
            capture = torch.cuda.graph(self._graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local")
            try:
                with capture:
                    result = step()
            except RuntimeError as error:
                raise Unrecordable(f"CUDA cannot capture its step ({error})") from error
        self.replay()  # a capture runs nothing
        return result

    def attach(self, cache: Sequence[Tensor]) -> bool:
        """A graph cannot move, but torch's allocator often gives a new cache the memory of the last."""
        return [tensor.data_ptr() for tensor in cache] == self._addresses

    def release(self) -> None:
        """It holds only the cache's addresses."""

    def replay(self) -> bool:
        self._graph.replay()
        return True
