"""The decoding step as a CUDA graph, so that a token costs the host one launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_gguf.hf.compiled.step import Program, Step

_SPAN = 256  # a graph's shapes are fixed, so each attends to a multiple of this many slots and masks the excess


class GraphedStep(Step):
    def __init__(self, program: Program, keys: Tensor, capacity: int) -> None:
        super().__init__(program, keys, capacity)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(keys.device)

    def load(self, states: Sequence[Tensor], attention_mask: Tensor | None) -> None:
        super().load(states, attention_mask)
        self.states[..., states[0].shape[2] :, :].zero_()  # a masked slot still spreads any NaN in it

    def run(self, length: int) -> Tensor:
        """The result is overwritten by the next run."""
        span = min(length + -length % _SPAN, self.capacity)
        if span not in self._graphs:
            return self._run_and_capture(span)
        graph, logits = self._graphs[span]
        graph.replay()
        return logits

    def _run_and_capture(self, span: int) -> Tensor:
        with torch.cuda.device(self.slot.device):
            logits = super().run(span)  # the real step, which also builds and tunes kernels; a capture runs nothing
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                self._graphs[span] = graph, super().run(span)
        return logits
