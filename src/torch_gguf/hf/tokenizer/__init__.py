"""`load_tokenizer`: a file's vocabulary as a stock transformers tokenizer."""

import os
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerFast

from torch_gguf.file import GGUFFile
from torch_gguf.hf.settings import Settings, naming
from torch_gguf.hf.source import HUB_OPTIONS, find_file
from torch_gguf.hf.tokenizer.models import build_tokenizer
from torch_gguf.hf.tokenizer.vocabulary import SPECIAL_KEYS, Vocabulary


def load_tokenizer(
    source: str | os.PathLike[str], gguf_file: str | None = None, **options: Any
) -> PreTrainedTokenizerFast:
    """Loads the tokenizer in a GGUF file, with its special tokens and chat templates. Any architecture will do.

    `source`, `gguf_file` and the Hub's options are as in `from_pretrained`. Other options, such as `padding_side`, go
    to the tokenizer.

    Raises:
        GGUFError: if the file is damaged, holds no tokenizer, or holds one that is not supported.
    """
    file = GGUFFile(find_file(source, gguf_file, **{name: options.pop(name) for name in HUB_OPTIONS & options.keys()}))
    with naming(file.path):
        tokenizer = read_tokenizer(file.metadata, **options)
    tokenizer.name_or_path = os.fspath(source)
    return tokenizer


def read_tokenizer(metadata: Mapping[str, Any], **options: Any) -> PreTrainedTokenizerFast:
    vocabulary = Vocabulary(metadata)
    backend, adds_bos = build_tokenizer(vocabulary)
    ids = {name: vocabulary.special_id(key, len(vocabulary.tokens)) for name, key in SPECIAL_KEYS.items()}
    architecture = Settings(metadata, "general.").get("architecture", str, "")
    recorded = {
        **{name: backend.id_to_token(id) for name, id in ids.items() if id is not None},
        "add_bos_token": vocabulary.settings.get("add_bos_token", bool, adds_bos),
        "add_eos_token": vocabulary.settings.get("add_eos_token", bool, False),
        "chat_template": _chat_templates(metadata),
        "model_max_length": Settings(metadata, f"{architecture}.").optional("context_length", int),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return PreTrainedTokenizerFast(tokenizer_object=backend, **(recorded | options))


def _chat_templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    default = Settings(metadata, "tokenizer.").optional("chat_template", str)
    others = Settings(metadata, "tokenizer.chat_template.")
    named = {name: others.get(name, str) for name in others.unread()}
    return ({"default": default} if default else {}) | named if named else default
