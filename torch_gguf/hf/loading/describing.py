"""The third step of a load: the model's config, dtype and tensors, from its files and the request."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from torch_gguf.backends.panels import is_slow_on_cpu
from torch_gguf.errors import naming
from torch_gguf.hf.architectures.dialects import translate
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.loading.config import read_config, skip_config
from torch_gguf.hf.loading.dtype import UNSAID, choose_dtype, commonest_dtype, is_quantized, keep_halves_mapped
from torch_gguf.hf.loading.opening import ModelFile
from torch_gguf.hf.loading.projector import ProjectorFile
from torch_gguf.hf.loading.request import LoadRequest
from torch_gguf.hf.loading.rotation import Rotation
from torch_gguf.hf.source_file import CompactMetadata, SourceFile, UntouchedTensors, name_of

_IMAGE_TOKEN = ("image_token_id", "image_token_index")  # A caller who passes one needs no such token in the file.


class Description(NamedTuple):
    architecture: Architecture  # joined with the projector's table, if there is one
    config: PreTrainedConfig
    dtype: torch.dtype
    tensors: dict[str, Tensor]  # the weights, by their names in the files
    rotation: Rotation
    options: dict[str, Any]  # those of the request that the config has not taken
    source_file: SourceFile
    path: Path  # of the model's file
    place: str  # the files' names, for errors


def describe(file: ModelFile, projector: ProjectorFile | None, request: LoadRequest) -> Description:
    architecture, contents, place = file.architecture, file.contents(), str(file.header.path)
    own_dtype = None if projector else _own_dtype(file.tensors, request)  # Towers are slow in 16 bits on most CPUs.
    dtype = choose_dtype(request.dtype, request.device_map, own_dtype, architecture)

    # A config from another model replaces the file's settings, which then need not be ones that we can express.
    is_of_other_model = request.config is not None and name_of(request.config.name_or_path or "") != name_of(
        request.source
    )
    with naming(place):
        if is_of_other_model:
            skip_config(architecture, contents)
        recorded = None if is_of_other_model else read_config(architecture, file.metadata, contents)
    untouched = UntouchedTensors(file.header, translate)
    source_file = SourceFile(CompactMetadata(file.metadata), frozenset(file.tensors), recorded, untouched)
    config = copy.deepcopy(request.config or recorded)
    assert config is not None

    if projector:
        if not hasattr(config, "vision_config") or not projector.table.suits(config):
            config = projector.config(config, reads_tokens=request.options.keys().isdisjoint(_IMAGE_TOKEN))
        architecture = projector.table.joined(architecture, config)
        contents.tensors |= projector.contents.tensors
        source_file = replace(source_file, projector=projector.source_file())
        place = f"{place} with {projector.path.name}"

    tensors = contents.tensors
    if not request.dequantize and (request.may_freeze or request.dtype in UNSAID or is_quantized(tensors)):
        tensors = keep_halves_mapped(tensors, dtype, request.precision)
    options = _override(config, request.options)
    return Description(
        architecture, config, dtype, tensors, file.rotation, options, source_file, file.header.path, place
    )


def _own_dtype(tensors: Mapping[str, Tensor], request: LoadRequest) -> torch.dtype | None:
    """The dtype in which an unquantized file is an ordinary dense model, if that is what the caller needs."""
    if is_quantized(tensors):
        return None
    own, is_on_cpu = commonest_dtype(tensors), request.device_map in (None, "cpu")
    return None if request.may_freeze and is_on_cpu and is_slow_on_cpu(own) else own


def _override(config: PreTrainedConfig, options: Mapping[str, Any]) -> dict[str, Any]:
    """Applies the options that are attributes of a config, or of its text model's. Returns the others."""
    parts = config, getattr(config, "text_config", config)
    others = {name: value for name, value in options.items() if not any(hasattr(part, name) for part in parts)}
    for part in parts:
        part.update({name: value for name, value in options.items() if hasattr(part, name)})
    return others
