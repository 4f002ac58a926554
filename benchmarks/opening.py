"""The time and memory of opening a file: a usual one, one with ten times the tensors and tokens, and damaged ones.

python benchmarks/opening.py

Each call runs in a forked process that may allocate 4 GB more than it starts with. Last, one process loads and frees
the usual model 100 times. It needs Linux.
"""

import functools
import gc
import itertools
import os
import resource
import string
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from measuring import in_fresh_process, memory

import torch_gguf as tg

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.raw_files import DAMAGED, key, raw

LAYERS, TOKENS = 32, 128_256  # as in Llama 3 8B
WIDTH = 32
ALLOWANCE = 4 << 30
READERS = (tg.GGUFFile, tg.load_file, tg.from_pretrained, tg.load_tokenizer)


def write_model(path: Path, layers: int, tokens: int, without: str = "", **keys: int) -> Path:
    """A narrow Llama: the weights are not read, so their size plays no part."""

    def matrix(rows: int = WIDTH) -> torch.Tensor:
        return tg.GGUFTensor.from_blocks(torch.zeros(rows, 34, dtype=torch.uint8), "Q8_0")

    parts = {name: matrix() for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")}
    parts |= dict.fromkeys(("attn_norm", "ffn_norm"), torch.ones(WIDTH))
    tensors = {f"blk.{layer}.{name}.weight": tensor for layer in range(layers) for name, tensor in parts.items()}
    tensors |= {"token_embd.weight": matrix(tokens), "output_norm.weight": torch.ones(WIDTH)}
    tensors.pop(without, None)
    spellings = (map("".join, itertools.product(string.ascii_lowercase, repeat=n)) for n in itertools.count(1))
    words = list(itertools.islice(itertools.chain.from_iterable(spellings), tokens))
    merges = [f"{word[:cut]} {word[cut:]}" for word in words for cut in range(1, min(len(word), 3))]
    vocabulary = {"model": "gpt2", "pre": "llama-bpe", "tokens": words, "token_type": [1] * tokens, "merges": merges}
    settings = {"block_count": layers, "context_length": 8192, "embedding_length": WIDTH, "feed_forward_length": WIDTH}
    settings |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-5, **keys}
    metadata = {f"llama.{name}": value for name, value in settings.items()}
    metadata |= {f"tokenizer.ggml.{name}": value for name, value in vocabulary.items()}
    tg.save_file(tensors, path, {"general.architecture": "llama"} | metadata)
    return path


def capped(read: Callable, path: Path) -> tuple[float, float, bool]:
    """Seconds, megabytes at the peak, and whether the file was refused."""
    resource.setrlimit(resource.RLIMIT_DATA, (memory("VmData") + ALLOWANCE,) * 2)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start, refused = memory("VmRSS"), time.perf_counter(), False
    try:
        read(path)
    except tg.GGUFError:
        refused = True
    return time.perf_counter() - start, (memory("VmHWM") - before) / 1e6, refused


def forked(function: Callable, *arguments: object, **named: object) -> object:
    return in_fresh_process(functools.partial(function, *arguments, **named), start="fork")


def cost(read: Callable, path: Path, refused: bool = False) -> tuple[float, float]:
    seconds, megabytes, was_refused = min(forked(capped, read, path) for _ in range(3))
    if was_refused != refused:
        raise SystemExit(f"{read.__name__} {'refused' if was_refused else 'accepted'} {path}")
    return seconds, megabytes


def cell(seconds: float, megabytes: float) -> str:
    return f"{seconds:.2f} s, {megabytes:,.0f} MB"


def report_growth(folder: Path) -> None:
    paths = [forked(write_model, folder / f"{scale}.gguf", scale * LAYERS, scale * TOKENS) for scale in (1, 10)]
    print("| Call | Usual | Ten times |\n|---|--:|--:|")
    for read in READERS:
        print(f"| `{read.__name__}` | {' | '.join(cell(*cost(read, path)) for path in paths)} |", flush=True)


def report_refusals(folder: Path) -> None:
    def written(data: bytes, size: int = 0) -> Path:
        (path := folder / f"{len(os.listdir(folder))}.gguf").write_bytes(data)
        os.truncate(path, size or len(data))
        return path

    def model(name: str, **changes: object) -> Path:
        return forked(write_model, folder / f"{name}.gguf", LAYERS, TOKENS, **changes)

    whole = model("whole").read_bytes()
    cases = {
        f"The worst of {len(DAMAGED)} damaged headers": [written(data) for data in DAMAGED.values()],
        "The usual file, cut in its header or its data": [written(whole[:size]) for size in (4_000_000, -1000)],
        "It with 10^8 layers, another width or a tensor missing": [
            model("layers", block_count=10**8),
            model("width", embedding_length=64),
            model("missing", without="blk.9.ffn_up.weight"),
        ],
        "A 1 GB file with an array of 2^24 strings or floats, and a fault after it": [
            written(raw([key(b"a", 9, struct.pack("<IQ", element, 2**24))], counts=(0, 3)), 2**30) for element in (8, 6)
        ],
    }
    print("\n| File | `from_pretrained` refuses it in |\n|---|--:|")
    for name, paths in cases.items():
        costs = [cost(tg.from_pretrained, path, refused=True) for path in paths]
        print(f"| {name} | {cell(*map(max, zip(*costs, strict=True)))} |", flush=True)


def report_leaks(path: Path) -> None:
    print("\n| Loads and frees | Memory, MB | Open files |\n|--:|--:|--:|")
    for count in range(1, 101):
        tg.from_pretrained(path).generate(**tg.load_tokenizer(path)("abc", return_tensors="pt"), max_new_tokens=1)
        gc.collect()
        if count in (1, 10, 50, 100):
            print(f"| {count} | {memory('VmRSS') / 1e6:,.0f} | {len(os.listdir('/proc/self/fd'))} |", flush=True)


def main() -> None:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # a forked process cannot use its parent's threads
    with tempfile.TemporaryDirectory() as name:
        for read in READERS:  # so that no import is timed
            read(write_model(Path(name, "small.gguf"), 1, 100))
        report_growth(Path(name))
        report_refusals(Path(name))
        report_leaks(Path(name, "1.gguf"))


if __name__ == "__main__":
    main()
