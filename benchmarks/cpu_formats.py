"""Times each format's CPU kernels against llama.cpp at its best settings, on models that hold only that format.

Decoding is compiled `generate`, and the prompt is one forward pass. A ratio above 1 means that torch_gguf is faster.
The two take turns, since a machine's speed drifts, and each rate is that of the fastest run.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from llama_cpp import Peer, Test

import torch_gguf
from torch_gguf.backends import native

PROMPT_TOKENS = 256
DECODED_TOKENS = 64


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
def compare(peer: Peer, path: Path) -> Result:
    model = torch_gguf.from_pretrained(path)
    model = torch_gguf.compile(model)
    layers = [module for module in model.modules() if isinstance(module, torch_gguf.QuantLinear)]
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS))

    def decode() -> None:
        model.generate(prompt[:, :1], max_new_tokens=DECODED_TOKENS, eos_token_id=None)

    decode_rate = DECODED_TOKENS / best_seconds(decode)
    their_decode_rate = peer.rate(Test(generate=DECODED_TOKENS), repeats=3)
    prompt_rate = PROMPT_TOKENS / best_seconds(lambda: model(prompt, logits_to_keep=1))
    their_prompt_rate = peer.rate(Test(prompt=PROMPT_TOKENS), repeats=3)

    formats = "+".join(sorted({layer.weight.format.name for layer in layers}))
    gigabytes = sum(layer.weight.nbytes for layer in layers) / 1e9
    return Result(formats, gigabytes, Rates(decode_rate, their_decode_rate), Rates(prompt_rate, their_prompt_rate))


def fastest(rounds: Sequence[Result]) -> Result:
    decode, prompt = zip(*((result.decode, result.prompt) for result in rounds), strict=True)
    decode, prompt = (Rates(*map(max, zip(*rates, strict=True))) for rates in (decode, prompt))
    return rounds[0]._replace(decode=decode, prompt=prompt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path, help="llama.cpp's llama-bench program")
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files, each in one format")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3, help="turns of each program; default: %(default)s")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    transformers.logging.disable_progress_bar()

    print(f"{native.instruction_set()}, {arguments.threads} threads; rates in tokens/s\n")
    header = ["Format", "Decode GB/s", "Decode", "llama.cpp", "Ratio", "Prompt", "llama.cpp", "Ratio"]
    print("|", " | ".join(header), "|\n|---|" + "--:|" * (len(header) - 1))
    for path in arguments.models:
        peer = Peer(arguments.llama_bench, path, arguments.threads)
        print(fastest([compare(peer, path) for _ in range(arguments.rounds)]), flush=True)


if __name__ == "__main__":
    main()
