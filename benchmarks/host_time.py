"""The Python time of an eager matmul on the Triton back end, with the launch itself stubbed. It needs no GPU.

Kernels are compiled for an H100 and take CPU tensors. Everything runs as usual up to Triton's launcher.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch

import torch_gguf as tg
from torch_gguf.backends import selection
from torch_gguf.formats import FORMATS

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers import offline

CALLS = 2000


def microseconds(call: Callable[[], object]) -> tuple[float, float]:
    """The median and the fastest of several runs. They differ widely on a shared machine."""
    times = []
    for _ in range(15):
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) / CALLS * 1e6, min(times) / CALLS * 1e6


def main() -> None:
    os.environ["TORCH_GGUF_BACKEND"] = "triton"
    blocks = torch.zeros(4096, FORMATS["Q4_K"].row_bytes(4096), dtype=torch.uint8)
    layer = tg.QuantLinear.from_weight(tg.GGUFTensor.from_blocks(blocks, "Q4_K", torch.bfloat16, "fast"))
    print("| Tokens | Launches | Median, µs | Fastest, µs |\n|--:|--:|--:|--:|")
    with mock.patch.object(selection, "_why_triton_unsupported", lambda device_type: None), torch.no_grad():
        for tokens in (1, 4, 16, 128):
            x = torch.zeros(1, tokens, 4096, dtype=torch.bfloat16)
            with offline.compiling_for("sm_90") as launches:
                layer(x)
                count = len(launches)
                with offline.listening(None):
                    median, fastest = microseconds(lambda x=x: layer(x))
            print(f"| {tokens} | {count} | {median:.1f} | {fastest:.1f} |")


if __name__ == "__main__":
    main()
