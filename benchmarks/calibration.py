"""Scores our calibrated files against those of llama-imatrix and llama-quantize. llama.cpp runs both.

    python benchmarks/calibration.py path/to/llama.cpp/bin checkpoint folder Q4_0:high Q4_0:max-rotate \
        --text prose=wiki.txt --text code=main.cpp

The start of each text is scored, and llama-imatrix measures a later part, so llama.cpp has a file for each kind of
text. We write one file for all kinds, from no text, unless --calibrate-on names a kind.

The folder keeps every step and `results.json`, so a run goes on where the last one stopped. Only the first of our files
pays for the statistics. `size-of-Q4_K_M` in place of a preset uses --size.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

CONTEXT = 512  # tokens in a chunk, the second half of which are scored
SCORED_CHARACTERS = 24_000  # of each text, which nothing is calibrated on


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


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.folder, self.kinds = options, options.folder, [kind for kind, _ in options.text]
        self.folder.mkdir(parents=True, exist_ok=True)
        for kind, path in options.text:
            text = Path(path).read_text("utf-8")
            (self.folder / f"{kind}.scored").write_text(text[:SCORED_CHARACTERS], "utf-8")
            (self.folder / f"{kind}.rest").write_text(text[SCORED_CHARACTERS:], "utf-8")
        self.dense, self.saved = self.folder / "dense.gguf", self.folder / "results.json"
        if not self.dense.exists():
            convert(options.checkpoint, self.dense, "--preset", "F16")
        self.results = json.loads(self.saved.read_bytes()) if self.saved.exists() else {}

    def llama(self, program: str, *arguments: object) -> str:
        return run(self.options.programs / f"llama-{program}", "-c", CONTEXT, "-t", self.options.threads, *arguments)

    def record(self, name: str, values: dict[str, float]) -> None:
        self.results[name] = self.results.get(name, {}) | values
        self.saved.write_text(json.dumps(self.results, indent=1))

    def score(self, name: str, path: Path, kind: str) -> None:
        logits = self.folder / f"{kind}.logits"
        options = ["-b", CONTEXT, "--chunks", self.options.chunks, "--kl-divergence-base", logits]
        if not logits.exists():
            self.llama("perplexity", "-m", self.dense, "-f", self.folder / f"{kind}.scored", *options)
        report = self.llama("perplexity", "-m", path, "--kl-divergence", *options)
        self.record(
            name, {"MB": path.stat().st_size / 1e6, kind: float(re.findall(r"Mean +KLD: +([\d.]+)", report)[0])}
        )

    def unscored(self, name: str) -> list[str]:
        return [kind for kind in self.kinds if kind not in self.results.get(name, {})]

    def theirs(self, preset: str) -> dict[str, float]:
        name, path = f"llama.cpp {preset}", self.folder / "theirs.gguf"
        for kind in self.unscored(name):
            if not (importance := self.folder / f"{kind}.imatrix.gguf").exists():
                options = ["-f", self.folder / f"{kind}.rest", "--chunks", self.options.imatrix_chunks, "--no-ppl"]
                self.llama("imatrix", "-m", self.dense, "-o", importance, *options)
            arguments = ["--imatrix", importance, self.dense, path, preset, self.options.threads]
            run(self.options.programs / "llama-quantize", *arguments)
            self.score(name, path, kind)
        return self.results[name]

    def ours(self, target: str, effort: str, size: int) -> dict[str, float]:
        given = self.options.calibrate_on
        name = f"{effort} {target}{f' on {given}' if given else ''}"
        if not (path := self.folder / f"{name}.gguf").exists():
            options = ["--size", size] if target.startswith("size-of-") else ["--preset", target]
            effort, rotated, _ = effort.partition("-rotate")
            options += ["--effort", effort, *["--rotate"] * bool(rotated)]
            options += ["--calibration", self.folder / f"{given}.rest"] if given else []
            options += [] if effort == "quick" else ["--statistics", self.folder / f"statistics{rotated}{given or ''}"]
            self.record(name, convert(self.options.checkpoint, path, *options))
        for kind in self.unscored(name):
            self.score(name, path, kind)
        return self.results[name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path)
    parser.add_argument("checkpoint")
    parser.add_argument("folder", type=Path)
    parser.add_argument("files", nargs="+", metavar="PRESET[:EFFORT]", help="with no effort, only llama.cpp's")
    parser.add_argument("--text", action="append", required=True, type=lambda t: t.split("=", 1), metavar="KIND=FILE")
    parser.add_argument("--calibrate-on", metavar="KIND", help="gives our files the rest of that text too")
    parser.add_argument("--chunks", type=int, default=4, help="that are scored of each text")
    parser.add_argument("--imatrix-chunks", type=int, default=8)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(), help="of llama.cpp")
    bench = Bench(options := parser.parse_args())

    print(f"| File | Effort | MB | llama.cpp's | {' | '.join(bench.kinds)} | Seconds | Peak MB |")
    print(f"|---|---|{'--:|' * (4 + len(bench.kinds))}")
    for file in options.files:
        target, _, effort = file.partition(":")
        theirs = bench.theirs(target.removeprefix("size-of-"))
        ours = bench.ours(target, effort, round(theirs["MB"] * 1e6)) if effort else theirs
        errors = " | ".join(f"{ours[kind]:.4f} ({ours[kind] / theirs[kind]:.2f})" for kind in bench.kinds)
        costs = " | ".join(str(ours.get(name, "")) for name in ("seconds", "peak MB"))
        print(f"| {target} | {effort} | {ours['MB']:.2f} | {theirs['MB']:.2f} | {errors} | {costs} |", flush=True)


if __name__ == "__main__":
    main()
