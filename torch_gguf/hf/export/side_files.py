"""What a checkpoint keeps beside its model: a processor's settings, and sentence-transformers' modules."""

import json
import warnings
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from transformers.utils import cached_file

from torch_gguf.hf.architectures import architecture_of_config
from torch_gguf.hf.architectures.classifier import POOLING
from torch_gguf.hf.architectures.sisters import is_sister
from torch_gguf.hf.loading import projections
from torch_gguf.hf.loading.origin import Origin, remember

_OLD_MODES = {"mean_tokens": "mean", "cls_token": "cls"}
_TAKE_PROJECTIONS = ("gemma-embedding", "gemma3", "qwen3", "lfm2", "lfm2moe")  # in llama.cpp


def find(source: str, name: str) -> str | None:
    return cached_file(source, name, _raise_exceptions_for_missing_entries=False)


def read_json(source: str, name: str) -> Any:
    """None if the checkpoint has no such file."""
    try:
        return (path := find(source, name)) and json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{name} in {source} is not JSON: {error}") from None


def processor_template(source: str) -> str | None:
    settings = (read_json(source, name) or {} for name in ("chat_template.json", "processor_config.json"))
    return next((each["chat_template"] for each in settings if each.get("chat_template")), None)


def image_settings(source: str) -> dict[str, Any]:
    older, newer = (read_json(source, f"{name}_config.json") or {} for name in ("preprocessor", "processor"))
    return older | newer.get("image_processor", {})


def _modules(source: str, kind: str) -> list[str]:
    return [module["path"] for module in read_json(source, "modules.json") or () if module["type"].endswith(kind)]


def pooling_of(source: str) -> str | None:
    """How sentence-transformers makes one embedding of a text's."""
    if not (paths := _modules(source, "Pooling")):
        return None
    settings = read_json(source, f"{paths[0]}/config.json") or {}
    modes = [key.removeprefix("pooling_mode_") for key, is_on in settings.items() if is_on is True and "_mode_" in key]
    modes = [_OLD_MODES.get(mode, mode) for mode in modes] or [settings.get("pooling_mode")]
    if len(modes) == 1 and isinstance(modes[0], str) and modes[0] in POOLING:
        return modes[0]
    warnings.warn(f"GGUF cannot express the pooling {modes}, so the file gives each token's embedding", stacklevel=2)
    return "none"


def add_pooling(model: Any, source: str, pooling: str) -> None:
    """Gives the model its pooling and the linear layers after that, for `save_model` to find."""
    name = "{}" if is_sister(model.config) else architecture_of_config(model.config, type(model).__name__).name
    remember(model, Origin({f"{name}.pooling_type": POOLING[pooling]}))
    paths = _modules(source, "Dense")
    activations = [(read_json(source, f"{path}/config.json") or {}).get("activation_function", "") for path in paths]
    files = [find(source, f"{path}/model.safetensors") for path in paths]
    is_linear = all(activation.endswith("Identity") for activation in activations)
    if paths and not (name in _TAKE_PROJECTIONS and is_linear and all(files) and len(paths) <= len(projections.NAMES)):
        warnings.warn(f"the file cannot hold the layers in {', '.join(paths)}; apply them after pooling", stacklevel=2)
        return
    layers = {module: load_file(str(file)) for module, file in zip(projections.NAMES, files, strict=False)}
    tensors = {key.replace("linear", module): each for module, layer in layers.items() for key, each in layer.items()}
    projections.attach(model, tensors)
