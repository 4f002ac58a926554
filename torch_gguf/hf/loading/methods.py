"""The methods of a transformers model that work in another way once its weights are packed."""

import copy
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub.serialization._base import parse_size_to_int

from torch_gguf.hf.loading import peft_model  # noqa: F401  (importing it makes it wait for the first packed module)
from torch_gguf.hf.loading.dequantizing import make_dense
from torch_gguf.hf.loading.origin import has_outgrown_tokenizer, origin_of, remember
from torch_gguf.nn.installing import report_packed_size
from torch_gguf.peft.fit import misfit
from torch_gguf.pickling import Bound

FILE_NAME = "model.gguf"


def override(model: Any) -> None:
    vars(model).update({method.__name__: Bound(method, model) for method in _METHODS})
    report_packed_size(model)


def restore(model: Any) -> None:
    for name in (*(method.__name__ for method in _METHODS), "get_memory_footprint"):
        vars(model).pop(name, None)


def resize_token_embeddings(
    model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *args: Any, **kwargs: Any
) -> Any:
    """Unpacks the embedding and the head, which can then be trained, and resizes them as usual."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if new_num_tokens in (None, len(embedding.weight)) and pad_to_multiple_of is None:
        return embedding
    make_dense(model, [embedding] if head is None else [embedding, head])
    return type(model).resize_token_embeddings(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)


def load_adapter(model: Any, *args: Any, **options: Any) -> Any:
    """Loads an adapter as transformers does, but raises unless all its weights fit. transformers only logs that."""
    before = set(getattr(model, "peft_config", ()))
    report = type(model).load_adapter(model, *args, **options)
    new = set(model.peft_config) - before  # none, if it was swapped for another
    if cause := misfit(model, min(new or model.active_adapters()), report):
        for name in new:
            model.delete_adapter(name)
        raise ValueError(
            f"the adapter is for another model, or of a kind that only peft.PeftModel.from_pretrained loads: {cause}"
        )
    return report


def get_adapter_state_dict(model: Any, adapter_name: str | None = None, state_dict: Any = None) -> dict[str, Any]:
    """The adapter's weights, and a resized embedding. PEFT notices the new size only by a `config.json`."""
    if not (model._hf_peft_config_loaded and has_outgrown_tokenizer(model)):
        return type(model).get_adapter_state_dict(model, adapter_name, state_dict)
    import peft  # which is optional

    name = adapter_name or model.active_adapters()[0]
    return peft.get_peft_model_state_dict(model, state_dict, name, save_embedding_layers=True)


def save_pretrained(
    model: Any, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **options: Any
) -> None:
    """Writes the model into a folder as a GGUF file. If it holds an adapter, transformers writes only that."""
    from torch_gguf.hf.export import save_model  # which builds on the loader

    if model._hf_peft_config_loaded:
        return type(model).save_pretrained(model, save_directory, is_main_process, *args, **options)
    if not is_main_process:
        return None
    folder, limit = Path(save_directory), options.get("max_shard_size") or "50GB"
    if others := [
        path.name for pattern in ("model*.safetensors", "pytorch_model*.bin") for path in folder.glob(pattern)
    ]:
        raise FileExistsError(f"{folder} holds {others[0]}, which would be loaded instead; save to another folder")
    folder.mkdir(parents=True, exist_ok=True)
    limit = parse_size_to_int(limit) if isinstance(limit, str) else limit
    saved, tokenizer = model, options.get("tokenizer")
    if tokenizer is None and has_outgrown_tokenizer(model):  # To raise would end a training at its first checkpoint.
        saved = _without_tokenizer(model)
        warnings.warn(
            f"{FILE_NAME} gets no tokenizer, since the old one lacks the new tokens. Pass tokenizer=, or save yours "
            "in this folder and run `torch-gguf convert` on it.",
            stacklevel=2,
        )
    save_model(saved, folder / FILE_NAME, tokenizer, max_shard_size=limit, torch_only=options.get("torch_only", False))
    if options.get("push_to_hub"):
        hub = {name: options[name] for name in ("commit_message", "private", "token") if name in options}
        model.push_to_hub(options.get("repo_id", folder.name), max_shard_size=limit, **hub)
    return None


def _without_tokenizer(model: Any) -> Any:
    """A shallow copy of the model, which has forgotten its file's tokenizer, all but the special tokens' ids."""
    origin = origin_of(model)
    kept = [key for key in origin.metadata if not key.startswith("tokenizer.") or key.endswith("_token_id")]
    metadata = {key: origin.metadata[key] for key in kept}
    remember(twin := copy.copy(model), replace(origin, metadata=metadata))
    return twin


_METHODS = save_pretrained, resize_token_embeddings, load_adapter, get_adapter_state_dict
