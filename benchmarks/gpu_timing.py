"""Random packed weights, and kernel times with the weights out of cache."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from torch_gguf import ops
from torch_gguf.formats import FORMATS

Weight = TypeVar("Weight")

ROTATION_BYTES = 400e6  # eight times an H100's L2


@functools.cache
def _plausible_blocks(name: str) -> Tensor:
    """Random blocks that look like trained weights. On zeros or NaN a GPU draws less power, and runs faster."""
    drawn = torch.randint(256, (1 << 18, FORMATS[name].block_bytes), dtype=torch.uint8, device="cuda")
    values = ops.dequantize(drawn, name, torch.float32)
    spread = values.std(1)
    return drawn[(spread > 0.005) & (spread < 0.04) & (values.mean(1).abs() < spread / 4)]


def random_blocks(name: str, *shape: int) -> Tensor:
    pool = _plausible_blocks(name)
    chosen = torch.randint(len(pool), (*shape[:-1], shape[-1] // FORMATS[name].block_size), device="cuda")
    return pool[chosen].flatten(-2)


def rotation(weight: Tensor) -> list[Tensor]:
    return [weight.clone() for _ in range(max(2, int(ROTATION_BYTES // weight.nbytes)))]


def seconds(run: Callable[[Weight], object], weights: Sequence[Weight], calls: int = 40) -> float:
    """The median time of one call, in a CUDA graph that makes `calls` of them in a row, on each weight in turn."""
    run(weights[0])
    calls = max(calls, len(weights))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in range(calls):
            run(weights[call % len(weights)])
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / calls / 1e3


def copy_bandwidth() -> float:
    """Bytes read plus bytes written, per second."""
    source = torch.randn(1 << 28, device="cuda")
    return 2 * source.nbytes / seconds(torch.empty_like(source).copy_, [source], calls=4)
