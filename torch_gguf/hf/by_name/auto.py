"""The loading functions while `enable` is in force. Each is given the stock function, and its class or instance."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from torch_gguf.hf.api import from_pretrained
from torch_gguf.hf.architectures.projectors import PROJECTORS
from torch_gguf.hf.loading.methods import load_adapter
from torch_gguf.hf.loading.pipeline import load_config, open_projector
from torch_gguf.hf.loading.processor import load_processor
from torch_gguf.hf.loading.request import LoadRequest
from torch_gguf.hf.source_file import name_of
from torch_gguf.hf.tokenizer import load_tokenizer
from torch_gguf.internals.of_transformers import ADAPTER_FOLDER, PIPELINE_TASK, RAISES_IF_MISSING
from torch_gguf.sources.finding import is_gguf_source, is_no_repository, take_hub_options
from torch_gguf.versions import require

Stock = Callable[..., Any]

# These steer the search for a checkpoint's files and code, as do the options that start with an underscore.
_WITHOUT_MEANING = "code_revision", "name_or_path", "proxies", "trust_remote_code", "use_fast", "use_safetensors"


def model(stock: Stock, cls: Any, /, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
    if not is_ours(source := pretrained_model_name_or_path, options):
        return stock(source, *args, **options)
    options = _meaningful(options)
    adapter = options.pop("adapter_kwargs", None) or {}
    adapter_name = options.pop("adapter_name", "default")
    if cls.__name__ in {projector.model_class for projector in PROJECTORS}:
        options.setdefault("mmproj", True)
    loaded = from_pretrained(source, model_class=cls, **options)
    built = loaded[0] if options.get("output_loading_info") else loaded
    built.name_or_path = built.config.name_or_path = _full_name(source, options.get("gguf_file"))
    if folder := adapter.pop(ADAPTER_FOLDER, None):  # The name was that of an adapter over this file.
        load_adapter(built, folder, adapter_name=adapter_name, adapter_kwargs=adapter)
    return loaded


def multimodal(stock: Stock, cls: Any, /, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
    """Picks the multimodal class by the projector. The Auto class would go by the text model's config."""
    if is_ours(source := pretrained_model_name_or_path, options):
        hub = take_hub_options(dict(options))
        projector, _ = open_projector(
            LoadRequest(source, options.get("gguf_file"), hub, mmproj=options.get("mmproj", True))
        )
        options["mmproj"] = projector.path
        whole = getattr(transformers, projector.table.model_class)
        if not hasattr(options.get("config"), "vision_config"):
            options.pop("config", None)
        return whole.from_pretrained(source, *args, **options)
    return stock(source, *args, **options)


def config(stock: Stock, cls: Any, /, pretrained_model_name_or_path: Any, **options: Any) -> Any:
    if not is_ours(source := pretrained_model_name_or_path, options):
        return stock(source, **options)
    options = _meaningful(options)
    hub = take_hub_options(options)
    found = load_config(source, options.get("gguf_file"), **hub)
    overrides = [name for name in options if hasattr(found, name) and name not in ("dtype", "torch_dtype")]
    found.update({name: options.pop(name) for name in overrides})
    return (found, options) if options.pop("return_unused_kwargs", False) else found


def tokenizer(stock: Stock, cls: Any, /, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
    source = pretrained_model_name_or_path
    if not _has_our_tokenizer(source, options):
        return stock(source, *args, **options)
    return load_tokenizer(source, **_without(options, "mmproj"))


def processor(stock: Stock, cls: Any, /, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
    """Gives the processor if the model has a projector, and otherwise its tokenizer, as for a checkpoint."""
    source = pretrained_model_name_or_path
    if _has_our_tokenizer(source, options) and options.get("mmproj", True):
        is_needed = "mmproj" in options or options.get(PIPELINE_TASK) in ("image-text-to-text", "any-to-any")
        with contextlib.suppress(*() if is_needed else (ImportError, OSError, ValueError)):
            return load_processor(source, **_without(options))
    return tokenizer(stock, cls, source, *args, **options)


def _has_our_tokenizer(source: Any, options: dict[str, Any]) -> bool:
    """A tokenizer that is saved beside a GGUF file comes before the one inside it, unless the file is named."""
    is_saved_beside = not options.get("gguf_file") and Path(str(source), "tokenizer_config.json").is_file()
    return not is_saved_beside and is_ours(source, options)


def _without(options: dict[str, Any], *others: str) -> dict[str, Any]:
    for_the_model = ("config", "dtype", "torch_dtype", "device_map", "precision", "dequantize")  # `pipeline` passes all
    return {name: value for name, value in _meaningful(options).items() if name not in (*for_the_model, *others)}


def cached_files(stock: Stock, _: None, /, path_or_repo_id: Any, *args: Any, **options: Any) -> Any:
    """Finds no side files, such as an adapter's config, under a GGUF file's name. The stock one would ask the Hub."""
    if not (is_no_repository(path_or_repo_id) and is_gguf_source(path_or_repo_id)):
        return stock(path_or_repo_id, *args, **options)
    if options.get(RAISES_IF_MISSING, True):
        raise OSError(f"{path_or_repo_id} is a GGUF model, which only the Auto classes and a model's own class read")
    return None


def sentence_model(stock: Stock, _: Any, /, *args: Any, **options: Any) -> None:
    """Refuses a release of sentence-transformers that `sentences` cannot hook, and that would lose a file's pooling."""
    if is_ours(args[0] if args else options.get("model_name_or_path"), options):
        require("sentence-transformers")
    return stock(*args, **options)


def is_ours(source: Any, options: dict[str, Any]) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    return bool(options.get("gguf_file")) or is_gguf_source(source, **take_hub_options(dict(options)))


def _meaningful(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _WITHOUT_MEANING and name[0] != "_"}


def _full_name(source: Any, gguf_file: str | None) -> str:
    """A name that is enough to load the model again, as TRL and PEFT do."""
    return f"{name_of(source)}/{gguf_file}" if gguf_file else name_of(source)
