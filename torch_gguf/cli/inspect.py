"""List a file's metadata and tensors, and say whether it loads and in how much memory."""

import argparse
import collections
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import psutil

from torch_gguf.cli.non_finite import find_non_finite
from torch_gguf.errors import GGUFError, printable
from torch_gguf.file import GGUFFile, TensorInfo
from torch_gguf.file.reader import gather_shards
from torch_gguf.file.shard import Shard
from torch_gguf.sources.finding import find_file, find_header

_SHOWN_CHARACTERS, _SHOWN_ELEMENTS = 80, 5
_USUAL_CONTEXT = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a file, a folder or a Hub repository, as in org/repo:Q4_K_M")
    parser.add_argument("--full", action="store_true", help="show long strings and lists whole")
    parser.add_argument("--check", action="store_true", help="get every weight, and fail on NaN or infinity")


def run(options: argparse.Namespace) -> None:
    first = Shard(find_file(options.source)) if options.check else find_header(options.source)
    file = gather_shards(first)
    tensors = file.tensors.values()
    print(printable(f"{file.path}: GGUF version {file.version}, {', '.join(_totals(tensors))}"))

    show = repr if options.full else _abridge
    _print_table("Metadata", [(key, show(value)) for key, value in file.metadata.items()])
    _print_table("Tensors", [(t.name, t.format.name, str(list(t.shape)), _size(t.nbytes)) for t in tensors])
    by_format = collections.defaultdict(list)
    for tensor in tensors:
        by_format[tensor.format.name].append(tensor)
    _print_table("Formats", [(name, *_totals(group)) for name, group in sorted(by_format.items())])
    _print_table("Loading", list(_loading(options.source, first)))
    if options.check:
        _check(file)


def _loading(source: str, first: Shard) -> Iterator[tuple[str, str]]:
    """What `from_pretrained` and `load_tokenizer` would make of the file."""
    # Importing transformers would slow every other command by seconds.
    from torch_gguf.hf.loading.memory import cache_bytes, weight_bytes
    from torch_gguf.hf.loading.previewing import open_header, preview
    from torch_gguf.hf.loading.request import LoadRequest
    from torch_gguf.hf.tokenizer import read_tokenizer

    try:
        found = preview(file := open_header(first, request := LoadRequest(source)), request)
    except GGUFError as error:
        yield "model", f"cannot be loaded: {str(error).removeprefix(f'{first.path}: ')}"
        return
    yield "model", f"loads as {file.architecture.model_class}{', rotated' if file.rotation.names else ''}"
    try:
        yield "tokenizer", f"loads, with {len(read_tokenizer(file.metadata)):,} tokens"
    except GGUFError as error:
        yield "tokenizer", f"cannot be loaded: {error}"

    config, weights = found.description.config.get_text_config(), weight_bytes(found)
    yield "weights", _size(weights)
    longest = getattr(config, "max_position_embeddings", None) or _USUAL_CONTEXT
    for tokens in sorted({min(_USUAL_CONTEXT, longest), longest}):
        if cache := cache_bytes(found, tokens):
            yield f"at {tokens:,} tokens", f"{_size(weights + cache)}, with a KV cache of {_size(cache)}"
    yield "this machine", f"{_size(psutil.virtual_memory().available)} of memory available"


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
