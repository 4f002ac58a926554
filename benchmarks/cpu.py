"""Whole models on the CPU, beside llama.cpp at its best settings.

    python benchmarks/cpu.py path/to/llama-bench model.gguf [model.gguf ...] [--long model.gguf]

Needs Linux. A machine's speed drifts, so the two programs take turns, and each figure is the median of the turns'
ratios. With TORCH_GGUF_ISA, pass a llama-bench that was built for the same instruction set.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from measuring import in_fresh_process, memory, seconds
from transformers.generation import BaseStreamer

from torch_gguf import from_pretrained
from torch_gguf.cli.bench import generate, rate, take_turns
from torch_gguf.cli.llama_bench import Peer, Test
from torch_gguf.ops import describe_backend

NEW_TOKENS, PROMPT, LONG = 128, 512, 4096
READING, DECODING, SHORT = Test(prompt=PROMPT), Test(generate=NEW_TOKENS), Test(generate=4)
CELL = "**{ratio:.2f}** ({rate:,.1f})"
COLUMNS = "sampled", "greedy", "hooked", "eager", "loop", "prompt"
LEGEND = """sampled: a whole call of `generate`, with the settings of a model card. greedy: the same without them.
hooked: sampled, with a hook on one layer. eager: sampled, with `disable_compile=True`.
loop: a hand-written greedy loop over `forward`. First call: how much longer than a later one it takes.
Memory: the peak above the imports and the cache, as a multiple of the file's size."""


class Clock(BaseStreamer):
    """Notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def cell(ours: list[float], theirs: list[float]) -> str:
    ratio = statistics.median(mine / peer for mine, peer in zip(ours, theirs, strict=True))
    return CELL.format(ratio=ratio, rate=statistics.median(ours))


def cache_in(output: Any) -> dict[str, Any]:
    return {name: value for name, value in output.items() if isinstance(value, transformers.Cache)}


def loop_over_forward(model: Any) -> float:
    ids, cache, start = torch.tensor([[1]]), {}, time.perf_counter()
    for _ in range(NEW_TOKENS):
        output = model(ids, use_cache=True, **cache)
        ids, cache = output.logits[:, -1:].argmax(-1), cache_in(output)
    return NEW_TOKENS / (time.perf_counter() - start)


def recorded(model: Any, **options: Any) -> float:
    generate(model, SHORT, **options)  # A hook may have come or gone, so that the step is recorded again.
    return rate(model, DECODING, **options)


def with_a_hook(model: Any) -> float:
    layers = model.base_model.layers
    with layers[len(layers) // 2].register_forward_hook(lambda module, inputs, output: None):
        return recorded(model)


@torch.no_grad()
def measure(path: Path, model_class: type, options: argparse.Namespace) -> list[list[str]]:
    """Receiving `model_class` imports it, so that its code counts among the imports."""
    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()
    with path.open("rb") as file:  # into the page cache, so that the first call does not time the disk
        while file.read(1 << 20):
            pass
    after_imports, peer = memory("VmRSS"), Peer(options.llama_bench, path, options.threads)
    model = from_pretrained(path, model_class=model_class)
    first, later = (seconds(partial(generate, model, SHORT)) for _ in range(2))
    (cache,) = cache_in(generate(model, DECODING, return_dict_in_generate=True)).values()
    held = (memory("VmHWM") - after_imports - cache_bytes(cache)) / path.stat().st_size

    rates: dict[str, Callable[[], float]] = {
        "sampled": partial(recorded, model),
        "greedy": partial(recorded, model, do_sample=False),
        "hooked": partial(with_a_hook, model),
        "eager": partial(rate, model, DECODING, disable_compile=True),
        "loop": partial(loop_over_forward, model),
        "prompt": partial(rate, model, READING),
    }
    cells = {}
    for test in (DECODING, READING):
        if names := [name for name in options.columns if (name == "prompt") == (test == READING)]:
            figures = take_turns(test, [rates[name] for name in names], peer, options.turns)
            cells |= {name: CELL.format(**found) for name, found in zip(names, figures, strict=True)}
    rows = [[path.stem, *map(cells.get, options.columns), f"{first - later:+.1f} s", f"{held:.2f}"]]
    return rows + ([long_row(model, peer, options)] if path in options.long else [])


def long_row(model: Any, peer: Peer, options: argparse.Namespace) -> list[str]:
    reading, decoding, their_reading, their_decoding = [], [], [], []
    for _ in range(options.turns):
        their_reading.append(peer.rate(Test(prompt=LONG), repeats=1, like=READING))
        generate(model, Test(prompt=LONG, generate=NEW_TOKENS), streamer=(clock := Clock()))
        reading.append(LONG / (clock.times[1] - clock.times[0]))
        decoding.append((NEW_TOKENS - 1) / (clock.times[-1] - clock.times[1]))
        their_decoding.append(peer.rate(Test(generate=NEW_TOKENS, depth=LONG), repeats=1, like=DECODING))
    cells = {"prompt": cell(reading, their_reading), "sampled": cell(decoding, their_decoding)}
    return [f"The same, {LONG:,} tokens", *(cells.get(name, "") for name in options.columns), "", ""]


def cache_bytes(cache: Any) -> int:
    held = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    for name in ("recurrent_states", "conv_states"):
        held += [state for layer in cache.layers for state in getattr(layer, name, {}).values()]
    return sum(tensor.untyped_storage().nbytes() for tensor in held if tensor is not None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument(
        "--long", type=Path, action="append", default=[], help=f"one of them, to run on {LONG} tokens too"
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="default: %(default)s")
    parser.add_argument("--turns", type=int, default=5, help="of each program; default: %(default)s")
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=COLUMNS)
    options = parser.parse_args()
    if options.long and not {"sampled", "prompt"} <= set(options.columns):
        parser.error("--long needs the columns sampled and prompt")
    for path in (options.llama_bench, *options.models):
        if not path.is_file():
            parser.error(f"no such file: {path}")

    transformers.logging.disable_progress_bar()
    print(f"{describe_backend('cpu')}, {options.threads} threads. Our speed over llama.cpp's, and our tokens/s.")
    print(LEGEND, end="\n\n")
    header = "Model", *options.columns, "First call", "Memory"
    print("|", " | ".join(header), "|\n|---|" + "--:|" * (len(header) - 1))
    for path in options.models:  # each in a fresh process, so that the first call and the memory are its own
        for row in in_fresh_process(measure, path, type(from_pretrained(path)), options):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
