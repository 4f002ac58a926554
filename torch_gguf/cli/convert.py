"""Convert a transformers checkpoint, or another GGUF file, to a GGUF file."""

import argparse
import re
import tempfile
from pathlib import Path

import torch_gguf
from torch_gguf.cli.arguments import read_text
from torch_gguf.errors import printable
from torch_gguf.file.reader import shard_names
from torch_gguf.quantization.presets import PRESETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint's folder or Hub repository, or a GGUF file")
    add("out", metavar="OUT", type=Path, help="the file to write")
    add("--preset", type=str.upper, choices=PRESETS, default="Q8_0", help="default: %(default)s")
    add("--format", type=_override, action="append", default=[], metavar="PATTERN=FORMAT", help="as in attn_v=Q8_0")
    add("--max-shard-size", type=_size, metavar="SIZE", help="splits the file, as in 500M or 4G")
    importance = parser.add_mutually_exclusive_group()
    importance.add_argument("--importance", type=Path, metavar="FILE", help="an importance matrix, as GGUF")
    importance.add_argument("--calibration", type=Path, metavar="TEXT", help="a UTF-8 file to collect importance on")


def run(options: argparse.Namespace) -> None:
    # Importing transformers would slow every other command by seconds.
    from torch_gguf.hf.export import check_options
    from torch_gguf.hf.export.checkpoint import open_checkpoint

    formats = dict(options.format)
    check_options(options.out, options.preset, formats, options.max_shard_size)
    importance = options.importance and torch_gguf.Importance.load(options.importance)
    text = options.calibration and read_text(options.calibration)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".part", dir=options.out.parent) as scratch:
        if Path(options.model).is_file():
            model, tokenizer = torch_gguf.from_pretrained(options.model), None
        else:
            model, tokenizer = open_checkpoint(options.model, Path(scratch))
        if text is not None:
            importance = torch_gguf.Importance.collect(
                model, tokenizer or torch_gguf.load_tokenizer(options.model), text
            )
        settings = {"formats": formats, "importance": importance, "max_shard_size": options.max_shard_size}
        first = torch_gguf.save_model(model, options.out, tokenizer, options.preset, **settings)
    names = [first.name] if first == options.out else shard_names(first.name)
    size = sum(first.with_name(name).stat().st_size for name in names)
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    print(printable(f"Wrote {first}{others} ({size / 1e6:,.1f} MB)"))


def _override(text: str) -> tuple[str, str]:
    pattern, _, format = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError("must be a pattern and a format, as in attn_v=Q8_0")
    return pattern, format


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([KMG]?)B?", text.upper())):
        raise argparse.ArgumentTypeError("must be a size such as 500M or 4G")
    return int(float(found[1]) * {"": 1, "K": 10**3, "M": 10**6, "G": 10**9}[found[2]])
