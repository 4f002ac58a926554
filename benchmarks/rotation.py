"""What the Hadamard transforms of a rotated file add to a decoding step, and to a prompt.

    python benchmarks/rotation.py model.gguf [model.gguf ...]

Each model gets a twin with the same blocks and the keys of a rotated file. The twin computes nonsense, with exactly
the work of a real one. The two take turns, and each figure is the median of the turns' ratios.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import torch_gguf as tg
from torch_gguf.hf.export.rotating import new_rotation

PROMPT = 256


def rotated_twin(path: Path, folder: Path) -> Path:
    tensors, metadata = tg.load_file(path), tg.GGUFFile(path).metadata
    tg.save_file(tensors, twin := folder / "twin.gguf", metadata | new_rotation(metadata, tensors).keys())
    return twin


def decode(model: Any, tokens: int) -> None:
    ids = torch.ones(1, 1, dtype=torch.long, device=model.device)
    model.generate(ids, attention_mask=ids, max_new_tokens=tokens, eos_token_id=None, do_sample=False).cpu()


@torch.no_grad()
def read_prompt(model: Any) -> None:
    model(torch.arange(PROMPT, device=model.device)[None], logits_to_keep=1).logits.cpu()


def added(work: Callable[[Any], None], models: list[Any], turns: int, clock: Callable[[], float]) -> str:
    def seconds(model: Any) -> float:
        start = clock()
        work(model)
        return clock() - start

    times = [[seconds(model) for model in models] for _ in range(turns + 1)][1:]  # The first turn warms up.
    return f"{statistics.median(rotated / plain - 1 for plain, rotated in times):+.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=128, help="to decode in each turn")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter

    print("| Model | Block | Decoding | Prompt |\n|---|--:|--:|--:|")
    for path in options.models:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            paths = path, rotated_twin(path, Path(folder))
            models = [tg.from_pretrained(each, device_map=options.device) for each in paths]
            works = functools.partial(decode, tokens=options.tokens), read_prompt
            shares = " | ".join(added(work, models, options.turns, clock) for work in works)
            block = tg.GGUFFile(paths[1]).metadata["prism.hadamard.block_size"]
            print(f"| {path.stem} | {block} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
