"""The whole GPU check, in one table: correctness, bandwidth, kernel times and models. It needs no network.

python benchmarks/gpu.py
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gpu_models as models
import torch
import triton
from gpu_timing import copy_bandwidth, random_blocks, rotation, seconds

from torch_gguf import ops
from torch_gguf.formats import FORMATS

ROWS, COLUMNS = 14336, 4096
MAIN_FORMATS = ("Q4_0", "Q4_K", "Q6_K", "Q8_0")
TESTS = [
    Path(__file__).parents[1] / "tests" / name
    for name in ("backends/test_triton_kernels.py", "hf/generation/test_compile.py")
]

Row = tuple[str, ...]
HEADER = "Work", "torch_gguf", "Relative", "Dense bfloat16", "torch int4"


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def microseconds(time: float) -> str:
    return f"{time * 1e6:.1f} µs"


def correctness() -> Iterator[Row]:
    command = [sys.executable, "-m", "pytest", "-q", "-n", "logical", "-m", "", "--tb=short", *TESTS]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        sys.exit(result.stdout)
    yield "Tests: every format, kernel and dtype", result.stdout.splitlines()[-1].split(" in ")[0], "", "", ""


def product_seconds(name: str, weights: list[torch.Tensor], tokens: int) -> float:
    """Only of a product that is right."""
    x = randn(tokens, COLUMNS)
    run = partial(ops.linear, x, bias=None, format=name, fast=True)
    expected = x.float() @ ops.dequantize(weights[0], name, torch.float32).T
    if not (run(weights[0]) - expected).norm() < 2**-8 * expected.norm():
        sys.exit(f"the {name} product of {tokens} tokens is wrong")
    return seconds(run, weights)


def kernels() -> Iterator[Row]:
    bandwidth = copy_bandwidth()
    yield "Copy bandwidth, read plus written", f"{bandwidth / 1e9:,.0f} GB/s", "", "", ""
    dense = rotation(randn(ROWS, COLUMNS) * 0.02)
    int4 = [models.Int4Linear("", ROWS, COLUMNS) for _ in range(12)]

    def peers(tokens: int) -> tuple[float, float]:
        x = randn(tokens, COLUMNS)
        return seconds(lambda weight: x @ weight.T, dense), seconds(lambda layer: layer(x), int4, calls=12)

    others = list(map(microseconds, peers(1)))
    for name in sorted(FORMATS, key=lambda name: name not in MAIN_FORMATS):
        weights = rotation(random_blocks(name, ROWS, COLUMNS))
        ours = product_seconds(name, weights, 1)
        yield f"1 token, {name}", microseconds(ours), f"{weights[0].nbytes / ours / bandwidth:.0%} of copy", *others
        others = ["", ""]

    weights = rotation(random_blocks("Q4_K", ROWS, COLUMNS))
    for tokens in (2, 4, 8, 16, 32, 64, 128, 512):
        ours, theirs = product_seconds("Q4_K", weights, tokens), peers(tokens)
        yield (
            f"{tokens} tokens, Q4_K",
            microseconds(ours),
            f"{theirs[0] / ours:.2f} of dense",
            *map(microseconds, theirs),
        )

    x, grad = randn(2048, COLUMNS), randn(2048, ROWS)
    for name in MAIN_FORMATS:
        theirs = seconds(lambda weight: (x @ weight.T, grad @ weight), dense, calls=12)
        ours = seconds(
            lambda blocks, name=name: (
                ops.linear(x, blocks, None, name, True),
                ops.linear_backward(grad, blocks, name),
            ),
            rotation(random_blocks(name, ROWS, COLUMNS)),
            calls=12,
        )
        work = f"2,048 tokens, forward and backward, {name}"
        yield work, microseconds(ours), f"{theirs / ours:.2f} of dense", microseconds(theirs), ""


def whole_models() -> Iterator[Row]:
    def rates(shape: dict[str, int], make_linear: models.MakeLinear) -> tuple[float, float]:
        model = models.build(shape, make_linear)
        return models.decode_rate(model), models.prompt_rate(model)

    for name, shape, packed in (
        ("7B Q4_0", models.LLAMA_2_7B, models.q4_0_linear),
        ("8B Q4_K_M", models.LLAMA_3_8B, models.q4_k_m_linear),
    ):
        works = f"compiled `generate`, {models.NEW_TOKENS} tokens", f"prompt of {models.PROMPT}"
        measured = [rates(shape, make_linear) for make_linear in (packed, models.dense_linear, models.Int4Linear)]
        for work, *each in zip(works, *measured, strict=True):
            ours, dense, int4 = (f"{rate:,.0f} tokens/s" for rate in each)
            yield f"{name}, {work}", ours, f"{each[0] / each[1]:.2f} of dense", dense, int4


def main() -> None:
    parts = {"correctness": correctness, "kernels": kernels, "models": whole_models}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")

    start = time.perf_counter()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}")
    print(f"Products are of a {ROWS} x {COLUMNS} matrix and bfloat16 tokens.\n")
    print("|", " | ".join(HEADER), "|\n|---|" + "--:|" * (len(HEADER) - 1))
    for part in options.only:
        for row in parts[part]():
            print("|", " | ".join(row), "|", flush=True)
    print(f"\nThe check took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
