"""`save_model`: a dense, packed or merged transformers model as a GGUF file that llama.cpp runs."""

import copy
import os
import re
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast, ProcessorMixin

from torch_gguf.file.writer import check_target, remove_superseded
from torch_gguf.formats import Format, PlainType
from torch_gguf.hf.architectures.settings import Settings
from torch_gguf.hf.architectures.sisters import as_saved
from torch_gguf.hf.calibration.importance import Importance
from torch_gguf.hf.export.calibrated import Calibration, workspace
from torch_gguf.hf.export.erasure import Erasure
from torch_gguf.hf.export.metadata import file_contents, with_file_type
from torch_gguf.hf.export.projector import write_projector
from torch_gguf.hf.export.recipe import Recipe
from torch_gguf.hf.export.tensors import Source, sources_of
from torch_gguf.hf.export.writing import Plan, nearest
from torch_gguf.hf.loading.origin import origin_of
from torch_gguf.hf.tokenizer import read_tokenizer
from torch_gguf.quantization.presets import TYPES, Traits, choose_formats, is_quantizable, matrices_among


def save_model(
    model: PreTrainedModel,
    path: str | os.PathLike[str],
    tokenizer: PreTrainedTokenizerFast | ProcessorMixin | None = None,
    preset: str | None = None,
    *,
    formats: Mapping[str, str] | None = None,
    importance: Importance | None = None,
    max_shard_size: int | None = None,
    calibration: str | None = None,
    effort: str = "quick",
    size: int | None = None,
    statistics: str | os.PathLike[str] | None = None,
) -> Path:
    """Writes a transformers model as a GGUF file that llama.cpp runs.

    Tensors are made one at a time. An old model at `path`, whole or in shards, is replaced only once the new one is
    complete. The towers of a multimodal model go to a projector beside it, `mmproj-NAME.gguf`: in Q8_0 for any
    quantized preset.

    Args:
        model: a dense, packed or merged model of a supported architecture, or of a sister class such as RoBERTa's.
        path: the file to write.
        tokenizer: by default that of the file which the model came from, if any. A multimodal model's processor
            serves too, and brings its settings for images.
        preset: one of llama.cpp's mixes, such as "Q4_K_M". None keeps each tensor's format. A tensor that has the
            chosen format already is copied byte for byte.
        formats: regular expressions for the file's names of matrices, each with a format that overrides the preset.
            The first that is found in a name applies.
        importance: spends the precision on the columns that matter.
        max_shard_size: in bytes of tensors. A larger model becomes `NAME-00001-of-0000N.gguf` and so on.
        calibration: a text like those that the model will see. "high", "max" and `size` add text that they
            sample from the model, and can do with only that.
        effort: "quick" rounds each block alone. "high" measures what each error costs, by gradients, and lets later
            weights make up for earlier ones. "max" then tunes scales and norms against the original's logits. Both
            take minutes to hours, need a causal model, and resume if they are interrupted.
        size: the most bytes in the file. Each matrix's format is then chosen for the least KL, and not by the preset.
        statistics: a folder in which those measurements are kept, and from which later calls reuse them.

    Returns:
        The path of the file, or of its first shard.

    Raises:
        TypeError: if `model` is no transformers model, or still has an adapter.
        ValueError: for an unknown preset or format, a model that no file can express, a weight that is not finite, or
            a size that no choice of formats meets.

    Example:
        >>> path = tg.save_model(tg.from_pretrained("model.gguf"), "smaller.gguf", preset="Q4_0")
    """
    folder = None if statistics is None else Path(statistics)
    recipe = Recipe(preset, formats or {}, importance, max_shard_size, calibration, effort, size, folder)
    tokenizer, images = _parts_of(tokenizer) if isinstance(tokenizer, ProcessorMixin) else (tokenizer, {})
    written = write_model(model, Path(path), tokenizer, recipe)
    write_projector(model, written[0], recipe, images)
    remove_superseded(Path(path), written)
    return written[0]


def _parts_of(processor: Any) -> tuple[PreTrainedTokenizerFast, dict[str, Any]]:
    """Its tokenizer, with the template that knows images, and its settings for those."""
    tokenizer = copy.copy(processor.tokenizer)
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    return tokenizer, processor.image_processor.to_dict()


@torch.inference_mode(False)  # under which calibration could take no gradients
def write_model(model: PreTrainedModel, path: Path, tokenizer: Any, recipe: Recipe) -> list[Path]:
    """Writes the files of `save_model`, and returns their paths."""
    check_target(path)
    with workspace(path) as folder:
        plan, calibration = _plan(model, tokenizer, recipe, folder)
        _warn_of_requantizing({name: source.format for name, source in plan.sources.items()}, plan.formats)
        title = f"Writing {'GGUF' if recipe.size or not recipe.preset else recipe.preset}"
        if calibration:
            plan = calibration.prepare(plan)
        weights = {} if calibration else _importance(model, tokenizer, recipe, plan)
        erasure = Erasure(origin_of(model))

        def convert(name: str, source: Source, format: Format | PlainType) -> Tensor:
            if calibration:
                blocks = calibration.convert(name, source, format)
            else:
                blocks = nearest(name, source, format, weights.get(name))
            if recipe.effort == "quick":  # The others keep an update's effect, rather than each of its values.
                erasure.add(name, source, format, blocks)
            return blocks

        written = plan.write(path, title, convert, recipe.max_shard_size)
    erasure.warn()
    return written


def plan_model(model: PreTrainedModel, path: Path, tokenizer: Any, recipe: Recipe) -> Plan:
    """What `write_model` would write."""
    with tempfile.TemporaryDirectory(prefix=".", suffix=".part", dir=path.parent) as folder:
        return _plan(model, tokenizer, recipe, Path(folder))[0]


def _plan(model: PreTrainedModel, tokenizer: Any, recipe: Recipe, folder: Path) -> tuple[Plan, Calibration | None]:
    if not isinstance(model, PreTrainedModel) or any(hasattr(module, "base_layer") for module in model.modules()):
        raise TypeError("save_model takes a transformers model with no adapter; call merge_and_unload() on a PeftModel")
    architecture, model = as_saved(model)
    metadata, sources = file_contents(architecture, model, sources_of(architecture, model), tokenizer)
    shapes = {name: source.shape for name, source in sources.items()}
    own = {name: source.format for name, source in sources.items()}
    calibration = Calibration(Plan(metadata, sources, own), recipe, folder) if recipe.uses_gradients else None
    is_informed = recipe.importance is not None or recipe.calibration is not None or calibration is not None

    preset, overrides = None if recipe.size else recipe.preset, _overrides(recipe.formats, shapes)
    of_preset = own | choose_formats(preset, shapes, _traits(metadata, is_informed)) if preset else None
    formats = (of_preset or own) | overrides
    if calibration and recipe.size:
        free = [name for name in matrices_among(shapes) if name not in overrides]
        typed = metadata | {"general.file_type": 0, "general.quantization_version": 0}  # which take room too
        formats |= calibration.choose(Plan(typed, sources, formats), free, recipe.size)
    return Plan(with_file_type(metadata, model, shapes, formats, preset, of_preset), sources, formats), calibration


def _importance(model: PreTrainedModel, tokenizer: Any, recipe: Recipe, plan: Plan) -> dict[str, Tensor]:
    importance = recipe.importance
    if recipe.calibration is not None:
        importance = Importance.collect(model, tokenizer or read_tokenizer(plan.metadata), recipe.calibration)
    shapes = {name: source.shape for name, source in plan.sources.items()}
    return {} if importance is None else importance.of_tensors(shapes)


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
            stacklevel=5,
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
