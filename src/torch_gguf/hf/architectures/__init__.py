"""The supported architectures, and the choice of one for a file or a model."""

from collections.abc import Mapping
from typing import Any

import transformers

from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures.llama import LLAMA, MISTRAL, QWEN2, QWEN3
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.settings import Settings

ARCHITECTURES = (MISTRAL, LLAMA, QWEN2, QWEN3)

_NOT_MODELS = {"adapter": "an adapter", "imatrix": "an importance matrix", "mmproj": "a multimodal projector"}


def architecture_of_file(metadata: Mapping[str, Any]) -> Architecture:
    general = Settings(metadata, "general.")
    kind = "mmproj" if general.optional("architecture", str) == "clip" else general.optional("type", str)
    if kind in _NOT_MODELS:
        raise GGUFError(f"this is {_NOT_MODELS[kind]}, not a model")
    name = general.get("architecture", str)
    for architecture in ARCHITECTURES:
        if architecture.name == name and architecture.applies(Settings(metadata, f"{name}.")):
            return architecture
    supported = ", ".join(sorted({architecture.name for architecture in ARCHITECTURES}))
    raise GGUFError(
        f"the architecture {name!r:.50} is not supported, only {supported}. "
        "torch_gguf.load_file reads the tensors of any file."
    )


def architecture_of_model(config: transformers.PreTrainedConfig) -> Architecture:
    by_type = {model_class_of(architecture).config_class.model_type: architecture for architecture in ARCHITECTURES}
    if config.model_type not in by_type:
        raise ValueError(f"models of type {config.model_type!r} are not supported, only {', '.join(sorted(by_type))}")
    return by_type[config.model_type]


def model_class_of(architecture: Architecture) -> Any:
    return getattr(transformers, architecture.model_class)
