"""Times each format's CPU kernels against llama.cpp at its best settings, on models that hold only that format.

For one token, llama.cpp's step stands beside our linear layers alone, and beside `generate`, whose fixed cost
weighs more in a model of few layers. The prompt is one forward pass. A ratio above 1 means that torch_gguf is faster.
The two take turns, since a machine's speed drifts, and each rate is that of the fastest run.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from measuring import seconds

import torch_gguf
from torch_gguf.backends import native
from torch_gguf.cli.llama_bench import Peer, Test

PROMPT_TOKENS = 256
DECODED_TOKENS = 32
REPEATS = 2


class Rates(NamedTuple):
    their_step: float
    linear_layers: float
    generate: float
    their_prompt: float
    prompt: float

    def cells(self) -> list[str]:
        step = [f"{ours / self.their_step:.2f}" for ours in (self.linear_layers, self.generate)]
        return [f"{self.their_step:.0f}", *step, f"{self.their_prompt:.0f}", f"{self.prompt / self.their_prompt:.2f}"]


def best_seconds(work: Callable[[], object]) -> float:
    """The fastest of a few runs, as for llama.cpp."""
    return min(seconds(work) for _ in range(REPEATS))


@torch.inference_mode()
def compare(peer: Peer, path: Path, rounds: int) -> list[str]:
    model = torch_gguf.from_pretrained(path)
    layers = [module for module in model.modules() if isinstance(module, torch_gguf.QuantLinear)]
    inputs = [torch.randn(1, 1, layer.in_features) for layer in layers]
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS))

    def multiply() -> None:
        for layer, x in [*zip(layers, inputs, strict=True)] * DECODED_TOKENS:
            layer(x)

    def generate() -> None:
        model.generate(prompt[:, :1], max_new_tokens=DECODED_TOKENS, eos_token_id=None)

    def take_turns() -> Rates:
        return Rates(
            peer.rate(Test(generate=DECODED_TOKENS), REPEATS),
            DECODED_TOKENS / best_seconds(multiply),
            DECODED_TOKENS / best_seconds(generate),
            peer.rate(Test(prompt=PROMPT_TOKENS), REPEATS),
            PROMPT_TOKENS / best_seconds(lambda: model(prompt, logits_to_keep=1)),
        )

    fastest = Rates(*map(max, zip(*(take_turns() for _ in range(rounds)), strict=True)))
    return ["+".join(sorted({layer.weight.format.name for layer in layers})), *fastest.cells()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path, help="llama.cpp's llama-bench program")
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files, each in one format")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3, help="turns of each program; default: %(default)s")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    transformers.logging.disable_progress_bar()

    print(f"{native.instruction_set()}, {arguments.threads} threads; their tokens/s, and ours as ratios\n")
    header = ["Format", "llama.cpp's step", "Linear layers", "`generate`", "llama.cpp's prompt", "Prompt"]
    print("|", " | ".join(header), "|\n|---|" + "--:|" * (len(header) - 1))
    for path in arguments.models:
        peer = Peer(arguments.llama_bench, path, arguments.threads)
        print("|", " | ".join(compare(peer, path, arguments.rounds)), "|", flush=True)


if __name__ == "__main__":
    main()
