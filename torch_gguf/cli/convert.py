"""Convert a transformers checkpoint, or another GGUF file, to a GGUF file."""

import argparse
import functools
from pathlib import Path
from typing import TYPE_CHECKING

import torch_gguf
from torch_gguf.cli.arguments import read_text, size
from torch_gguf.errors import printable
from torch_gguf.file.header import stored_bytes
from torch_gguf.quantization.presets import ALIASES, EFFORTS, PRESETS

if TYPE_CHECKING:
    from torch_gguf.hf.export.pipeline import Preview, Written
    from torch_gguf.hf.export.recipe import Recipe

_DEFAULT_PRESET = "Q8_0"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint's folder or Hub repository, or a GGUF file")
    add("out", metavar="OUT", type=Path, help="the file to write")
    presets = [*PRESETS, *ALIASES]
    listed = f"default: {_DEFAULT_PRESET}; {', '.join(presets)}"
    add("--preset", type=str.upper, choices=presets, metavar="P", help=listed)
    add(
        "--size",
        type=size,
        help="chooses each tensor's format for a file of this size, as in 90M, instead of a preset",
    )
    add("--format", type=_override, action="append", default=[], metavar="PATTERN=FORMAT", help="as in attn_v=Q8_0")
    efforts = "high and max lose far less, and take minutes to hours; default: quick, unless that would erase a tuning"
    add("--effort", choices=EFFORTS, help=efforts)
    importance = parser.add_mutually_exclusive_group()
    importance.add_argument("--importance", type=Path, metavar="FILE", help="an importance matrix")
    importance.add_argument(
        "--calibration", type=Path, metavar="TEXT", help="a text, JSON or JSONL to measure the model on"
    )
    rotating = "loses less with --effort high or max, but needs a recent llama.cpp; default: as MODEL is"
    add("--rotate", action=argparse.BooleanOptionalAction, help=rotating)
    add("--statistics", type=Path, metavar="FOLDER", help="keeps the measurements there, or reuses those that it holds")
    add("--lora", type=Path, metavar="ADAPTER", help="merges a GGUF adapter, or a folder that PEFT saved")
    add("--max-shard-size", type=size, metavar="SIZE", help="splits the file, as in 500M or 4G")
    add(
        "--projector-format",
        metavar="FORMAT",
        help="of the projector's matrices; default: F16 if the model is quantized",
    )
    add("--torch-only", action="store_true", help="writes even a file that llama.cpp would refuse, or run wrongly")
    add("--dry-run", action="store_true", help="prints each tensor's format and size, and writes no model")


def run(options: argparse.Namespace) -> None:
    # Importing transformers would slow every other command by seconds.
    from torch_gguf.hf.export.pipeline import export_model, preview_export
    from torch_gguf.hf.export.reading import read_source
    from torch_gguf.hf.progress import hide_progress_unless_watched

    hide_progress_unless_watched()
    recipe, inputs = _recipe(options), [path for path in (options.importance, options.calibration) if path]
    read = functools.partial(read_source, options.model, options.lora, inputs)
    if options.dry_run:
        _print_preview(preview_export(read, options.out, recipe))
    else:
        _print_written(export_model(read, options.out, recipe))


def _recipe(options: argparse.Namespace) -> "Recipe":
    from torch_gguf.hf.export.recipe import Recipe

    if options.effort not in (None, "quick") and not (options.preset or options.size or options.format):
        raise ValueError(
            f"--effort {options.effort} would take minutes to hours on the default preset, {_DEFAULT_PRESET}, which "
            "loses next to nothing as it is; name a --preset, such as Q4_K_M, or a --size"
        )
    return Recipe(
        preset=options.preset or _DEFAULT_PRESET,
        formats=dict(options.format),
        projector_format=options.projector_format,
        rotate=options.rotate,
        importance=options.importance and torch_gguf.Importance.load(options.importance),
        calibration=options.calibration and read_text(options.calibration),
        **{name: getattr(options, name) for name in ("max_shard_size", "effort", "size", "statistics", "torch_only")},
    )


def _print_written(written: "Written") -> None:
    shards, beside, left_out = written
    total = sum(path.stat().st_size for path in shards)
    others = f" and {len(shards) - 1} more" if len(shards) > 1 else ""
    print(printable(f"Wrote {shards[0]}{others} ({total / 1e6:,.1f} MB)"))
    if beside:
        print(printable(f"Wrote its projector, {beside} ({beside.stat().st_size / 1e6:,.1f} MB)"))
    if left_out:
        print(f"{'They hold the' if beside else 'It holds the text'} model, without {' or '.join(left_out)}.")


def _print_preview(preview: "Preview") -> None:
    plan, projector = preview.export.text, preview.export.projector
    width = max(map(len, plan.formats))
    for name, format in plan.formats.items():
        if len(shape := tuple(plan.sources[name].shape)) > 1:
            print(printable(f"{name:{width}}  {format.name:7}  {stored_bytes(format, shape):>15,} bytes"))
    cost = preview.export.cost()
    kept = f". The real run reuses the measurements in {preview.measurements}" if preview.measurements else ""
    effort = f". Calibrating takes {cost}" if cost else ""
    print(printable(f"The file would take {plan.size():,} bytes ({plan.size() / 1e6:,.1f} MB){effort}{kept}"))
    if projector:
        print(f"Its projector would take {projector.size():,} bytes ({projector.size() / 1e6:,.1f} MB)")


def _override(text: str) -> tuple[str, str]:
    pattern, _, format = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError("must be a pattern and a format, as in attn_v=Q8_0")
    return pattern, format
