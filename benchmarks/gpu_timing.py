"""Random packed weights, and kernel times with the weights out of cache."""

import functools
import os
import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from torch_gguf.backends import reference
from torch_gguf.formats import FORMATS

Weight = TypeVar("Weight")

TINY = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if TINY else "cuda"
ROTATION_BYTES = 0 if TINY else 400e6  # eight times an H100's L2


@functools.cache
def _plausible_blocks(name: str) -> Tensor:
    """Random blocks that look like trained weights. On zeros or NaN a GPU draws less power, and runs faster."""
    drawn = torch.randint(
        256, (1 << 14 if TINY else 1 << 18, FORMATS[name].block_bytes), dtype=torch.uint8, device=DEVICE
    )
    values = reference.dequantize(drawn, FORMATS[name], torch.float32)
    spread = values.std(1)
    return drawn[(spread > 0.005) & (spread < 0.04) & (values.mean(1).abs() < spread / 4)]


def random_blocks(name: str, *shape: int) -> Tensor:
    pool = _plausible_blocks(name)
    chosen = torch.randint(len(pool), (*shape[:-1], shape[-1] // FORMATS[name].block_size), device=DEVICE)
    return pool[chosen].flatten(-2)


def rotation(weight: Tensor) -> list[Tensor]:
    return [weight.clone() for _ in range(max(2, int(ROTATION_BYTES // weight.nbytes)))]


def seconds(run: Callable[[Weight], object], weights: Sequence[Weight], calls: int = 1 if TINY else 40) -> float:
    """The median time of one call, in a CUDA graph that makes `calls` of them in a row, on each weight in turn."""
    run(weights[0])
    calls = max(calls, len(weights))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in range(calls):
            run(weights[call % len(weights)])
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2 if TINY else 8)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / calls / 1e3


def copy_bandwidth() -> float:
    """Bytes read plus bytes written, per second."""
    source = torch.randn(1 if TINY else 1 << 28, device=DEVICE)
    return 2 * source.nbytes / seconds(torch.empty_like(source).copy_, [source], calls=4)
