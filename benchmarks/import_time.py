"""The time that `import torch_gguf` adds to `import torch`, in fresh processes.

python benchmarks/import_time.py
"""

import argparse
import statistics
import subprocess
import sys

SCRIPT = """
from time import perf_counter
start = perf_counter()
import torch
middle = perf_counter()
import torch_gguf
print(middle - start, perf_counter() - middle)
"""


def measure() -> list[float]:
    return [float(seconds) for seconds in subprocess.check_output([sys.executable, "-c", SCRIPT]).split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=9, help="default: %(default)s")
    options = parser.parse_args()
    measure()  # writes the bytecode, and brings the files into memory
    runs = [measure() for _ in range(options.runs)]
    for name, times in zip(("torch", "torch_gguf"), zip(*runs, strict=True), strict=True):
        print(f"{name:<12}{statistics.median(times):.3f} s, from {min(times):.3f} to {max(times):.3f}")


if __name__ == "__main__":
    main()
