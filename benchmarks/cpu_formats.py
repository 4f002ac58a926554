"""Times each format's CPU kernels against llama.cpp at its best settings, on models that hold only that format.

Decoding compares all the model's linear layers on one token with llama.cpp's whole decode step. The prompt compares
one forward pass with llama.cpp's. A ratio above 1 means that torch_gguf is faster. The two take turns, since a
machine's speed drifts, and each rate is that of the fastest run.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from llama_cpp import best_rate

import torch_gguf
from torch_gguf.backends import native

PROMPT_TOKENS = 256
DECODED_TOKENS = 32


class Rates(NamedTuple):
    ours: float
    theirs: float

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    def __str__(self) -> str:
        return f"{self.ours:.0f} | {self.theirs:.0f} | {self.ratio:.2f}"


class Result(NamedTuple):
    formats: str
    gigabytes: float
    decode: Rates
    prompt: Rates

    def __str__(self) -> str:
        return f"| {self.formats} | {self.gigabytes * self.decode.ours:.1f} | {self.decode} | {self.prompt} |"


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
def compare(llama_bench: Path, path: Path, threads: int) -> Result:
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
    gigabytes = sum(layer.weight.nbytes for layer in layers) / 1e9
    return Result(formats, gigabytes, Rates(decode_rate, their_decode_rate), Rates(prompt_rate, their_prompt_rate))


def fastest(rounds: Sequence[Result]) -> Result:
    decode, prompt = zip(*((result.decode, result.prompt) for result in rounds), strict=True)
    decode, prompt = (Rates(*map(max, zip(*rates, strict=True))) for rates in (decode, prompt))
    return rounds[0]._replace(decode=decode, prompt=prompt)


def draw(results: list[Result], path: Path) -> None:
    import matplotlib.pyplot as plt  # needed for nothing else

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(1, 2, sharey=True, figsize=(8, 1 + 0.22 * len(results)), layout="constrained")
    names = [result.formats for result in results]
    for axis, title, rates in (
        (axes[0], "Linear layers on one token", [result.decode for result in results]),
        (axes[1], f"Forward over {PROMPT_TOKENS} tokens", [result.prompt for result in results]),
    ):
        axis.bar_label(axis.barh(names, [rate.ratio for rate in rates]), fmt="%.1f", padding=2)
        axis.axvline(1, color="black", linewidth=1)
        axis.set(title=title, xlabel="Speed, with llama.cpp at 1")
        axis.margins(x=0.12, y=0.01)
    axes[0].invert_yaxis()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path, help="llama.cpp's llama-bench program")
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files, each in one format")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--chart", type=Path, help="an image file to draw the ratios in, with matplotlib")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each program; default: %(default)s")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)

    print(f"{native.instruction_set()}, {arguments.threads} threads; rates in tokens/s\n")
    header = ["Format", "Decode GB/s", "Decode", "llama.cpp", "Ratio", "Prompt", "llama.cpp", "Ratio"]
    print("|", " | ".join(header), "|\n|---|" + "--:|" * (len(header) - 1))
    rounds = [
        [compare(arguments.llama_bench, path, arguments.threads) for path in arguments.models]
        for _ in range(arguments.rounds)
    ]
    results = [fastest(each) for each in zip(*rounds, strict=True)]
    print(*results, sep="\n")
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
