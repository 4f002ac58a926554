"""The second step of an export: decides what the files will hold, and makes every check that needs no calibration."""

import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torch_gguf.file.reader import shard_stem
from torch_gguf.file.writer import check_target, earlier_saves
from torch_gguf.formats import Format, PlainType
from torch_gguf.hf.architectures.aliases import as_saved
from torch_gguf.hf.architectures.settings import Settings
from torch_gguf.hf.calibration.statistics import is_finished
from torch_gguf.hf.export import rotating
from torch_gguf.hf.export.calibrated import check_calibration
from torch_gguf.hf.export.cost import Cost, estimate
from torch_gguf.hf.export.effort import with_effort
from torch_gguf.hf.export.merge_record import fragile_tensors, with_fragile_tensors
from torch_gguf.hf.export.metadata import file_contents, with_file_type
from torch_gguf.hf.export.projector import plan_projector, projector_path, with_projector_keys
from torch_gguf.hf.export.reading import Input
from torch_gguf.hf.export.recipe import Recipe
from torch_gguf.hf.export.runnable import check_runnable
from torch_gguf.hf.export.tensors import Source, sources_of
from torch_gguf.hf.export.writing import Plan
from torch_gguf.hf.source_file import has_outgrown_tokenizer, source_file_of
from torch_gguf.quantization.presets import TYPES, Traits, choose_formats, is_quantizable, matrices_among


class Export(NamedTuple):
    """An export that has passed its checks."""

    input: Input
    recipe: Recipe  # with an effort
    unchanged: Plan  # the model in the formats that it has
    text: Plan
    projector: Plan | None
    undecided: list[str]  # the matrices whose formats are still to be chosen, to meet the recipe's size
    pinned: Collection[str]  # those whose formats were named
    importance: Mapping[str, Tensor]
    must_keep_tuning: bool  # since the effort was chosen for that

    def cost(self) -> Cost | None:
        """Estimates what calibrating will take. None if the model is not going to be measured."""
        recipe = self.recipe
        if not (recipe.uses_gradients and (self.text.changed() or self.undecided or recipe.statistics)):
            return None
        config = as_saved(self.input.model)[1].config.get_text_config()
        is_measured = recipe.statistics is not None and is_finished(recipe.statistics)
        return estimate(self.text, config, recipe.effort, recipe.size, is_measured)


def plan_export(given: Input, path: Path, recipe: Recipe) -> Export:
    inputs = [*given.files, *filter(Path.is_file, recipe.statistics.glob("*") if recipe.statistics else ())]
    _check_inputs_are_spared(inputs, path, recipe.max_shard_size is not None)
    if given.tokenizer is None and has_outgrown_tokenizer(given.model):
        size = given.model.config.get_text_config().vocab_size
        raise ValueError(f"the model now has {size} embeddings; pass the tokenizer that goes with it")
    architecture, model = as_saved(given.model)
    metadata, sources = file_contents(
        architecture, model, sources_of(architecture, model), given.tokenizer, recipe.rotate
    )
    metadata = with_projector_keys(metadata, given.with_towers.config)
    unchanged = Plan(metadata, sources, {name: _own_format(source) for name, source in sources.items()})
    shapes = unchanged.shapes()

    pinned = _overrides(recipe.formats, shapes)
    if not recipe.size:
        pinned = _overrides(given.formats, shapes) | pinned
    _check_rebased_have_formats(sources, pinned, recipe)
    text = _in_formats(unchanged, model, recipe, pinned)
    if not recipe.torch_only:
        check_runnable(given.base or model, metadata, shapes, text.formats)
    if projector := plan_projector(given.with_towers, text.metadata, recipe, given.images):
        check_target(projector_path(path))
        _check_inputs_are_spared(inputs, projector_path(path), False)
    importance = {} if recipe.importance is None else recipe.importance.of_tensors(shapes)
    importance = rotating.rebased_importance(importance, sources, source_file_of(model))

    asked, recipe = recipe.effort, with_effort(recipe, model, text)
    if must_keep_tuning := asked is None and recipe.effort == "high":
        text = _in_formats(unchanged, model, recipe, pinned)  # A preset's mix depends on whether the model is measured.
    fragile = fragile_tensors(model, unchanged, text.formats)
    unchanged, text = (with_fragile_tensors(plan, fragile) for plan in (unchanged, text))
    undecided = [name for name in matrices_among(shapes) if name not in pinned] if recipe.size else []
    check_calibration(model, text, undecided, recipe)
    if recipe.rotate:
        warnings.warn(rotating.WARNING, stacklevel=5)
    return Export(given, recipe, unchanged, text, projector, undecided, pinned.keys(), importance, must_keep_tuning)


def with_formats(export: Export, formats: Mapping[str, Format | PlainType]) -> Export:
    """Completes an export with the `formats` of its undecided matrices."""
    pinned = {**export.text.formats, **formats}
    text = _in_formats(export.unchanged, as_saved(export.input.model)[1], export.recipe, pinned)
    return export._replace(text=text, undecided=[])


def warn_of_requantizing(plan: Plan) -> None:
    former = (plan.sources[name].former or plan.sources[name].format for name in plan.changed())
    if again := [format.name for format in former if isinstance(format, Format)]:
        warnings.warn(
            f"{len(again)} tensors are quantized already, as {', '.join(sorted(set(again)))}. Quantizing them again "
            "adds to their error, so start from the dense model if there is one.",
            stacklevel=6,
        )


def _own_format(source: Source) -> Format | PlainType:
    """Returns a tensor's format if no other is asked for. A 16-bit one stays so when it is rotated."""
    return source.former if isinstance(source.former, PlainType) else source.format


def _check_rebased_have_formats(sources: Mapping[str, Source], pinned: Collection[str], recipe: Recipe) -> None:
    packed = [name for name, source in sources.items() if isinstance(source.former, Format) and name not in pinned]
    if packed and not (recipe.preset or recipe.size):
        raise ValueError(
            f"in another basis {packed[0]} has other values, so it cannot keep its blocks; name a preset or a size"
        )


def _check_inputs_are_spared(inputs: Collection[Path], path: Path, may_split: bool) -> None:
    """Raises if writing `path` would replace an input. Any shard of that name counts, as their number is unknown."""
    for old in earlier_saves(path):
        if (old.name == path.name or (may_split and shard_stem(old.name))) and any(map(old.samefile, inputs)):
            raise ValueError(f"writing {path} would replace the input {old}; give the output another name")
    if path.exists() and any(map(path.samefile, inputs)):  # by another letter case
        raise ValueError(f"writing {path} would replace an input; give the output another name")


def _in_formats(
    unchanged: Plan, model: PreTrainedModel, recipe: Recipe, pinned: Mapping[str, Format | PlainType]
) -> Plan:
    preset, shapes, own = None if recipe.size else recipe.preset, unchanged.shapes(), dict(unchanged.formats)
    is_informed = recipe.importance is not None or recipe.calibration is not None or recipe.uses_gradients
    of_preset = own | choose_formats(preset, shapes, _traits(unchanged.metadata, is_informed)) if preset else None
    formats = {**(of_preset or own), **pinned}
    metadata = with_file_type(unchanged.metadata, model, shapes, formats, preset, of_preset)
    return Plan(metadata, unchanged.sources, formats)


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
