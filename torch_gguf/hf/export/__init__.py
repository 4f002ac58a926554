"""`save_model`: a dense, packed or merged transformers model as a GGUF file that llama.cpp runs."""

import functools
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from torch_gguf.checkpoint.tensors import stored
from torch_gguf.file import PendingTensor
from torch_gguf.file.writer import check_target, remove_superseded, write_shards
from torch_gguf.formats import Format, PlainType
from torch_gguf.hf.architectures.settings import Settings
from torch_gguf.hf.architectures.sisters import as_saved
from torch_gguf.hf.calibration.importance import Importance
from torch_gguf.hf.export.metadata import file_contents, with_file_type
from torch_gguf.hf.export.tensors import Source, sources_of
from torch_gguf.nn.assembled import dense
from torch_gguf.quantization.encoding import encode
from torch_gguf.quantization.presets import PRESETS, TYPES, Traits, choose_formats, is_quantizable


def save_model(
    model: PreTrainedModel,
    path: str | os.PathLike[str],
    tokenizer: PreTrainedTokenizerFast | None = None,
    preset: str | None = None,
    *,
    formats: Mapping[str, str] | None = None,
    importance: Importance | None = None,
    max_shard_size: int | None = None,
) -> Path:
    """Writes a transformers model as a GGUF file that llama.cpp runs.

    Tensors are made one at a time. An old model at `path`, whole or in shards, is replaced only once the new one is
    complete.

    Args:
        model: a dense, packed or merged model of a supported architecture, or of a sister class such as RoBERTa's.
        path: the file to write.
        tokenizer: by default that of the file which the model came from, if any.
        preset: one of llama.cpp's mixes, such as "Q4_K_M". None keeps each tensor's format. A tensor that has the
            chosen format already is copied byte for byte.
        formats: regular expressions for the file's names of matrices, each with a format that overrides the preset.
            The first that is found in a name applies.
        importance: spends the precision on the columns that matter.
        max_shard_size: in bytes of tensors. A larger model becomes `NAME-00001-of-0000N.gguf` and so on.

    Returns:
        The path of the file, or of its first shard.

    Raises:
        TypeError: if `model` is no transformers model, or still has an adapter.
        ValueError: for an unknown preset or format, a model that no file can express, or a weight that is not finite.

    Example:
        >>> path = tg.save_model(tg.from_pretrained("model.gguf"), "smaller.gguf", preset="Q4_0")
    """
    written = write_model(model, Path(path), tokenizer, preset, formats or {}, importance, max_shard_size)
    remove_superseded(Path(path), written)
    return written[0]


def write_model(
    model: PreTrainedModel,
    path: Path,
    tokenizer: PreTrainedTokenizerFast | None,
    preset: str | None,
    formats: Mapping[str, str],
    importance: Importance | None,
    max_shard_size: int | None,
) -> list[Path]:
    """Writes the files of `save_model`, and returns their paths."""
    check_options(path, preset, formats, max_shard_size)
    if not isinstance(model, PreTrainedModel) or any(hasattr(module, "base_layer") for module in model.modules()):
        raise TypeError("save_model takes a transformers model with no adapter; call merge_and_unload() on a PeftModel")
    architecture, model = as_saved(model)
    preset = preset and preset.upper()
    metadata, sources = file_contents(architecture, model, sources_of(architecture, model), tokenizer)

    shapes = {name: source.shape for name, source in sources.items()}
    chosen = choose_formats(preset, shapes, _traits(metadata, importance is not None)) if preset else {}
    own = {name: source.format for name, source in sources.items()}
    before_overrides = own | chosen if preset else None
    chosen |= _overrides(formats, shapes)
    metadata = with_file_type(metadata, model, shapes, own | chosen, preset, before_overrides)
    _warn_of_requantizing(own, chosen)
    weights = importance.of_tensors(shapes) if importance is not None else {}

    def convert(name: str, source: Source, format: Format | PlainType) -> Tensor:
        try:
            result = stored(source.read()) if format == source.format else _round(source, format, weights.get(name))
            if isinstance(format, PlainType) and not source.is_original and not result.isfinite().all():
                raise ValueError(f"holds NaN, infinity or a value too large for {format.name}")
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        progress.update(source.shape.numel())
        return result

    pending: dict[str, PendingTensor] = {}
    for name, source in sources.items():
        format = chosen.get(name, source.format)
        pending[name] = PendingTensor(format, tuple(source.shape), functools.partial(convert, name, source, format))
        for side, scale in source.scales.items() if format == source.format else ():
            pending[name.removesuffix("weight") + side] = PendingTensor(TYPES["F32"], scale.shape, scale.float)
    total = sum(shape.numel() for shape in shapes.values())
    with (
        torch.no_grad(),
        tqdm(
            desc=f"Writing {preset or 'GGUF'}", total=total, unit=" weights", unit_scale=True, disable=None
        ) as progress,
    ):
        return write_shards(path, metadata, pending, max_shard_size)


def check_options(path: Path, preset: str | None, formats: Mapping[str, str], max_shard_size: int | None) -> None:
    """Checks the arguments of `save_model` before any work, which may take an hour."""
    check_target(path)
    if preset is not None and str(preset).upper() not in PRESETS:
        raise ValueError(f"unknown preset {preset!r}; the presets are {', '.join(PRESETS)}")
    for pattern, format in formats.items():
        if format.upper() not in TYPES:
            raise ValueError(f"unknown format {format!r} for {pattern!r}; the formats are {', '.join(TYPES)}")
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    if max_shard_size is not None and not (isinstance(max_shard_size, int) and max_shard_size > 0):
        raise ValueError(f"max_shard_size must be a positive number of bytes, not {max_shard_size!r}")


def _warn_of_requantizing(own: Mapping[str, Format | PlainType], chosen: Mapping[str, Format | PlainType]) -> None:
    again = [
        own[name].name
        for name, format in chosen.items()
        if isinstance(format, Format) and isinstance(own[name], Format) and format != own[name]
    ]
    if again:
        warnings.warn(
            f"{len(again)} tensors are quantized already, as {', '.join(sorted(set(again)))}. Quantizing them again "
            "adds to their error, so start from the dense model if there is one.",
            stacklevel=4,
        )


def _traits(metadata: Mapping[str, Any], has_importance: bool) -> Traits:
    keys = Settings(metadata, f"{metadata['general.architecture']}.")
    (heads,) = keys.per_layer("attention.head_count", 1, 0)
    (shared,) = keys.per_layer("attention.head_count_kv", 1, heads)
    layers, experts = keys.get("block_count", int), keys.get("expert_count", int, 0)
    return Traits(metadata["general.architecture"], layers, shared and heads // shared, experts, has_importance)


def _overrides(formats: Mapping[str, str], shapes: Mapping[str, torch.Size]) -> dict[str, Format | PlainType]:
    chosen: dict[str, Format | PlainType] = {}
    for pattern, format in formats.items():
        if not (names := [name for name in shapes if is_quantizable(name, shapes[name]) and re.search(pattern, name)]):
            raise ValueError(f"the pattern {pattern!r} matches no matrix; their names are like 'blk.0.ffn_down.weight'")
        chosen = dict.fromkeys(names, TYPES[format.upper()]) | chosen
    for name, each in chosen.items():
        if isinstance(each, Format) and shapes[name][-1] % each.block_size:
            raise ValueError(f"{name} has rows of {shapes[name][-1]}, no multiple of {each.name}'s {each.block_size}")
    return chosen


def _round(source: Source, format: Format | PlainType, importance: Tensor | None) -> Tensor:
    """Quantizes or casts a tensor to `format`.

    A run of rows or one expert at a time, so that a packed tensor is never dense as a whole.
    """
    tensor, scale = source.read(), source.scales.get("scale")
    if tensor.dim() == 2:
        runs = [(run, scale, importance) for run in tensor.split(max(1, 2**24 // tensor.shape[1]))]
    else:
        scales = [None] * len(tensor) if scale is None else scale.flatten().expand(len(tensor))
        runs = list(
            zip(tensor.unbind(), scales, [None] * len(tensor) if importance is None else importance, strict=True)
        )
    rounded = []
    for run, own_scale, weights in runs:
        values = dense(run, None if own_scale is None else own_scale.to(run.device), torch.float32)
        weights = None if weights is None else weights.to(run.device)
        rounded.append(encode(values, format, weights) if isinstance(format, Format) else values.to(format.dtype))
    return torch.cat(rounded).view(*tensor.shape[:-1], -1)
