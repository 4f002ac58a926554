"""The whole GPU check, in one table: models, kernels, a LoRA step and the tests. It needs no network.

    python benchmarks/gpu.py [--llama-bench path/to/llama-bench]

The headline comes first, and each row is printed as it is measured. Each part has a process and a time limit of its
own, so that a crash or a hang costs only its remaining rows. The exit status is 1 if anything failed.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

# The parts of gpu_parts.py, and the share of the remaining time that each may take.
PARTS = {
    "headline": 0.35,
    "gemv": 0.2,
    "lora": 0.25,
    "soak": 0.15,
    "gemm": 0.25,
    "k_quants": 0.45,
    "small": 0.3,
    "experts": 0.4,
    "families": 0.4,
    "formats": 0.4,
    "tests": 1.0,
}


def run_part(name: str, limit: float) -> bool:
    """Whether all of it succeeded."""
    command = [sys.executable, Path(__file__).with_name("gpu_parts.py"), name]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            print(f"| The rest of `{name}` | cut off after {limit:.0f} s | |", flush=True)
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # pytest's workers too
    if status not in (0, 1):
        print(f"| The rest of `{name}` | crashed with status {status} | |", flush=True)
    return status == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=600, help="for the whole run; default: %(default)s")
    parser.add_argument("--tiny", action="store_true", help="run on tiny shapes in Triton's interpreter, with no GPU")
    parser.add_argument("--llama-bench", type=Path, help="a CUDA build of llama.cpp's program, to take turns with")
    options = parser.parse_args()
    if options.llama_bench:
        os.environ["LLAMA_BENCH"] = str(options.llama_bench)
    if options.tiny:
        os.environ.update(TRITON_INTERPRET="1", TORCH_GGUF_BACKEND="triton", CUDA_VISIBLE_DEVICES="")
        print("A rehearsal in the interpreter: the figures mean nothing.\n")

    start, failed = time.monotonic(), []
    print("| Work | torch_gguf | Beside it |\n|---|--:|---|", flush=True)
    for name in options.only:
        left = max(0, start + options.seconds - time.monotonic())
        if not run_part(name, left if name == options.only[-1] else PARTS[name] * left):
            failed.append(name)
    print(f"\nThe check took {time.monotonic() - start:.0f} s.")
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
