"""llama.cpp's speed at its best settings, to compare ours with."""

import json
import subprocess
from pathlib import Path
from typing import Any, NamedTuple


class Test(NamedTuple):
    """Reading `prompt` tokens, or decoding `generate` tokens after `depth` tokens of context."""

    prompt: int = 0
    generate: int = 0
    depth: int = 0


class Peer:
    """llama-bench on one model. Its defaults are not always the fastest, and the winner differs from test to test."""

    def __init__(self, llama_bench: Path, model: Path, threads: int, uses_gpu: bool = False) -> None:
        self._command = [llama_bench.resolve(), "-m", model, "-t", threads, "-o", "json"]
        self._command += [] if uses_gpu else ["-dev", "none"]  # A build for a GPU would take it by default.
        self._repacks = "1" if uses_gpu else "0,1"  # Only the CPU repacks.
        self._best: dict[Test, tuple[Any, Any]] = {}

    def rate(self, test: Test, repeats: int = 2, like: Test | None = None) -> float:
        """Tokens per second in the fastest of `repeats` runs. Compare it with our own fastest of as many.

        The first call tries every setting once, and later ones only the winner. A long test tries only those that
        repack as the winner of the shorter test `like` does.
        """
        if test in self._best:
            return max(self._run(test, *self._best[test], "-r", repeats).values())
        options = ["--no-warmup"] if like else []
        rates = self._run(test, self._best[like][0] if like else self._repacks, "on,off", "-r", 1, *options)
        self._best[test] = max(rates, key=rates.__getitem__)
        return max(rates.values())

    def _run(self, test: Test, repack: Any, attention: Any, *options: Any) -> dict[tuple[Any, Any], float]:
        sizes = ["-p", test.prompt, "-n", test.generate, "-d", test.depth]
        command = list(map(str, [*self._command, *sizes, "--repack", repack, "-fa", attention, *options]))
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
        runs = json.loads(result.stdout)
        return {(int(run["repack"]), "on" if run["flash_attn"] else "off"): max(run["samples_ts"]) for run in runs}
