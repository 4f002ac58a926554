"""The time of one product at every count of tokens from 1 to 512, to find cliffs between the kernels.

python benchmarks/cpu_rows.py model.gguf [model.gguf ...]
"""

import argparse
import itertools
import math
import time
from pathlib import Path

import torch

import torch_gguf as tg

COUNTS = range(1, 513)
SHOWN = (1, 2, 4, 8, 12, 13, 16, 32, 33, 64, 128, 256, 512)
ROUNDS = 4


@torch.inference_mode()
def milliseconds(path: Path, precision: str) -> tuple[str, dict[int, float]]:
    """The fastest of several rounds over the gate and up projections in turn, which keeps them out of the cache."""
    model = tg.from_pretrained(path, precision=precision)
    layers = [module for name, module in model.named_modules() if name.endswith(("gate_proj", "up_proj"))]
    x, best = torch.randn(max(COUNTS), layers[0].in_features), dict.fromkeys(COUNTS, math.inf)
    turns = itertools.cycle(layers)
    for count in [*COUNTS] * ROUNDS:
        calls, start = math.ceil(128 / count), time.perf_counter()  # a single short call is too noisy
        for layer in itertools.islice(turns, calls):
            layer(x[:count])
        best[count] = min(best[count], 1e3 * (time.perf_counter() - start) / calls)
    return layers[0].weight.format.name, best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--precision", choices=("fast", "exact"), default="fast")
    options = parser.parse_args()
    print("| ms for tokens |", " | ".join(map(str, SHOWN)), "| Steepest rise in time per token |")
    print("|---|" + "--:|" * (len(SHOWN) + 1))
    for path in options.models:
        name, times = milliseconds(path, options.precision)
        rise, at = max((times[count] / count / (times[count - 1] / (count - 1)) - 1, count) for count in COUNTS[1:])
        print(f"| {name} |", " | ".join(f"{times[count]:.2f}" for count in SHOWN), f"| {rise:.0%}, at {at} |")


if __name__ == "__main__":
    main()
