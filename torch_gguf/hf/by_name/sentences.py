"""sentence-transformers over a GGUF file, with the modules and the settings that the file holds."""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Dropout,
    LayerNorm,
    Normalize,
    Pooling,
    Transformer,
)
from torch import nn

from torch_gguf.errors import GGUFError, naming
from torch_gguf.hf.architectures import projections
from torch_gguf.hf.architectures.classifier import POOLING
from torch_gguf.hf.by_name.auto import is_ours
from torch_gguf.hf.loading.sentence_setup import Module, Setup, read_setup
from torch_gguf.sources.finding import find_header

_MODES = {POOLING[mode]: mode for mode in ("mean", "cls", "lasttoken")}
_CLASSES = {each.__name__: each for each in (Dense, Dropout, LayerNorm, LogitScore, Normalize, Pooling)}
_ACTIVATIONS = ("Identity", *nn.modules.activation.__all__)
_FOR_TRANSFORMER = ("max_seq_length", "do_lower_case", "processing_kwargs", "query_length", "document_length")


def construct(stock: Callable[..., None], model: Any, /, model_name_or_path: Any = None, **options: Any) -> None:
    source = model_name_or_path
    if not is_ours(source, options) or os.path.isfile(os.path.join(source, "modules.json")):
        return stock(source, **options)
    # The class refuses a name that is neither a folder nor a repository, so it is shown a folder that it never opens.
    vars(model)["_load_modules"] = lambda _, **settings: (_modules(model, os.fspath(source), settings), {})
    try:
        return stock(os.curdir, **options)
    finally:
        del vars(model)["_load_modules"]


def _modules(model: Any, source: str, settings: dict[str, Any]) -> list[Any]:
    hub = {name: settings[name] for name in ("token", "revision", "local_files_only")}
    shard = find_header(source, cache_dir=settings["cache_folder"], **hub)
    metadata = shard.header.metadata
    with naming(shard.path):
        setup = read_setup(metadata)
    if setup and setup.model.get("model_type") != model.model_type:  # such as a reranker that is opened to embed
        setup = None
    own = _for_tokenizer(metadata, setup) | (settings["processor_kwargs"] or {})
    is_local = settings["local_files_only"] or os.path.exists(source)  # or it asks the Hub for a model card
    settings = settings | {"processor_kwargs": own, "local_files_only": is_local}
    modules = _as_recorded(model, source, settings, setup) if setup else _by_default(model, source, settings, metadata)
    tokenizer = modules[0].tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return modules


def _for_tokenizer(metadata: Mapping[str, Any], setup: Setup | None) -> dict[str, Any]:
    recorded = setup.transformer if setup else {}
    options: dict[str, Any] = {name: recorded[name] for name in ("padding_side", "truncation_side") if name in recorded}
    if template := metadata.get("tokenizer.chat_template.rerank"):
        return options | {"chat_template": _as_chat_template(template)}
    # llama.cpp puts no text of a model that pools through its chat template.
    uses_template = recorded.get("uses_chat_template", _pooling_type(metadata) == -1)
    return options if uses_template else options | {"chat_template": None}


def _by_default(model: Any, source: str, settings: dict[str, Any], metadata: Mapping[str, Any]) -> list[Any]:
    """The modules that llama.cpp's own keys and tensors describe."""
    modules, _ = model._load_default_modules(source, **settings)
    if not isinstance(modules[-1], Pooling):
        return modules
    projected = getattr(modules[0].auto_model.config, "embedding_dim", None)  # EmbeddingGemma 2 projects each token
    mode = _MODES.get(_pooling_type(metadata), modules[-1].pooling_mode)
    modules[-1] = Pooling(projected or modules[0].get_embedding_dimension(), mode)
    for layer in _projections(modules[0]):
        modules.append(dense := Dense(layer.in_features, layer.out_features, layer.bias is not None, None))
        dense.linear = layer
    return modules


def _as_recorded(model: Any, source: str, settings: dict[str, Any], setup: Setup) -> list[Any]:
    shared = {name: settings[name] for name in ("token", "revision", "local_files_only", "trust_remote_code")}
    shared["cache_dir"] = settings["cache_folder"]
    arguments = {f"{to}_kwargs": shared | (settings[f"{to}_kwargs"] or {}) for to in ("model", "processor", "config")}
    arguments |= {name: setup.transformer[name] for name in _FOR_TRANSFORMER if name in setup.transformer}
    usual = "sequence-classification" if model.model_type == "CrossEncoder" else "feature-extraction"
    first = Transformer(source, transformer_task=setup.transformer.get("transformer_task", usual), **arguments)
    if "max_seq_length" in setup.transformer and "model_max_length" not in settings["processor_kwargs"]:
        first.max_seq_length = min(first.max_seq_length, _context(first))
    with naming(source):
        layers = _projections(first)
        modules = [first, *(_built(module, layers) for module in setup.modules)]
        rest = dict(setup.model)
        # The library would call whatever the name leads to, anywhere in torch.
        if (name := rest.pop("activation_fn", None)) and getattr(model, "activation_fn", False) is None:
            model.activation_fn = _activation(name)
    model._parse_model_config(rest)
    return modules


def _built(module: Module, projections: list[Any]) -> Any:
    """One of the modules after the first. A linear layer without weights takes the next of the `projections`."""
    module_class, arguments = _CLASSES[module.kind], dict(module.arguments)
    if "activation_function" in arguments:
        arguments["activation_function"] = _activation(arguments["activation_function"])
    try:
        with torch.device("meta"):
            built = module_class(**arguments)
        if module_class is Dense and not module.weights:
            built.linear = projections.pop(0)
        else:
            built.load_state_dict(module.weights, assign=True)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise GGUFError(
            f"the file's {module.kind} module is damaged, or needs a later sentence-transformers: {error}"
        ) from None
    return built


def _activation(path: Any) -> nn.Module:
    if not str(path).startswith("torch.nn.") or (name := str(path).rpartition(".")[2]) not in _ACTIVATIONS:
        raise GGUFError(f"the activation {path!r:.100} is none of torch.nn's; give a reranker its activation_fn=")
    return getattr(nn, name)()


def _context(first: Any) -> int:
    """The most tokens that the model takes. A tokenizer may claim more."""
    return getattr(first.auto_model.config.get_text_config(), "max_position_embeddings", first.max_seq_length)


def _projections(first: Any) -> list[Any]:
    return [layer for name in projections.NAMES if (layer := getattr(first.auto_model, name, None))]


def _pooling_type(metadata: Mapping[str, Any]) -> int:
    return metadata.get(f"{metadata.get('general.architecture')}.pooling_type", -1)


def _as_chat_template(rerank: str) -> str:
    """A reranker's prompt, which has `{query}` and `{document}`, as a template over a pair of messages."""
    slots = {"{query}": "messages[-2].content", "{document}": "messages[-1].content"}
    pieces = re.split(r"(\{query\}|\{document\})", rerank)
    return "".join(f"{{{{ {slots.get(piece) or json.dumps(piece, ensure_ascii=False)} }}}}" for piece in pieces)
