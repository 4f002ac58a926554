"""Our calibrated files beside those of llama-imatrix and llama-quantize, given the same text. llama.cpp runs both.

    python benchmarks/calibration.py path/to/llama.cpp/bin checkpoint folder Q4_0:max IQ4_XS:high size-of-Q4_K_M:max

The folder keeps every step, and `results.json`, so a run goes on where the last one stopped. Only the first of our
files pays for the statistics. The text is Python's language reference, as `pydoc` holds it: the start calibrates and
the end is scored. So is the GPL, version 3, as a text of another kind.

An effort such as `max-rotate` writes a rotated file, with statistics of its own.
In place of an effort, `auto-round-N` runs Intel's auto-round, if it is installed, with N steps for each layer.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import psutil

CHUNKS = 8  # of 512 tokens, the second half of which are scored


def run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise SystemExit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def convert(*arguments: object) -> dict[str, float]:
    """Returns the time, and the peak of the memory that no file backs."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "torch_gguf", "convert", *map(str, arguments)], stdout=sys.stderr)
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit("the conversion failed")
    return {"seconds": round(time.perf_counter() - start), "peak MB": round(peak / 1e6)}


def auto_round(checkpoint: str, text: Path, preset: str, steps: int, path: Path) -> dict[str, float]:
    """Each step takes one chunk, since its usual eight of 2,048 tokens would take days on a CPU."""
    from auto_round import AutoRound
    from transformers import AutoTokenizer

    start, ids = (
        time.perf_counter(),
        AutoTokenizer.from_pretrained(checkpoint)(text.read_text("utf-8"), return_tensors="pt"),
    )
    chunks = [chunk for chunk in ids["input_ids"].split(512, 1) if chunk.numel() == 512]
    data = {"dataset": chunks, "nsamples": len(chunks), "seqlen": 512, "batch_size": 1}
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        peer = AutoRound(checkpoint, scheme=f"GGUF:{preset}", iters=steps, amp=False, model_dtype="float32", **data)
        peer.quantize_and_save(folder, format=f"gguf:{preset.lower()}")
        next(Path(folder).rglob("*.gguf")).rename(path)
    return {"seconds": round(time.perf_counter() - start)}


class Bench:
    def __init__(self, programs: Path, checkpoint: str, folder: Path, other: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.programs, self.checkpoint, self.folder = programs, checkpoint, folder
        self.dense, self.calibration = folder / "dense.gguf", folder / "calibration.txt"
        self.texts = {"like": folder / "like.txt", "other": other}
        reference = "\n\n".join(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))
        self.calibration.write_text(reference[:200_000], "utf-8")
        self.texts["like"].write_text(reference[-60_000:], "utf-8")
        if not self.dense.exists():
            convert(checkpoint, self.dense, "--preset", "F16")
        self.saved = folder / "results.json"
        self.results = json.loads(self.saved.read_bytes()) if self.saved.exists() else {}

    def score(self, name: str, path: Path, **more: float) -> None:
        row = {"MB": path.stat().st_size / 1e6, **more}
        for kind, text in self.texts.items():
            options = ["-c", 512, "--chunks", CHUNKS, "--kl-divergence-base", logits := self.folder / f"{kind}.logits"]
            if not logits.exists():
                run(self.programs / "llama-perplexity", "-m", self.dense, "-f", text, *options)
            report = run(self.programs / "llama-perplexity", "-m", path, "--kl-divergence", *options)
            row[kind] = float(re.findall(r"Mean +KLD: +([\d.]+)", report)[0])
        self.results[name] = row
        self.saved.write_text(json.dumps(self.results, indent=1))

    def theirs(self, preset: str) -> dict[str, float]:
        if (name := f"llama.cpp {preset}") not in self.results:
            if not (importance := self.folder / "imatrix.gguf").exists():
                options = ["-f", self.calibration, "-c", 512, "--no-ppl", "--output-frequency", 1000]
                run(self.programs / "llama-imatrix", "-m", self.dense, "-o", importance, *options)
            path = self.folder / f"theirs-{preset}.gguf"
            run(self.programs / "llama-quantize", "--imatrix", importance, self.dense, path, preset)
            self.score(name, path)
        return self.results[name]

    def ours(self, target: str, effort: str, size: int) -> dict[str, float]:
        name, path = f"{effort} {target}", self.folder / f"{effort}-{target}.gguf"
        if name not in self.results and effort.startswith("auto-round-"):
            steps = int(effort.rpartition("-")[2])
            self.score(name, path, **auto_round(self.checkpoint, self.calibration, target, steps, path))
        elif name not in self.results:
            options = ["--size", size] if target.startswith("size-of-") else ["--preset", target]
            effort, rotated, _ = effort.partition("-rotate")
            options += ["--calibration", self.calibration, "--effort", effort, *["--rotate"] * bool(rotated)]
            options += [] if effort == "quick" else ["--statistics", self.folder / f"statistics{rotated}"]
            self.score(name, path, **convert(self.checkpoint, path, *options))
        return self.results[name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path)
    parser.add_argument("checkpoint")
    parser.add_argument("folder", type=Path)
    parser.add_argument("files", nargs="+", metavar="PRESET[:EFFORT]", help="with no effort, only llama.cpp's")
    parser.add_argument("--other", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    options = parser.parse_args()
    bench = Bench(options.programs, options.checkpoint, options.folder, options.other)

    print("| File | Effort | MB | llama.cpp's | KL, like text | Ratio | KL, other text | Ratio | Seconds | Peak MB |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for file in options.files:
        target, _, effort = file.partition(":")
        theirs = bench.theirs(target.removeprefix("size-of-"))
        ours = bench.ours(target, effort, round(theirs["MB"] * 1e6)) if effort else theirs
        errors = " | ".join(f"{ours[kind]:.4f} | {ours[kind] / theirs[kind]:.2f}" for kind in bench.texts)
        costs = " | ".join(str(ours.get(name, "")) for name in ("seconds", "peak MB"))
        print(f"| {target} | {effort} | {ours['MB']:.2f} | {theirs['MB']:.2f} | {errors} | {costs} |", flush=True)


if __name__ == "__main__":
    main()
