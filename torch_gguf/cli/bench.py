"""Time a model's prompt and decoding, and with --llama-bench those of llama.cpp beside them."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from operator import truediv
from pathlib import Path
from typing import Any

import psutil
import torch

from torch_gguf.cli.arguments import add_model_arguments, load_model, number
from torch_gguf.cli.info import device_name
from torch_gguf.cli.llama_bench import Peer, Test
from torch_gguf.ops import describe_backend

# What model cards commonly ask for.
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.05}
_GPU_WARM_UPS = 4  # A prompt runs eagerly, is recorded, is replayed, and is then captured as a graph.
_PROBE_BYTES = 1 << 29  # more than any cache holds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--prompt", type=number(int, 1), default=512, metavar="N", help="tokens to read; default: %(default)s")
    add("--tokens", type=number(int, 1), default=128, metavar="N", help="tokens to decode; default: %(default)s")
    add("--runs", type=number(int, 1), default=3, metavar="N", help="default: %(default)s")
    add("--llama-bench", type=Path, metavar="PATH", help="llama.cpp's program, to take turns with")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(options: argparse.Namespace) -> None:
    # Importing transformers would slow every other command by seconds.
    from torch_gguf.hf.progress import hide_progress_unless_watched
    from torch_gguf.sources.finding import find_file

    if options.llama_bench and not options.llama_bench.is_file():
        raise FileNotFoundError(f"there is no program at {options.llama_bench}")
    hide_progress_unless_watched()
    model = load_model(options)
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"bench times causal models, and this is a {type(model).__name__}")
    device, peer = model.device, None
    if options.llama_bench:
        path = Path(find_file(options.model, None))
        peer = Peer(options.llama_bench, path, torch.get_num_threads(), uses_gpu=device.type != "cpu")
    result: dict[str, Any] = {
        "model": options.model,
        "device": device_name(device),
        "back_end": describe_backend(device),
        "threads": torch.get_num_threads(),
        "prompt": measure(model, Test(prompt=options.prompt), peer, options.runs),
        "decoding": measure(model, Test(generate=options.tokens), peer, options.runs),
        "peak_bytes": _peak_bytes(device),
    }
    result["share_of_bandwidth"] = result["decoding"]["rate"] * _bytes_per_token(model) / _bandwidth(device)
    print(json.dumps(result, indent=2) if options.json else _table(result))


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    work().flatten()[0].item()  # which waits for a GPU
    return time.perf_counter() - start


def generate(model: Any, test: Test, **options: Any) -> Any:
    """Runs a test on random ids. It samples as a model card asks, unless `options` say `do_sample=False`."""
    ids = torch.randint(model.config.get_text_config().vocab_size, (1, test.prompt or 1), device=model.device)
    settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": test.generate or 1, "eos_token_id": None}
    return model.generate(ids, **settings | (SAMPLED if options.get("do_sample", True) else {}) | options)


def rate(model: Any, test: Test, **options: Any) -> float:
    """The tokens per second of one whole call of `generate`."""
    return (test.prompt or test.generate) / _seconds(partial(generate, model, test, **options))


def take_turns(test: Test, ours: Sequence[Callable[[], float]], peer: Peer | None, runs: int) -> list[dict[str, Any]]:
    """Times ours and llama.cpp in turn, as a machine's speed drifts. Returns the median rates and ratios."""
    if peer:
        peer.rate(test)  # which finds its best setting
    turns = [[peer.rate(test, repeats=1) if peer else None, *(each() for each in ours)] for _ in range(runs)]
    theirs, *rates = zip(*turns, strict=True)
    figures = [{"tokens": test.prompt or test.generate, "rate": statistics.median(own)} for own in rates]
    for found, own in zip(figures, rates, strict=True) if peer else ():
        found |= {"llama_cpp": statistics.median(theirs), "ratio": statistics.median(map(truediv, own, theirs))}
    return figures


def measure(model: Any, test: Test, peer: Peer | None, runs: int) -> dict[str, Any]:
    """Times a test, after the runs that compile and record."""
    for _ in range(_GPU_WARM_UPS if model.device.type == "cuda" else 1):
        generate(model, test)
    return take_turns(test, [partial(rate, model, test)], peer, runs)[0]


def _bytes_per_token(model: Any) -> float:
    """The weights that a step reads: only its share of the experts, and the embedding only if that is the head too."""
    config, embedding, total = model.config.get_text_config(), model.get_input_embeddings().weight, 0.0
    for name, weight in model.named_parameters():
        if weight is not embedding or weight is model.get_output_embeddings().weight:
            is_routed = ".experts." in name and weight.dim() == 3 and len(weight)
            total += getattr(weight, "blocks", weight).nbytes * (
                config.num_experts_per_tok / len(weight) if is_routed else 1
            )
    return total


def _bandwidth(device: torch.device) -> float:
    """The bytes per second at which torch sums a large tensor."""
    values = torch.ones(_PROBE_BYTES // 4, dtype=torch.float32, device=device)
    return _PROBE_BYTES / min(_seconds(values.sum) for _ in range(5))


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # torch records no peak there, but its allocator keeps what it has taken.
        return torch.mps.driver_allocated_memory()
    if psutil.WINDOWS:
        return psutil.Process().memory_info().peak_wset  # type: ignore[attr-defined,unused-ignore]
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def _table(result: dict[str, Any]) -> str:
    lines = [f"{result['model']} on {result['device']}: {result['back_end']}, {result['threads']} threads", ""]
    lines += ["| Work | Tokens/s | llama.cpp | Ratio |", "|---|--:|--:|--:|"]
    for name in ("prompt", "decoding"):
        row = result[name]
        theirs = f"{row['llama_cpp']:,.1f} | {row['ratio']:.2f}" if "ratio" in row else "|"
        lines.append(f"| {name.capitalize()}, {row['tokens']:,} tokens | {row['rate']:,.1f} | {theirs} |")
    share, peak = result["share_of_bandwidth"], result["peak_bytes"] / 1e9
    return "\n".join(
        [*lines, "", f"Decoding reads at {share:.0%} of the device's bandwidth. Peak memory: {peak:.2f} GB."]
    )
