"""Times each format's CPU kernels against llama.cpp at its best settings, on models that hold only that format.

For one token, llama.cpp's step stands beside our linear layers alone, and beside `generate`, whose fixed cost
weighs more in a model of few layers. The prompt is one forward pass. A ratio above 1 means that torch_gguf is faster.
The two take turns, since a machine's speed drifts, and each rate is that of the fastest run.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from measuring import seconds

import torch_gguf
from torch_gguf.backends import native
from torch_gguf.cli.llama_bench import Peer, Test

PROMPT_TOKENS = 256
DECODED_TOKENS = 32
REPEATS = 2
HEADERS = {"step": ["llama.cpp's step", "Linear layers", "`generate`"], "prompt": ["llama.cpp's prompt", "Prompt"]}


def best_seconds(work: Callable[[], object]) -> float:
    """The fastest of a few runs, as for llama.cpp."""
    return min(seconds(work) for _ in range(REPEATS))


@torch.inference_mode()
def compare(peer: Peer, path: Path, rounds: int, tests: list[str]) -> list[str]:
    model = torch_gguf.from_pretrained(path)
    layers = [module for module in model.modules() if isinstance(module, torch_gguf.QuantLinear)]
    inputs = [torch.randn(1, 1, layer.in_features) for layer in layers]
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS))

    def multiply() -> None:
        for layer, x in [*zip(layers, inputs, strict=True)] * DECODED_TOKENS:
            layer(x)

    def generate() -> None:
        model.generate(prompt[:, :1], max_new_tokens=DECODED_TOKENS, eos_token_id=None)

    def step_rates() -> list[float]:
        theirs = peer.rate(Test(generate=DECODED_TOKENS), REPEATS)
        return [theirs, DECODED_TOKENS / best_seconds(multiply), DECODED_TOKENS / best_seconds(generate)]

    def prompt_rates() -> list[float]:
        theirs = peer.rate(Test(prompt=PROMPT_TOKENS), REPEATS)
        return [theirs, PROMPT_TOKENS / best_seconds(lambda: model(prompt, logits_to_keep=1))]

    cells = ["+".join(sorted({layer.weight.format.name for layer in layers}))]
    for test in tests:
        take_turns = step_rates if test == "step" else prompt_rates
        theirs, *ours = map(max, zip(*(take_turns() for _ in range(rounds)), strict=True))
        cells += [f"{theirs:.0f}", *(f"{rate / theirs:.2f}" for rate in ours)]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path, help="llama.cpp's llama-bench program")
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files, each in one format")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3, help="turns of each program; default: %(default)s")
    parser.add_argument("--tests", nargs="+", choices=HEADERS, default=list(HEADERS))
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    transformers.logging.disable_progress_bar()

    print(f"{native.instruction_set()}, {arguments.threads} threads; their tokens/s, and ours as ratios\n")
    header = ["Format", *(title for test in arguments.tests for title in HEADERS[test])]
    print("|", " | ".join(header), "|\n|---|" + "--:|" * (len(header) - 1))
    for path in arguments.models:
        peer = Peer(arguments.llama_bench, path, arguments.threads)
        print("|", " | ".join(compare(peer, path, arguments.rounds, arguments.tests)), "|", flush=True)


if __name__ == "__main__":
    main()
