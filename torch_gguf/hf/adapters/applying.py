"""Applies the adapter that a command's `--lora` names to a model and its tokenizer."""

from pathlib import Path
from typing import Any, NamedTuple

import peft
from transformers import PreTrainedTokenizerFast

from torch_gguf.hf.adapters.loading import load_adapter
from torch_gguf.hf.adapters.peft_folder import SavedAdapter, apply_saved, read_folder
from torch_gguf.hf.adapters.tokens import add_end_tokens, tuned_tokenizer
from torch_gguf.hf.source_file import source_file_of
from torch_gguf.hf.tokenizer import read_tokenizer


class Adapter(NamedTuple):
    path: Path
    saved: SavedAdapter | None  # unless it is a GGUF file

    @property
    def changes_towers(self) -> bool:
        return self.saved is not None and self.saved.changes_towers


class Tuned(NamedTuple):
    wrapper: peft.PeftModel
    tokenizer: PreTrainedTokenizerFast | None  # if the adapter brings its own


def open_adapter(path: Path) -> Adapter:
    """Reads an adapter, so that its faults show before a model is loaded."""
    if not path.exists():
        raise FileNotFoundError(f"no such file or folder: {path}")
    return Adapter(path, read_folder(path) if path.is_dir() else None)


def apply_adapter(model: Any, adapter: Adapter) -> Tuned:
    """Gives a model that came from a file the adapter's layers and end tokens, in place."""
    if adapter.saved is None:
        return Tuned(load_adapter(model, adapter.path), None)
    metadata, was = source_file_of(model).metadata, model.config.get_text_config().vocab_size
    wrapper = apply_saved(model, adapter.saved)
    base = read_tokenizer(metadata) if "tokenizer.ggml.tokens" in metadata else None
    tokenizer = tuned_tokenizer(adapter.path, base, size := model.config.get_text_config().vocab_size)
    if size != was and tokenizer is None and base is not None:
        raise ValueError(f"the adapter has {size} tokens, and the model {was}; save its tokenizer in {adapter.path}")
    add_end_tokens(model, adapter.path, tokenizer)
    return Tuned(wrapper, tokenizer)
