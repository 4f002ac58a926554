"""The supported architectures, and the choice of one for a file or a model."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor

from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures import text
from torch_gguf.hf.architectures.projectors.table import Projector
from torch_gguf.hf.architectures.settings import Contents, Settings
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.architectures.text import gemma_assistant
from torch_gguf.hf.source_file import source_file_of

# A file gets the first architecture of its name that applies. These modules hold special forms of later ones'.
_FIRST = "hybrid", "llama", "latent"
_MODULES = dict.fromkeys([*_FIRST, *sorted(module.name for module in pkgutil.iter_modules(text.__path__))])
_FAMILIES = [importlib.import_module(f"{text.__name__}.{name}") for name in _MODULES]
ARCHITECTURES: tuple[Architecture, ...] = tuple(each for family in _FAMILIES for each in family.ARCHITECTURES)
_DRAFTERS = (gemma_assistant.GEMMA4_ASSISTANT,)  # which load, but run only beside another model

_NOT_MODELS = {"adapter": "a LoRA adapter", "imatrix": "an importance matrix", "mmproj": "a multimodal projector"}
_OLD_KINDS = {"clip": "mmproj", "imatrix": "imatrix"}  # by architecture, from before general.type said so
_ANY_FILE = (
    "torch_gguf.load_file reads the tensors of any file, and torch_gguf.load_into puts them into a module of your own."
)


def architecture_of_file(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Architecture:
    named = architectures_named_by(metadata)
    for architecture in named:
        if architecture.applies(Contents(metadata, architecture.name, tensors)):
            return architecture
    raise GGUFError(f"the architecture {named[0].name!r} is supported only as torch_gguf writes it. {_ANY_FILE}")


def architectures_named_by(metadata: Mapping[str, Any]) -> list[Architecture]:
    """The architectures that a file with these keys may be."""
    general = Settings(metadata, "general.")
    kind = _OLD_KINDS.get(general.get("architecture", str, "")) or general.optional("type", str)
    if kind in _NOT_MODELS or (kind := "adapter" if "adapter.type" in metadata else None):
        advice = "; load the model that it belongs to, with this file as mmproj" if kind == "mmproj" else ""
        raise GGUFError(f"this is {_NOT_MODELS[kind]}, not a model{advice}")
    name = general.get("architecture", str)
    if named := [architecture for architecture in (*ARCHITECTURES, *_DRAFTERS) if architecture.name == name]:
        return named
    supported = ", ".join(sorted({architecture.name for architecture in ARCHITECTURES}))
    raise GGUFError(f"the architecture {name!r:.50} is not supported, only {supported}. {_ANY_FILE}")


def architecture_of_model(model: Any, config: transformers.PreTrainedConfig | None = None) -> Architecture:
    """A model's architecture: that of its file, if it came from one and has kept its class.

    Of a multimodal model, `config` is the text model's.
    """
    by_config = architecture_of_config(config or model.config, type(model).__name__)
    own = architecture_of_source_file(model)
    return own if own and own.model_class == by_config.model_class else by_config


def architecture_of_source_file(model: Any) -> Architecture | None:
    """The architecture of the file that a model came from, if it did."""
    if not (source_file := source_file_of(model)).names:
        return None
    return architecture_of_file(source_file.metadata, dict.fromkeys(source_file.names, torch.empty(0)))


def architecture_to_save(model: Any, config: transformers.PreTrainedConfig | None = None) -> Architecture:
    """As `architecture_of_model`, unless llama.cpp needs the model in another form than its file's."""
    own = architecture_of_model(model, config)
    by_config = architecture_of_config(config or model.config, type(model).__name__)
    return by_config if own.stands_for or by_config.stands_for == own.name else own


def architecture_of_config(config: transformers.PreTrainedConfig, class_name: str | None = None) -> Architecture:
    """Finds a config's architecture. Of classes that share a config, it takes the one that is named, or the last."""
    fitting = {
        each.model_class: each
        for each in ARCHITECTURES
        if config.model_type == each.model_type
        or (
            type(config) is getattr(getattr(transformers, each.model_class, None), "config_class", None)
            and each.suits(config)
        )
    }
    if not fitting:
        classes = ", ".join(sorted({each.model_class for each in ARCHITECTURES}))
        raise ValueError(f"models of type {config.model_type!r} are not supported, only {classes}")
    named = (name for name in (class_name, *(config.architectures or ())) if name in fitting)
    return fitting[next(named, [*fitting][-1])]


def model_class_of(architecture: Architecture | Projector) -> Any:
    installed = transformers.__version__
    model_class = getattr(transformers, architecture.model_class, None)
    if model_class is None or Version(installed).release < Version(architecture.since).release:
        raise GGUFError(
            f"this {architecture.name} model needs the {architecture.model_class} of transformers {architecture.since} "
            f"or later, which the installed {installed} lacks; run `pip install -U transformers`"
        )
    return model_class
