"""Times each format's CPU kernels against llama.cpp at its best settings, on models that hold only that format.

Decoding compares all the model's linear layers on one token with llama.cpp's whole decode step. The prompt compares
one forward pass with llama.cpp's. A ratio above 1 means that torch_gguf is faster.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from llama_cpp import best_rate

import torch_gguf
from torch_gguf.backends import native

PROMPT_TOKENS = 256
DECODED_TOKENS = 32


def best_seconds(work: Callable[[], object]) -> float:
    """The fastest of three runs after a warm-up, as for llama.cpp."""
    work()
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


@torch.inference_mode()
def compare(llama_bench: Path, path: Path, threads: int) -> list[str]:
    model = torch_gguf.from_pretrained(path)
    layers = [module for module in model.modules() if isinstance(module, torch_gguf.QuantLinear)]
    inputs = [torch.randn(1, 1, layer.in_features, dtype=model.dtype) for layer in layers]
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS))

    def decode() -> None:
        for _ in range(DECODED_TOKENS):
            for layer, x in zip(layers, inputs, strict=True):
                layer(x)

    decode_rate = DECODED_TOKENS / best_seconds(decode)
    their_decode_rate = best_rate(llama_bench, path, threads, generate=DECODED_TOKENS)
    prompt_rate = PROMPT_TOKENS / best_seconds(lambda: model(prompt, logits_to_keep=1))
    their_prompt_rate = best_rate(llama_bench, path, threads, prompt=PROMPT_TOKENS)

    formats = "+".join(sorted({layer.weight.format.name for layer in layers}))
    gigabytes = sum(layer.weight.blocks.numel() for layer in layers) / 1e9
    cells = [formats, f"{gigabytes * decode_rate:.1f}"]
    for ours, theirs in ((decode_rate, their_decode_rate), (prompt_rate, their_prompt_rate)):
        cells += [f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path, help="llama.cpp's llama-bench program")
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files, each in one format")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)

    print(f"{native.instruction_set()}, {arguments.threads} threads; rates in tokens/s\n")
    header = ["Format", "Decode GB/s", "Decode", "llama.cpp", "Ratio", "Prompt", "llama.cpp", "Ratio"]
    print("|", " | ".join(header), "|\n|---|" + "--:|" * (len(header) - 1))
    for path in arguments.models:
        print("|", " | ".join(compare(arguments.llama_bench, path, arguments.threads)), "|", flush=True)


if __name__ == "__main__":
    main()
