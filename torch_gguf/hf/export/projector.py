"""Plans the towers of a multimodal model as a projector, beside the text model's file."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torch_gguf.file.reader import shard_stem
from torch_gguf.formats import PLAIN_TYPES, Format, PlainType
from torch_gguf.hf.architectures.aliases import architecture_of_whole
from torch_gguf.hf.architectures.keys import Draft
from torch_gguf.hf.architectures.projectors import projector_of_config
from torch_gguf.hf.architectures.projectors.table import ARCHITECTURE, PIXEL_LIMITS, PREFIXES, Projector
from torch_gguf.hf.architectures.transforms import Recoded
from torch_gguf.hf.export.metadata import QUANTIZATION_VERSION
from torch_gguf.hf.export.recipe import Recipe
from torch_gguf.hf.export.runnable import check_format
from torch_gguf.hf.export.state import State
from torch_gguf.hf.export.tensors import Source, take_sources, unchanged
from torch_gguf.hf.export.writing import Plan
from torch_gguf.hf.loading.parameters import plan
from torch_gguf.hf.source_file import SourceFile, source_file_of
from torch_gguf.nn.assembled import dense
from torch_gguf.quantization.presets import FILE_TYPES, TYPES


def projector_path(model: Path) -> Path:
    return model.with_name(f"mmproj-{shard_stem(model.name) or model.name.removesuffix('.gguf')}.gguf")


def with_projector_keys(text: dict[str, Any], config: Any) -> dict[str, Any]:
    """Adds to a text model's metadata what llama.cpp needs to join it with the towers of `config`."""
    keys = table.text_keys(config) if (table := projector_of_config(config)) else {}
    return text | {f"{text['general.architecture']}.{key}": value for key, value in keys.items()}


def plan_projector(model: Any, text: Mapping[str, Any], recipe: Recipe, images: Mapping[str, Any]) -> Plan | None:
    """Plans the projector for a text model with the metadata `text`. None without supported towers.

    `images` are the settings of the image processor, as far as they are known.
    """
    if (table := projector_of_config(model.config)) is None:
        return None
    if recipe.projector_format and not recipe.torch_only:
        check_format("a projector", TYPES[recipe.projector_format])
    try:
        return _plan(table, model, text, recipe, images)
    except ValueError as error:
        warnings.warn(f"only the text model is written, without a projector: {error}", stacklevel=4)
        return None


def _plan(table: Projector, model: Any, text: Mapping[str, Any], recipe: Recipe, images: Mapping[str, Any]) -> Plan:
    if (name := text["general.architecture"]) not in table.text:
        raise ValueError(f"a {table.name} projector does not go with a {name} model")
    source_file, state = source_file_of(model).projector or SourceFile(), State(model)
    file = Draft({}, {})
    for setting in table.settings:
        setting.write(model.config, file)
    skeleton, layouts, wanted, _ = plan(architecture_of_whole(model), model.config, ())
    layouts = {name: layout for name, layout in layouts.items() if layout.names[0].startswith(PREFIXES)}
    sources = take_sources(state, layouts, wanted, source_file) | _embedded(table, state, text)

    # llama.cpp multiplies by no other weights as they are.
    matrices = {
        name
        for parameter, layout in layouts.items()
        if isinstance(skeleton.get_submodule(parameter.rpartition(".")[0]), nn.Linear)
        and not any(isinstance(transform, Recoded) for transform in layout.transforms)
        for name in layout.names
        if len(sources[name].shape) == 2
    }
    formats = {name: _format(each, recipe) if name in matrices else TYPES["F32"] for name, each in sources.items()}

    keys = _types(table, model.config) | file.keys | _image_keys(table, images, source_file)
    general = {"architecture": ARCHITECTURE, "type": "mmproj", "name": text.get("general.name")}
    commonest = formats[max(sorted(matrices), key=lambda name: sources[name].shape.numel())].name
    general |= {"file_type": FILE_TYPES.get(commonest), "quantization_version": QUANTIZATION_VERSION}
    metadata = {key: value for key, value in source_file.metadata.items() if key.startswith("general.")}
    metadata |= {f"general.{key}": value for key, value in general.items() if value is not None}
    return Plan(metadata | {f"{ARCHITECTURE}.{key}": value for key, value in keys.items()}, sources, formats)


def _format(matrix: Source, recipe: Recipe) -> Format | PlainType:
    """Chooses a tower matrix's format: F16 beside a quantized text model, as towers suffer even at eight bits."""
    if name := recipe.projector_format or (not recipe.size and recipe.preset in PLAIN_TYPES and recipe.preset):
        format = TYPES[name]
        return TYPES["F16"] if isinstance(format, Format) and matrix.shape[-1] % format.block_size else format
    is_kept = isinstance(matrix.format, Format) or not (recipe.preset or recipe.size)
    return matrix.format if is_kept else TYPES["F16"]


def _types(table: Projector, config: Any) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for modality, name in table.types.items():
        if getattr(config, f"{modality}_config") is not None:
            keys[f"has_{modality}_encoder"] = True
            keys[f"{modality}.projector_type" if len(table.types) > 1 else "projector_type"] = name
            keys[f"{modality}.projection_dim"] = config.text_config.hidden_size
    return keys


def _image_keys(table: Projector, images: Mapping[str, Any], source_file: SourceFile) -> dict[str, Any]:
    """Returns the preprocessing keys: from the image processor, else the source file, else the family."""
    mean, deviation = table.preprocessing.colors
    keys: dict[str, Any] = {"vision.image_mean": mean, "vision.image_std": deviation}
    size = dict(images.get("size") or {}) | {new: images[old] for old, new in PIXEL_LIMITS.items() if images.get(old)}
    given = {key: size.get(name) for name, (key, _) in table.preprocessing.limits.items()}
    for name in ("image_mean", "image_std"):
        values = images.get(name)
        given[f"vision.{name}"] = values and [
            float(each) for each in ([values] * 3 if isinstance(values, float) else values)
        ]
    for key, value in given.items():
        keys[key] = value or source_file.metadata.get(f"{ARCHITECTURE}.{key}") or keys.get(key)
    for name, each in table.preprocessing.recorded.items():
        keys[each.key] = each.stored(name, images, source_file.metadata.get(f"{ARCHITECTURE}.{each.key}"))
    return {key: value for key, value in keys.items() if value}


def _embedded(table: Projector, state: State, text: Mapping[str, Any]) -> dict[str, Source]:
    tokens = text.get("tokenizer.ggml.tokens", ())
    rows = {name: tokens.index(token) for name, token in table.embedded.items() if token in tokens}
    embedding = state.take(f"{table.text_path}.embed_tokens.weight")[1]
    return {name: unchanged(dense(embedding()[row], None, torch.float32).cpu()) for name, row in rows.items()}
