"""What batches and drafts gain. Each figure is the median of ratios between short runs that take turns.

python benchmarks/serving.py clients model.gguf --batched-bench PATH   eight clients through HTTP, against llama.cpp
python benchmarks/serving.py widths model.gguf                         a step of several tokens, in steps of one
python benchmarks/serving.py drafts model.gguf                         `--draft auto` against `none`, on a chat model
"""

import argparse
import contextlib
import functools
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from measuring import seconds

import torch_gguf as tg
from torch_gguf.chat.choosing import Sampling
from torch_gguf.chat.engine import Engine
from torch_gguf.chat.job import Request
from torch_gguf.hf.decoding.batch import Batch, Runner
from torch_gguf.hf.loading.drafts import runner_with_drafts
from torch_gguf.hf.tokenizer.prompting import encode_prompt

CLIENTS, PROMPT, TOKENS = 8, 16, 64
PASSAGE = (
    "The harbour was built in three stages. First the fishermen piled stones along the reef, so that their boats could "
    "lie there through the winter. A century later the town raised a wall on those stones, and set a lamp at its end. "
    "The last stage came with the railway, when the basin was dredged and two cranes were brought from the capital. "
    "Today the cranes stand idle, and children dive from the wall. The lamp is still lit every evening by the same "
    "family that lit it first, although no ship has needed it for many years, and nobody has ever asked them to stop."
)
TASKS = {
    "copying": [f"{PASSAGE}\n\n{PASSAGE}\n\n{PASSAGE[:40]}"],  # without the chat template
    "copying with changes": [f"Repeat this text exactly, word for word:\n\n{PASSAGE}"],
    "free text": ["Why is the sky blue?", "Write a story about a lighthouse.", "How do I bake bread?"],
}


def with_tokenizer(model: Path, folder: Path) -> Path:
    """A timing model has none, so a copy gets one whose tokens are numbers."""
    metadata, tensors = tg.GGUFFile(model).metadata, tg.load_file(model)
    if metadata.get("tokenizer.ggml.model", "none") != "none":
        return model
    size = len(tensors["token_embd.weight"])
    tokens = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *map("<{}>".format, range(259, size)),
    ]
    keys = {
        "model": "llama",
        "tokens": tokens,
        "scores": [0.0] * size,
        "token_type": [2, 3, 3, *[6] * 256, *[1] * (size - 259)],
    }
    tg.save_file(
        tensors, folder / model.name, metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    )
    return folder / model.name


@contextlib.contextmanager
def server(model: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch_gguf", "serve", str(model), "--port", str(port), "--draft", "none"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            if not any(line.startswith("serving") for line in process.stderr):
                raise RuntimeError("the server did not start")
            yield f"http://127.0.0.1:{port}/v1/completions"
        finally:
            process.terminate()


def clients(options: argparse.Namespace) -> None:
    """Both count the prompts' tokens and the answers', over the whole time."""
    folder = tempfile.TemporaryDirectory()
    model = with_tokenizer(options.model, Path(folder.name))
    ends = tg.from_pretrained(model).generation_config.eos_token_id or []
    never_ends = dict.fromkeys([ends] if isinstance(ends, int) else ends, -100)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(url: str) -> int:
        body = {"prompt": random.sample(range(100, 400), PROMPT), "max_tokens": TOKENS, "logit_bias": never_ends}
        with opener.open(url, json.dumps(body).encode()) as response:
            return json.load(response)["usage"]["total_tokens"]

    def theirs(repack: str) -> float:
        sizes = ["-npp", PROMPT, "-ntg", TOKENS, "-npl", CLIENTS, "-c", 1024, "-t", torch.get_num_threads(), repack]
        command = [options.batched_bench, "-m", options.model, *sizes, "--output-format", "jsonl"]
        lines = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
        return next(json.loads(line)["speed"] for line in lines.splitlines() if line.startswith("{"))

    with folder, server(model) as url, ThreadPoolExecutor(CLIENTS) as pool:

        def ours() -> float:
            counts: list[int] = []
            elapsed = seconds(lambda: counts.extend(pool.map(ask, [url] * CLIENTS)))
            return sum(counts) / elapsed

        ours()
        best = max(("--repack", "--no-repack"), key=theirs)
        pairs = [(ours(), theirs(best)) for _ in range(options.runs)]
    rates = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(a / b for a, b in pairs)
    print("{} clients: {:.1f} tokens/s, llama.cpp {:.1f} with {}: {:.2f} times".format(CLIENTS, *rates, best, ratio))


@torch.no_grad()
def widths(options: argparse.Namespace) -> None:
    runner = Runner(tg.from_pretrained(options.model), replays=True)
    runner.prefill(row := runner.new_row(), list(range(100, 164)))
    batch, ratios = Batch(runner, [row]), {2: [], 4: [], 8: []}

    def step(width: int) -> float:
        batch.mark()
        elapsed = seconds(lambda: batch.step([[100] * width]))
        batch.roll_back(64)
        return elapsed

    for _ in range(2 + 5 * options.runs):
        for width, own in ratios.items():
            own.append(step(width) / step(1))
    for width, own in ratios.items():
        print(f"{width} tokens: {statistics.median(own[2:]):.2f} steps")


def drafts(options: argparse.Namespace) -> None:
    """A first answer records its steps, as a command's only answer does. A server's later ones find them recorded."""
    model, tokenizer = tg.from_pretrained(options.model), tg.load_tokenizer(options.model)

    def engine(draft: str) -> Engine:
        runner, drafting = runner_with_drafts(model, str(options.model), draft, "fast", replays=True)
        return Engine(runner, tokenizer, drafting=drafting)

    def gain(prompts: list, engine_for) -> float:
        jobs = {
            draft: [engine_for(draft).answer(Request(each, Sampling(), 200), len) for each in prompts]
            for draft in ("none", "auto")
        }
        if [job.ids for job in jobs["none"]] != [job.ids for job in jobs["auto"]]:
            raise RuntimeError("the drafts changed the text")
        plain, drafted = (sum(job.times[-1] - job.times[1] for job in own) for own in jobs.values())
        return plain / drafted

    kept = functools.cache(engine)
    for name, texts in TASKS.items():
        prompts = [encode_prompt(tokenizer, text, None, raw=name == "copying") for text in texts]
        gain(prompts, kept)
        first, later = (statistics.median(gain(prompts, each) for _ in range(options.runs)) for each in (engine, kept))
        print(f"{name}: {first:.2f} times as fast in a first answer, and {later:.2f} in later ones")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = {part.__name__: part for part in (clients, widths, drafts)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("model", type=Path)
    parser.add_argument("--batched-bench", type=Path, default="llama-batched-bench")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
