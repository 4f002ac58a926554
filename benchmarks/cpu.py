"""Whole models on the CPU, beside llama.cpp at its best settings.

    python benchmarks/cpu.py path/to/llama-bench model.gguf [model.gguf ...] [--long model.gguf]

Needs Linux. The two programs take turns at each test, since a machine's speed drifts, and each rate is that of the
fastest run. With TORCH_GGUF_ISA, pass a llama-bench that was built for the same instruction set.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from llama_cpp import Peer, Test
from measuring import in_fresh_process, memory, seconds
from transformers.generation import BaseStreamer

from torch_gguf import compile, from_pretrained
from torch_gguf.ops import describe_backend

NEW_TOKENS, PROMPT, LONG = 64, 512, 4096
READING, DECODING = Test(prompt=PROMPT), Test(generate=NEW_TOKENS)
HEADER = "Model", "Prompt", "Eager decode", "Compiled decode", "First compiled call", "New batch size", "Memory"


class Clock(BaseStreamer):
    """Notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def cell(ours: list[float], theirs: list[float]) -> str:
    return f"{max(ours):.1f} / {max(theirs):.1f} = **{max(ours) / max(theirs):.2f}**"


def rate(tokens: int, function: Callable[[], Any]) -> float:
    return tokens / min(seconds(function) for _ in range(2))


@torch.no_grad()
def measure(
    llama_bench: Path, path: Path, model_class: type, threads: int, turns: int, is_long: bool
) -> list[list[str]]:
    """Receiving `model_class` imports it, so that its code counts among the imports."""
    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    after_imports, peer = memory("VmRSS"), Peer(llama_bench, path, threads)
    model = compile(from_pretrained(path, model_class=model_class))

    def generate(batch: int = 1, length: int = 1, tokens: int = NEW_TOKENS, **options: Any) -> Any:
        ids = torch.randint(model.config.vocab_size, (batch, length))
        options |= {"attention_mask": torch.ones_like(ids), "eos_token_id": None, "return_dict_in_generate": True}
        return model.generate(ids, max_new_tokens=tokens, **options)

    # Four tokens take a prompt, a recording and its check.
    first_call = seconds(lambda: generate(tokens=4))
    cache = next(value for value in generate().values() if isinstance(value, transformers.Cache))
    held = (memory("VmHWM") - after_imports - cache_bytes(cache)) / path.stat().st_size
    new_batch = seconds(lambda: generate(batch=2, tokens=4))

    ids = torch.randint(model.config.vocab_size, (1, PROMPT))
    reading, their_reading, eager, compiled, their_decoding = [], [], [], [], []
    their_reading.append(peer.rate(READING))
    their_decoding.append(peer.rate(DECODING))
    for _ in range(turns):
        reading.append(rate(PROMPT, lambda: model(ids, logits_to_keep=1)))
        their_reading.append(peer.rate(READING))
        eager.append(rate(NEW_TOKENS, lambda: generate(disable_compile=True)))
        compiled.append(rate(NEW_TOKENS, generate))
        their_decoding.append(peer.rate(DECODING))
    cells = cell(reading, their_reading), cell(eager, their_decoding), cell(compiled, their_decoding)
    rows = [[path.stem, *cells, f"{first_call:.1f} s", f"{new_batch:.1f} s", f"{held:.2f}"]]
    if is_long:
        reading, compiled, their_reading, their_decoding = [], [], [], []
        for test, like, theirs in [
            (Test(prompt=LONG), READING, their_reading),
            (Test(generate=NEW_TOKENS, depth=LONG), DECODING, their_decoding),
        ]:
            theirs.append(peer.rate(test, like=like))
            generate(length=LONG, streamer=(clock := Clock()))
            reading.append(LONG / (clock.times[1] - clock.times[0]))
            compiled.append((NEW_TOKENS - 1) / (clock.times[-1] - clock.times[1]))
        rows.append(
            [f"The same, {LONG:,} tokens", cell(reading, their_reading), "", cell(compiled, their_decoding), "", "", ""]
        )
    return rows


def cache_bytes(cache: Any) -> int:
    held = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    held += [state for layer in cache.layers for state in getattr(layer, "recurrent_states", {}).values()]
    return sum(tensor.untyped_storage().nbytes() for tensor in held if tensor is not None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument(
        "--long", type=Path, action="append", default=[], help=f"one of them, to run on {LONG} tokens too"
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="default: %(default)s")
    parser.add_argument("--turns", type=int, default=3, help="of each program; default: %(default)s")
    options = parser.parse_args()
    for path in (options.llama_bench, *options.models):
        if not path.is_file():
            parser.error(f"no such file: {path}")

    transformers.logging.disable_progress_bar()
    print(f"{describe_backend('cpu')}, {options.threads} threads. Rates are ours / llama.cpp's, in tokens/s.")
    print("Memory is the peak above the imports and the cache, as a multiple of the file's size.\n")
    print("|", " | ".join(HEADER), "|\n|---|" + "--:|" * (len(HEADER) - 1))
    for path in options.models:  # each in a fresh process, so that the first call and the memory are its own
        model_class = type(from_pretrained(path))
        settings = options.threads, options.turns, path in options.long
        for row in in_fresh_process(measure, options.llama_bench, path, model_class, *settings):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
