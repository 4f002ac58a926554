"""The decoding step as a CUDA graph, so that a token costs the host one launch."""

from collections.abc import Callable

import torch
from torch import Tensor


def capture_graph(run: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
    """The result of `run`, and a function that does the same work again on the same memory."""
    first = run()  # the real step, which also builds and tunes kernels; a capture runs nothing
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(first.device)
    with torch.cuda.device(first.device), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = run()

    def replay() -> Tensor:
        graph.replay()
        return result

    return first, replay
