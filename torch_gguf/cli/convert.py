"""Convert a transformers checkpoint, or another GGUF file, to a GGUF file."""

import argparse
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch_gguf
from torch_gguf.cli.arguments import read_text
from torch_gguf.errors import GGUFError, printable
from torch_gguf.file.header import stored_bytes
from torch_gguf.file.reader import shard_names
from torch_gguf.file.writer import check_target, remove_superseded
from torch_gguf.quantization.presets import ALIASES, EFFORTS, PRESETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint's folder or Hub repository, or a GGUF file")
    add("out", metavar="OUT", type=Path, help="the file to write")
    presets = [*PRESETS, *ALIASES]
    add(
        "--preset",
        type=str.upper,
        choices=presets,
        default="Q8_0",
        metavar="P",
        help=f"default: Q8_0; {', '.join(presets)}",
    )
    add(
        "--size",
        type=_size,
        help="chooses each tensor's format for a file of this size, as in 90M, instead of a preset",
    )
    add("--format", type=_override, action="append", default=[], metavar="PATTERN=FORMAT", help="as in attn_v=Q8_0")
    add("--effort", choices=EFFORTS, default="quick", help="high and max lose far less, and take minutes to hours")
    importance = parser.add_mutually_exclusive_group()
    importance.add_argument("--importance", type=Path, metavar="FILE", help="an importance matrix, as GGUF")
    importance.add_argument("--calibration", type=Path, metavar="TEXT", help="a UTF-8 file to measure the model on")
    add("--statistics", type=Path, metavar="FOLDER", help="keeps the measurements there, or reuses those that it holds")
    add("--lora", type=Path, metavar="ADAPTER", help="merges a GGUF adapter, or a folder that PEFT saved")
    add("--max-shard-size", type=_size, metavar="SIZE", help="splits the file, as in 500M or 4G")
    add("--dry-run", action="store_true", help="prints each tensor's format and size, and writes no model")


def run(options: argparse.Namespace) -> None:
    # Importing transformers would slow every other command by seconds.
    from torch_gguf.hf.export import plan_model, write_model
    from torch_gguf.hf.export.projector import plan_projector, write_projector
    from torch_gguf.hf.export.recipe import Recipe
    from torch_gguf.hf.progress import hide_progress_unless_watched

    hide_progress_unless_watched()
    check_target(options.out)
    if options.lora and not options.lora.exists():
        raise FileNotFoundError(f"no such file or folder: {options.lora}")
    recipe = Recipe(
        formats=dict(options.format),
        importance=options.importance and torch_gguf.Importance.load(options.importance),
        calibration=options.calibration and read_text(options.calibration),
        **{name: getattr(options, name) for name in ("preset", "max_shard_size", "effort", "size", "statistics")},
    )
    with tempfile.TemporaryDirectory(prefix=".", suffix=".part", dir=options.out.parent) as scratch:
        model, tokenizer, left_out, images = _open(options.model, Path(scratch))
        stacks = [weight for weight in model.parameters() if isinstance(weight, torch_gguf.GGUFTensor)]
        if tokenizer and stacks and not recipe.size:  # A checkpoint's MXFP4 is its original, which nothing improves on.
            recipe.formats = {**recipe.formats, r"_exps\.weight": recipe.formats.get(r"_exps\.weight", "MXFP4")}
        whole = model
        if options.lora:
            model = _merged(model, tokenizer, options, Path(scratch))
            whole = model if hasattr(model.config, "vision_config") else whole
        if options.dry_run:
            _print_plan(plan := plan_model(model, options.out, tokenizer, recipe))
            if projector := plan_projector(whole, plan.metadata, recipe, images):
                print(f"Its projector would take {projector.size():,} bytes ({projector.size() / 1e6:,.1f} MB)")
            return
        written = write_model(model, options.out, tokenizer, recipe)
        beside = write_projector(whole, written[0], recipe, images)
    remove_superseded(options.out, [*written, *_files_to_spare(options.model, options.out)])
    size = sum(path.stat().st_size for path in written)
    others = f" and {len(written) - 1} more" if len(written) > 1 else ""
    print(printable(f"Wrote {written[0]}{others} ({size / 1e6:,.1f} MB)"))
    if beside:
        print(printable(f"Wrote its projector, {beside} ({beside.stat().st_size / 1e6:,.1f} MB)"))
    if left_out:
        print(f"{'They hold the' if beside else 'It holds the text'} model, without {' or '.join(left_out)}.")


def _merged(model: Any, tokenizer: Any, options: argparse.Namespace, scratch: Path) -> Any:
    from torch_gguf.hf.adapters.merging import is_for_multimodal, merged
    from torch_gguf.hf.loading.model import open_in_float32

    # A checkpoint's weights are offloaded, and only a file's can be replaced one by one.
    base = options.model if tokenizer is None else torch_gguf.save_model(model, scratch / "base.gguf", tokenizer)
    return merged(open_in_float32(base, mmproj=is_for_multimodal(options.lora)), options.lora, scratch)


def _print_plan(plan: Any) -> None:
    width = max(map(len, plan.formats))
    for name, format in plan.formats.items():
        if len(shape := tuple(plan.sources[name].shape)) > 1:
            print(printable(f"{name:{width}}  {format.name:7}  {stored_bytes(format, shape):>15,} bytes"))
    print(f"The file would take {plan.size():,} bytes ({plan.size() / 1e6:,.1f} MB)")


def _files_to_spare(source: str, out: Path) -> list[Path]:
    """The input's files, unless the command names it as the output too. Merging shards must not delete them."""
    from torch_gguf.hf.loading.source import find_file, names_gguf

    if not names_gguf(source) or Path(source).resolve() == out.resolve():
        return []
    first = find_file(source)
    return [path for name in shard_names(first.name) if (path := first.with_name(name)).exists()]


def _open(source: str, scratch: Path) -> tuple[Any, Any, list[str], dict[str, Any]]:
    """The model, its tokenizer unless it is in a GGUF file, the parts that are left out, and its image settings."""
    from torch_gguf.hf.dialects.ollama import OTHER_PARTS
    from torch_gguf.hf.dialects.projectors import holds_towers
    from torch_gguf.hf.export.checkpoint import open_checkpoint
    from torch_gguf.hf.loading.source import find_file, names_gguf

    if not names_gguf(source):
        return open_checkpoint(source, scratch)
    model, names = torch_gguf.from_pretrained(source), torch_gguf.GGUFFile(find_file(source)).tensors
    prefixes = {found[1] for name in names if (found := re.fullmatch(OTHER_PARTS, name))}
    if holds_towers(names):
        try:
            model, prefixes = torch_gguf.from_pretrained(source, mmproj=True), prefixes & {"mtp"}
        except GGUFError as error:
            warnings.warn(f"only the text model is written, without a projector: {error}", stacklevel=1)
    return model, None, [f"the tensors `{prefix}.*`" for prefix in sorted(prefixes)], {}


def _override(text: str) -> tuple[str, str]:
    pattern, _, format = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError("must be a pattern and a format, as in attn_v=Q8_0")
    return pattern, format


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([KMG]?)B?", text.upper())):
        raise argparse.ArgumentTypeError("must be a size such as 500M or 4G")
    return int(float(found[1]) * {"": 1, "K": 10**3, "M": 10**6, "G": 10**9}[found[2]])
