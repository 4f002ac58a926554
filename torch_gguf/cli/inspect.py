"""List a file's metadata and tensors, and check its weights if asked."""

import argparse
import collections
import math
from collections.abc import Collection, Sequence
from typing import Any

from torch_gguf.cli.non_finite import find_non_finite
from torch_gguf.errors import GGUFError, printable
from torch_gguf.file import GGUFFile, TensorInfo

_SHOWN_CHARACTERS, _SHOWN_ELEMENTS = 80, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a GGUF file, or any shard of a split model")
    parser.add_argument("--full", action="store_true", help="show long strings and lists whole")
    parser.add_argument("--check", action="store_true", help="read every weight, and fail on NaN or infinity")


def run(options: argparse.Namespace) -> None:
    file = GGUFFile(options.file)
    tensors = file.tensors.values()
    print(printable(f"{file.path}: GGUF version {file.version}, {', '.join(_totals(tensors))}"))

    show = repr if options.full else _abridge
    _print_table("Metadata", [(key, show(value)) for key, value in file.metadata.items()])
    _print_table("Tensors", [(t.name, t.format.name, str(list(t.shape)), _size(t.nbytes)) for t in tensors])
    by_format = collections.defaultdict(list)
    for tensor in tensors:
        by_format[tensor.format.name].append(tensor)
    _print_table("Formats", [(name, *_totals(group)) for name, group in sorted(by_format.items())])
    if options.check:
        _check(file)


def _check(file: GGUFFile) -> None:
    faults = dict(find_non_finite(file))
    _print_table("Damaged", list(faults.items()))
    if faults:
        (name, fault), *others = faults.items()
        more = f"; {len(others)} more of the tensors are damaged" if others else ""
        raise GGUFError(f"{file.path}: tensor {name!r:.200} has {fault}{more}")
    print("\nEvery scale and value is finite.")


def _totals(tensors: Collection[TensorInfo]) -> list[str]:
    weights, size = sum(math.prod(tensor.shape) for tensor in tensors), sum(tensor.nbytes for tensor in tensors)
    bits = f"{8 * size / (weights or 1):.2f} bits each"
    return [f"{len(tensors):,} tensor{'' if len(tensors) == 1 else 's'}", _size(size), f"{weights:,} weights", bits]


def _size(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{size} B"


def _abridge(value: Any) -> str:
    if isinstance(value, list):
        rest = [f"... ({len(value):,} elements)"] if len(value) > _SHOWN_ELEMENTS else []
        return f"[{', '.join([*map(_abridge, value[:_SHOWN_ELEMENTS]), *rest])}]"
    if isinstance(value, str) and len(value) > _SHOWN_CHARACTERS:
        return f"{value[:_SHOWN_CHARACTERS]!r}... ({len(value):,} characters)"
    return repr(float(f"{value:.7g}") if isinstance(value, float) else value)


def _print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    if not rows:
        return
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _SHOWN_CHARACTERS) for column in zip(*cells, strict=True)]
    print(f"\n{title}")
    for row in cells:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
