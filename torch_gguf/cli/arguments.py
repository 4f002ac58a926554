"""The arguments that several subcommands take."""

import argparse
import contextlib
import functools
import io
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from torch_gguf.hf.calibration.records import text_in

if TYPE_CHECKING:
    from torch_gguf.hf.adapters.applying import Adapter


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a file, a folder or a Hub repository, as in org/repo:Q4_K_M")
    add("--device", default=_best_device(), help="default: %(default)s")
    add("--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto", help="of the activations")
    add("--precision", choices=("fast", "exact"), default="fast", help="default: %(default)s")
    add("--ple", metavar="FILE", help="a per-layer embedding in a file of its own; default: the one beside MODEL")


def _best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("text", metavar="TEXT", type=Path, help="a UTF-8 text, or a data set as JSON or JSONL")
    add("-c", "--context", type=number(int, 4), metavar="N", help="the tokens in a chunk; default: 512")
    add("--chunks", type=number(int, 1), metavar="N", help="the most chunks to read; default: all")


def add_lora_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lora", type=Path, metavar="ADAPTER", help="a GGUF adapter, or a folder that PEFT saved")


def open_lora(options: argparse.Namespace) -> "Adapter | None":
    if options.lora is None:
        return None
    from torch_gguf.hf.adapters.applying import open_adapter  # PEFT is optional.

    return open_adapter(options.lora)


def load_model(options: argparse.Namespace, mmproj: bool | str = False) -> Any:
    # Importing transformers would slow every other command by seconds.
    from torch_gguf.hf.loading.pipeline import load
    from torch_gguf.hf.loading.request import LoadRequest

    settings = {name: getattr(options, name) for name in ("dtype", "precision", "ple")}
    return load(LoadRequest(options.model, device_map=options.device, mmproj=mmproj, may_freeze=True, **settings)).model


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    @functools.wraps(kind, updated=())  # argparse puts the name in its messages
    def parse(text: str) -> float:
        if not (low <= (value := kind(text)) <= high and math.isfinite(value)):
            upper = f" and at most {high}" if high < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {low}{upper}")
        return value

    return parse


def size(text: str) -> int:
    """Parses a size such as 500M, in bytes."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([KMG]?)B?", text.upper())):
        raise argparse.ArgumentTypeError("must be a size such as 500M or 4G")
    return int(float(found[1]) * {"": 1, "K": 10**3, "M": 10**6, "G": 10**9}[found[2]])


def read_text(path: Path) -> str:
    with path.open(encoding="utf-8-sig") as file, _decoding(path):
        return text_in(file.read(), path)


def read_standard_input() -> str:
    return "".join(standard_input_lines())


def standard_input_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    with _decoding("standard input"):
        yield from sys.stdin


@contextlib.contextmanager
def _decoding(name: object) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text ({error.reason}); save it as UTF-8") from None


def text(argument: str) -> str:
    try:
        argument.encode()
    except UnicodeEncodeError:  # Python keeps the bytes that it could not decode as surrogates.
        raise argparse.ArgumentTypeError("is not UTF-8 text") from None
    return argument
