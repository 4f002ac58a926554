"""The methods of a transformers model that work in another way once its weights are packed."""

import os
import warnings
from pathlib import Path
from typing import Any

from huggingface_hub.serialization._base import parse_size_to_int

from torch_gguf.hf.loading.dequantizing import make_dense
from torch_gguf.hf.loading.origin import origin_of
from torch_gguf.nn.installing import report_packed_size
from torch_gguf.pickling import Bound

FILE_NAME = "model.gguf"


def override(model: Any) -> None:
    vars(model).update({method.__name__: Bound(method, model) for method in (save_pretrained, resize_token_embeddings)})
    report_packed_size(model)


def restore(model: Any) -> None:
    for name in ("save_pretrained", "resize_token_embeddings", "get_memory_footprint"):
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
    save_model(model, folder / FILE_NAME, options.get("tokenizer") or _outgrown_tokenizer(model), max_shard_size=limit)
    if options.get("push_to_hub"):
        hub = {name: options[name] for name in ("commit_message", "private", "token") if name in options}
        model.push_to_hub(options.get("repo_id", folder.name), max_shard_size=limit, **hub)
    return None


def _outgrown_tokenizer(model: Any) -> Any:
    """The file's tokenizer, if the embedding has been resized since. A trainer saves the right one beside the model."""
    from torch_gguf.hf.tokenizer import read_tokenizer

    origin = origin_of(model)
    size, tokens = model.config.get_text_config().vocab_size, origin.metadata.get("tokenizer.ggml.tokens")
    if not tokens or origin.config is None or size in (origin.config.get_text_config().vocab_size, len(tokens)):
        return None
    warnings.warn(f"the tokenizer inside {FILE_NAME} lacks the new tokens; pass tokenizer= to add them", stacklevel=3)
    return read_tokenizer(origin.metadata)
