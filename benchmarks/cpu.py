"""Whole models on the CPU: our rates beside llama.cpp's best, and beside the limits of the processor.

    python benchmarks/cpu.py path/to/llama-bench model.gguf [model.gguf ...]

Needs Linux, and a C compiler with OpenMP. The two programs take turns, since a machine's speed drifts, and each rate is
that of the fastest run.
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from llama_cpp import best_rate
from measuring import in_fresh_process, memory, seconds
from transformers.generation import BaseStreamer

from torch_gguf import compile, from_pretrained
from torch_gguf.ops import describe_backend

NEW_TOKENS, PROMPT, DEPTH, BATCH, REPEATS = 64, 512, 2048, 8, 3


class PeerTest(NamedTuple):
    prompt: int = 0
    generate: int = 0
    depth: int = 0


class Work(NamedTuple):
    name: str
    peer: PeerTest  # the same work, for llama-bench
    tokens_per_pass: int  # over the weights


EAGER = Work(f"eager `generate`, {NEW_TOKENS} tokens", PeerTest(generate=NEW_TOKENS), 1)
COMPILED = Work(f"compiled `generate`, {NEW_TOKENS} tokens", PeerTest(generate=NEW_TOKENS), 1)
DEEP = Work(f"compiled, after {DEPTH:,} tokens", PeerTest(generate=NEW_TOKENS, depth=DEPTH), 1)
# llama-bench has no batches. A prompt of as many tokens does the same products, but for the head's.
BATCHED = Work(f"compiled, batch of {BATCH}", PeerTest(prompt=BATCH), BATCH)
READING = Work(f"one forward over {PROMPT} tokens", PeerTest(prompt=PROMPT), PROMPT)


class Measured(NamedTuple):
    rates: dict[str, float]
    load_seconds: float
    peak_bytes: int
    first_compiled_seconds: float
    bytes_per_pass: float
    layer_weights: float


class Clock(BaseStreamer):
    """Notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@torch.no_grad()
def measure(path: Path, threads: int, compiler_cache: str) -> Measured:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = compiler_cache
    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    after_imports, start = memory("VmRSS"), time.perf_counter()
    model = from_pretrained(path)
    load_seconds = time.perf_counter() - start

    def ids(batch: int, length: int) -> torch.Tensor:
        return torch.randint(model.config.vocab_size, (batch, length))

    def generate(batch: int = 1, length: int = 1, **options: Any) -> None:
        prompt = ids(batch, length)
        mask = torch.ones_like(prompt)
        model.generate(prompt, attention_mask=mask, max_new_tokens=NEW_TOKENS, eos_token_id=None, **options)

    def rate(tokens: int, function: Callable[[], Any]) -> float:
        return tokens / min(seconds(function) for _ in range(REPEATS))

    def deep_rate() -> float:
        generate(length=DEPTH, streamer=(clock := Clock()))
        return (NEW_TOKENS - 1) / (clock.times[-1] - clock.times[1])

    rates = {EAGER.name: rate(NEW_TOKENS, generate)}
    peak_bytes = memory("VmHWM") - after_imports
    rates[READING.name] = rate(PROMPT, lambda: model(ids(1, PROMPT), logits_to_keep=1))
    compile(model)
    first_compiled_seconds = seconds(generate)
    rates[COMPILED.name] = rate(NEW_TOKENS, generate)
    rates[DEEP.name] = max(deep_rate() for _ in range(REPEATS))
    rates[BATCHED.name] = rate(BATCH * NEW_TOKENS, lambda: generate(batch=BATCH))

    # One token meets only its own experts. A batch reads more of them, so its share of the bandwidth is understated.
    layers = [
        (weight, model.config.num_experts_per_tok / len(weight) if weight.dim() == 3 else 1)
        for weight in model.base_model.layers.parameters()
    ]
    bytes_per_pass = sum(weight.nbytes * used for weight, used in layers) + model.get_output_embeddings().weight.nbytes
    layer_weights = sum(weight.numel() * used for weight, used in layers)
    return Measured(rates, load_seconds, peak_bytes, first_compiled_seconds, bytes_per_pass, layer_weights)


def processor_limits(threads: int) -> list[float]:
    """Bytes read per second, and int8 operations per second."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("cpu_limits.c"), Path(folder, "cpu_limits")
        subprocess.run(["cc", "-O3", "-march=native", "-fopenmp", source, "-o", program], check=True)
        output = subprocess.check_output([program], env=os.environ | {"OMP_NUM_THREADS": str(threads)})
    return [float(word) for word in output.split()]


def report(llama_bench: Path, path: Path, threads: int, rounds: int) -> None:
    works = COMPILED, EAGER, READING, DEEP, BATCHED
    tests = dict.fromkeys(work.peer for work in works)
    ours, theirs, limits = [], [], []
    with tempfile.TemporaryDirectory() as compiler_cache:
        for _ in range(rounds):
            limits.append(processor_limits(threads))
            # A fresh process, so that the load time and the memory are the model's own.
            ours.append(in_fresh_process(measure, path, threads, compiler_cache))
            theirs.append({test: best_rate(llama_bench, path, threads, **test._asdict()) for test in tests})

    bandwidth, peak = map(max, zip(*limits, strict=True))
    size, held = path.stat().st_size, max(run.peak_bytes for run in ours)
    print(
        f"\n{path.name}, {size / 1e6:,.0f} MB, on {describe_backend('cpu')} and {threads} threads\n"
        f"The threads read {bandwidth / 1e9:.1f} GB/s and reach {peak / 1e12:.2f} int8 TOP/s.\n"
        f"Loading takes at most {max(run.load_seconds for run in ours):.2f} s.\n"
        f"Eager `generate` holds {held / 1e6:,.0f} MB, {held / size:.2f} times the file.\n"
        "The first compiled `generate` of each process, from an empty cache on, takes "
        f"{', '.join(f'{run.first_compiled_seconds:.1f}' for run in ours)} s.\n\n"
        "| Work | torch_gguf, tokens/s | llama.cpp, tokens/s | Ratio | Of bandwidth | Of int8 peak |\n"
        "|---|--:|--:|--:|--:|--:|"
    )
    for work in works:
        rate, peer = max(run.rates[work.name] for run in ours), max(run[work.peer] for run in theirs)
        read, multiplied = rate / work.tokens_per_pass * ours[0].bytes_per_pass, rate * 2 * ours[0].layer_weights
        shares = f"{read / bandwidth:.0%} | {multiplied / peak:.0%}"
        print(f"| {work.name} | {rate:.1f} | {peer:.1f} | {rate / peer:.2f} | {shares} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each program; default: %(default)s")
    options = parser.parse_args()
    for path in (options.llama_bench, *options.models):
        if not path.is_file():
            parser.error(f"no such file: {path}")

    for path in options.models:
        report(options.llama_bench.resolve(), path, options.threads, options.rounds)


if __name__ == "__main__":
    main()
