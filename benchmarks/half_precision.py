"""One token through an F16 or BF16 matrix under float32 activations, beside the speed of memory and torch's matmuls."""

from functools import partial

import torch
from measuring import seconds

from torch_gguf import ops

ROWS, COLUMNS = 262144, 1152  # the embedding of Gemma 3 1B


def fastest(work: partial) -> float:
    return min(seconds(work) for _ in range(15))


def main() -> None:
    weight, x = torch.randn(ROWS, COLUMNS), torch.randn(1, COLUMNS)
    runs = {
        "Reading float32: its sum": (partial(weight.sum), weight),
        "torch, float32": (partial(x.mm, weight.T), weight),
    }
    for name, dtype in (("F16", torch.float16), ("BF16", torch.bfloat16)):
        half = weight.to(dtype)
        runs[f"torch, {name} with activations to match"] = partial(x.to(dtype).mm, half.T), half
        runs[f"torch_gguf, {name}"] = partial(ops.linear, x, half.view(torch.uint8), None, name, True), half
    print("| Work | ms | GB/s |\n|---|--:|--:|")
    for name, (work, tensor) in runs.items():
        time = fastest(work)
        print(f"| {name} | {time * 1e3:.1f} | {tensor.nbytes / time / 1e9:.1f} |")


if __name__ == "__main__":
    main()
