"""Convert a transformers checkpoint to a GGUF file."""

import argparse
import os

from torch_gguf.cli.terminal import printable
from torch_gguf.encoders.presets import FILE_TYPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the checkpoint's folder or Hub repository")
    parser.add_argument("out", metavar="OUT", help="the file to write")
    parser.add_argument("--preset", type=str.upper, choices=FILE_TYPES, default="Q8_0", help="default: %(default)s")


def run(options: argparse.Namespace) -> None:
    from torch_gguf.hf.export import convert  # importing transformers would slow every other command by seconds

    convert(options.model, options.out, options.preset)
    print(printable(f"Wrote {options.out} ({os.path.getsize(options.out) / 1e6:,.1f} MB)"))
