"""How long `torch-gguf generate` takes to its first token, beside importing torch and the model's class.

python benchmarks/start_up.py path/to/llama-completion model.gguf
"""

import argparse
import subprocess
import sys
import time

import torch_gguf

PROMPT, TOKENS, TURNS = "Explain at length why the sky is blue.", "64", 3


def timed(*command: object) -> tuple[float, float]:
    """Seconds until the first output, and until the exit."""
    start = time.perf_counter()
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **pipes) as process:
        process.stdout.read(1)
        first = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise SystemExit(f"{command[:4]} failed")
    return first, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_completion")
    parser.add_argument("model")
    options = parser.parse_args()
    name = type(torch_gguf.from_pretrained(options.model)).__name__
    theirs = ["-m", options.model, "-p", PROMPT, "-n", TOKENS, "--temp", 0, "-st", "--no-display-prompt"]
    commands = {
        f"Importing torch and `{name}`": [
            sys.executable,
            "-uc",
            f"import torch; from transformers import {name}; print()",
        ],
        "`torch-gguf generate`": [sys.executable, "-m", "torch_gguf", "generate", options.model, PROMPT, "-n", TOKENS],
        "`llama-completion`": [options.llama_completion, *theirs],
    }
    turns = [[timed(*command) for command in commands.values()] for _ in range(TURNS)]
    print("| | First output, s | Exit, s |\n|---|--:|--:|")
    for label, runs in zip(commands, zip(*turns, strict=True), strict=True):
        print(f"| {label} | {min(first for first, _ in runs):.1f} | {min(last for _, last in runs):.1f} |")


if __name__ == "__main__":
    main()
