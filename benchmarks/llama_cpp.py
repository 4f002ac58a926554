"""llama.cpp's speed at its best settings, for the benchmarks to compare with."""

import json
import subprocess
from pathlib import Path

# The defaults are not always the fastest, and the winner differs from test to test.
_SETTINGS = ("--repack", "0,1", "-fa", "on,off")


def best_rate(
    llama_bench: Path | str, model: Path | str, threads: int, *, prompt: int = 0, generate: int = 0, depth: int = 0
) -> float:
    """Tokens per second in the fastest run of one test: reading `prompt` tokens or decoding `generate` tokens.

    Either starts after `depth` tokens of context. Compare it with our own fastest run, not with a mean.
    """
    if bool(prompt) == bool(generate):
        raise ValueError("give either prompt or generate")
    test = {"-m": model, "-t": threads, "-p": prompt, "-n": generate, "-d": depth, "-r": 3, "-o": "json"}
    command = [str(llama_bench), *_SETTINGS, *(str(word) for option in test.items() for word in option)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return max(rate for setting in json.loads(result.stdout) for rate in setting["samples_ts"])
