"""A load from end to end: find, open, describe, build, attach."""

import functools
import os
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from torch_gguf.backends import heap
from torch_gguf.hf.architectures.dialects.projectors import holds_towers
from torch_gguf.hf.loading.attaching import attach
from torch_gguf.hf.loading.building import Built, build
from torch_gguf.hf.loading.describing import describe
from torch_gguf.hf.loading.opening import ModelFile, open_requested
from torch_gguf.hf.loading.precompiling import compiling_kernels
from torch_gguf.hf.loading.previewing import check_before_download, open_header
from torch_gguf.hf.loading.projector import ProjectorFile, open_projector_of
from torch_gguf.hf.loading.request import LoadRequest
from torch_gguf.hf.source_file import name_of
from torch_gguf.sources.finding import find_file, find_header


def load(request: LoadRequest) -> Built:
    path = _find(request)
    description = describe(*_open(path, request), request)  # The header's vocabulary is freed before the build.
    with compiling_kernels(description, request):
        built = build(description, request)
    attach(built, description, request)
    del description
    heap.trim()  # The header's lists and the reordered matrices leave tens of MB free.
    return built


def open_in_float32(source: str | os.PathLike[str], device: torch.device | str = "cpu", mmproj: bool = False) -> Any:
    """A frozen model that computes in float32, and whose 16-bit matrices stay in the map. A GPU takes what fits."""
    device_map = None if torch.device(device).type == "cpu" else "auto"
    request = LoadRequest(source, dtype=torch.float32, device_map=device_map, mmproj=mmproj, may_freeze=True)
    return load(request).model.requires_grad_(False)


def load_config(source: str | os.PathLike[str], gguf_file: str | None = None, **hub: Any) -> PreTrainedConfig:
    """The config that a file describes. Nothing is downloaded."""
    config = _without_weights(LoadRequest(source, gguf_file, hub)).read_config()
    config.name_or_path = name_of(source)
    return config


def open_projector(request: LoadRequest) -> tuple[ProjectorFile, PreTrainedConfig]:
    """A model's projector, and the config of its text model."""
    file = _without_weights(request)
    if holds_towers(file.header.tensors):
        file = open_requested(_find(request), request)
    config = file.read_config()
    return open_projector_of(file, request), config


def _find(request: LoadRequest) -> Path:
    check = functools.partial(check_before_download, request)
    return find_file(request.source, request.gguf_file, check=check, **request.hub)


def _open(path: Path, request: LoadRequest) -> tuple[ModelFile, ProjectorFile | None]:
    file = open_requested(path, request)
    return file, open_projector_of(file, request) if request.mmproj else None


def _without_weights(request: LoadRequest) -> ModelFile:
    return open_header(find_header(request.source, request.gguf_file, **request.hub), request, needs_table=False)
