"""Brings frozen weights to a GPU for as long as their layer runs, one layer ahead and on a second stream."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends import staging
from torch_gguf.backends.modes import in_backward_pass


class Visits:
    """At most two layers are on the GPU: the one that runs, and the one that comes next, forward or backward.

    Args:
        device: the GPU.
        layers: the bytes of each layer's weights, in the order of the forward pass.
    """

    def __init__(self, device: torch.device, layers: Sequence[Sequence[Tensor]]) -> None:
        self.device, self._layers = device, layers
        self._places = {_key(blocks): (i, j) for i, layer in enumerate(layers) for j, blocks in enumerate(layer)}
        self._visiting: dict[int, list[Future[Tensor]]] = {}
        self._lock = threading.Lock()
        self._stream: Any = None
        # The host must first copy the file's map to pinned memory. Meanwhile the caller's thread launches kernels.
        self._copier = ThreadPoolExecutor(1, "torch_gguf copier")

    def fetch(self, blocks: Tensor) -> Tensor:
        """A copy of `blocks` on the GPU, for kernels that are launched now."""
        if (place := self._places.get(_key(blocks))) is None:  # a part of a weight, or a copy
            return staging.to_device(blocks, self.device)
        layer, index = place
        is_backward = in_backward_pass()
        wanted = [each for each in (layer, layer - 1 if is_backward else layer + 1) if 0 <= each < len(self._layers)]
        with self._lock:
            self._keep(wanted)
            for each in wanted:
                if each not in self._visiting:
                    self._visiting[each] = self._send(self._layers[each])
            arrival = self._visiting[layer][index]
        try:
            copy = arrival.result()
        except Exception:
            self.release()  # so that the next call tries again
            raise
        copy.record_stream(torch.cuda.current_stream(self.device))  # in case that is not the stream that allocated it
        return copy

    def release(self) -> None:
        if self._visiting:
            with self._lock:
                self._keep(())

    def _keep(self, layers: Sequence[int]) -> None:
        """Frees the others, once nothing writes to them."""
        for layer in self._visiting.keys() - set(layers):
            for arrival in reversed(self._visiting.pop(layer)):
                if not arrival.cancel():
                    arrival.exception()

    def _send(self, layer: Sequence[Tensor]) -> list[Future[Tensor]]:
        """The memory belongs to the caller's stream, whose queued kernels may still read what it held before."""
        self._stream = self._stream or torch.cuda.Stream(self.device)
        copies = [torch.empty_like(blocks, device=self.device) for blocks in layer]
        is_free = torch.cuda.current_stream(self.device).record_event()
        return [self._copier.submit(self._copy, *pair, is_free) for pair in zip(copies, layer, strict=True)]

    def _copy(self, target: Tensor, source: Tensor, is_free: Any) -> Tensor:
        with torch.inference_mode(), torch.cuda.stream(self._stream):
            self._stream.wait_event(is_free)
            staging.copy_in_chunks(target, source, self._stream)  # which returns when the bytes have arrived
        return target


def _key(blocks: Tensor) -> tuple[Any, ...]:
    return blocks.data_ptr(), blocks.shape, blocks.stride()
