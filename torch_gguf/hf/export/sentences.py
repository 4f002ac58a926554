"""Reads what sentence-transformers keeps beside a checkpoint's model, and gives it to the model that is to be saved."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.tokenization_utils_base import LARGE_INTEGER

from torch_gguf.hf.architectures import architecture_of_config, projections
from torch_gguf.hf.architectures.aliases import is_alias
from torch_gguf.hf.architectures.classifier import POOLING
from torch_gguf.hf.export.checkpoint_files import find, read_settings
from torch_gguf.hf.loading.sentence_setup import KINDS, Module, Setup, write_setup
from torch_gguf.hf.source_file import set_source_file, source_file_of

# Most published models name each pooling by a flag. Several are joined in this order.
_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}
_FLAGS |= {"weightedmean_tokens": "weightedmean", "lasttoken": "lasttoken"}
_TAKE_PROJECTIONS = ("gemma-embedding", "gemma3", "qwen3", "lfm2", "lfm2moe")  # in llama.cpp
_FIRST_CONFIGS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")


def is_embedder(source: str) -> bool:
    """Whether sentence-transformers pools the model's states, and so has no use for its head."""
    return any(kind == "Pooling" for kind, _ in _listed(source))


def add_sentence_setup(model: Any, source: str, tokenizer: Any) -> None:
    """Records the pooling and all else that decides an embedding or a score, for `save_model` to find."""
    listed, settings = _listed(source), _model_settings(source)
    if not listed and not type(model).__name__.endswith("ForSequenceClassification"):
        return
    later = [(kind, path) for kind, path in listed if kind != "Transformer"]
    paths, modules = [path for _, path in later], [_module(source, kind, path) for kind, path in later]
    keys: dict[str, Any] = {}
    if poolings := [module for module in modules if module.kind == "Pooling"]:
        name = "{}" if is_alias(model.config) else architecture_of_config(model.config, type(model).__name__).name
        keys[f"{name}.pooling_type"] = POOLING[_pooling_type(poolings[0].arguments)]
        modules = _with_projections(model, name, modules, paths)
    settings.setdefault("model_type", "SentenceTransformer" if listed else "CrossEncoder")
    keys |= write_setup(
        Setup(settings, _transformer_settings(source, tokenizer), list(map(_in_current_terms, modules)))
    )
    set_source_file(model, replace(source_file := source_file_of(model), metadata={**source_file.metadata, **keys}))


def _listed(source: str) -> list[tuple[str, str]]:
    """Lists the kind and the folder of each module in `modules.json`."""
    return [(each["type"].rpartition(".")[2], each["path"]) for each in read_settings(source, "modules.json") or ()]


def _module(source: str, kind: str, path: str) -> Module:
    if kind not in KINDS:
        raise ValueError(
            f"a file cannot hold the {kind} module of {source}, only {', '.join(KINDS)}; to convert the model without "
            "it, take it out of modules.json"
        )
    weights: dict[str, Tensor] = {}
    if file := find(source, f"{path}/model.safetensors"):
        weights = load_file(file)
    elif file := find(source, f"{path}/pytorch_model.bin"):
        weights = torch.load(file, "cpu", weights_only=True)
    elif kind in ("Dense", "LayerNorm"):
        raise ValueError(f"{source} lacks the weights of its {kind} module, {path}/model.safetensors")
    return Module(kind, read_settings(source, f"{path}/config.json") or {}, weights)


def _model_settings(source: str) -> dict[str, Any]:
    config = read_settings(source, "config.json") or {}  # Rerankers have kept their activation in two places there.
    activation = config.get("sentence_transformers", {}).get("activation_fn")
    settings = {"activation_fn": activation or config.get("sbert_ce_default_activation_function")}
    settings |= read_settings(source, "config_sentence_transformers.json") or {}
    return {name: value for name, value in settings.items() if value is not None and name != "__version__"}


def _transformer_settings(source: str, tokenizer: Any) -> dict[str, Any]:
    saved: dict[str, Any] = next(
        filter(None, (read_settings(source, f"sentence_{name}_config.json") for name in _FIRST_CONFIGS)), {}
    )
    given = saved.get("processor_kwargs") or saved.get("tokenizer_args") or {}
    longest = given.get("model_max_length") or saved.get("max_seq_length") or tokenizer.model_max_length
    settings = {name: saved.get(name) for name in ("transformer_task", "do_lower_case", "processing_kwargs")}
    settings |= {name: saved.get(name) for name in ("query_length", "document_length")}
    settings |= {name: given.get(name, getattr(tokenizer, name)) for name in ("padding_side", "truncation_side")}
    settings["max_seq_length"] = int(longest) if longest < LARGE_INTEGER else None
    settings["uses_chat_template"] = "message" in saved.get("modality_config", ())
    return {name: value for name, value in settings.items() if value is not None}


def _modes(pooling: dict[str, Any]) -> list[str]:
    named = pooling.get("pooling_mode") or [flag for flag in _FLAGS if pooling.get(f"pooling_mode_{flag}")] or "mean"
    return [named] if isinstance(named, str) else named


def _in_current_terms(module: Module) -> Module:
    """Replaces sentence-transformers' deprecated pooling flags with its current setting."""
    if module.kind != "Pooling":
        return module
    arguments = {key.removeprefix("word_"): value for key, value in module.arguments.items() if "_mode" not in key}
    modes = [_FLAGS.get(mode, mode) for mode in _modes(module.arguments)]
    return module._replace(arguments=arguments | {"pooling_mode": modes})


def _pooling_type(settings: dict[str, Any]) -> str:
    """The pooling that llama.cpp is to apply."""
    modes = _modes(settings)
    if len(modes) == 1 and (mode := _FLAGS.get(modes[0], modes[0])) in POOLING:
        return mode
    warnings.warn(f"llama.cpp cannot express the pooling {modes}, and will give each token's embedding", stacklevel=3)
    return "none"


def _with_projections(model: Any, architecture: str, modules: list[Module], paths: list[str]) -> list[Module]:
    """Moves the weights of the linear layers into the model, and so among the tensors, if llama.cpp applies them."""
    layers = {path: module for path, module in zip(paths, modules, strict=True) if module.weights}
    kinds = [module.kind for module in modules if module.kind != "Dropout"]
    is_linear = kinds[: len(layers) + 1] == ["Pooling", *["Dense"] * len(layers)] and all(
        module.arguments.get("activation_function", "").endswith("Identity")
        and not module.arguments.get("use_residual")
        for module in layers.values()
    )
    if layers and not (architecture in _TAKE_PROJECTIONS and is_linear and len(layers) <= len(projections.NAMES)):
        warnings.warn(
            f"llama.cpp does not run the layers in {', '.join(layers)}. The file keeps them for sentence-transformers.",
            stacklevel=3,
        )
        return modules
    named = zip(projections.NAMES, layers.values(), strict=False)
    tensors = {key.replace("linear", name): each for name, layer in named for key, each in layer.weights.items()}
    projections.attach(model, tensors)
    return [module._replace(weights={}) for module in modules]
