"""`load_tokenizer`: a file's vocabulary as a stock transformers tokenizer."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerFast

from torch_gguf.errors import naming
from torch_gguf.hf.architectures.dialects import translate
from torch_gguf.hf.architectures.settings import Settings
from torch_gguf.hf.tokenizer.models import build_tokenizer
from torch_gguf.hf.tokenizer.special import frame_pairs, special_options
from torch_gguf.hf.tokenizer.templates import chat_templates
from torch_gguf.hf.tokenizer.vocabulary import Vocabulary
from torch_gguf.sources.finding import find_header, take_hub_options


def load_tokenizer(
    source: str | os.PathLike[str], gguf_file: str | None = None, **options: Any
) -> PreTrainedTokenizerFast:
    """Loads the tokenizer in a GGUF file, with its special tokens and chat templates. Any architecture will do.

    Args:
        source, gguf_file: as in `from_pretrained`.
        options: the Hub's options, as in `from_pretrained`. Others, such as `padding_side`, go to the tokenizer.

    Returns:
        A stock transformers tokenizer.

    Raises:
        GGUFError: if the file is damaged, holds no tokenizer, or holds one that is not supported.

    Example:
        >>> tokenizer = tg.load_tokenizer("model.gguf")
        >>> tokenizer.decode(tokenizer.encode("Hello, world!"), skip_special_tokens=True)
        'Hello, world!'
    """
    shard = find_header(source, gguf_file, **take_hub_options(options))
    with naming(shard.path):
        tokenizer = read_tokenizer(translate(shard.header.metadata, {})[0], **options)
    tokenizer.name_or_path = os.fspath(source)
    return tokenizer


def read_tokenizer(metadata: Mapping[str, Any], **options: Any) -> PreTrainedTokenizerFast:
    vocabulary = Vocabulary(metadata)
    backend = build_tokenizer(vocabulary)
    architecture = vocabulary.general.get("architecture", str, "")
    special = special_options(vocabulary)
    recorded = {
        **special,
        "chat_template": chat_templates(metadata, special.get("bos_token") if special["add_bos_token"] else None),
        "model_max_length": Settings(metadata, f"{architecture}.").optional("context_length", int),
        "clean_up_tokenization_spaces": vocabulary.own.get("clean_up_spaces", bool, False),
    }
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=_Uncopied(backend), **(recorded | options))
    frame_pairs(tokenizer, vocabulary)
    return tokenizer


class _Uncopied(NamedTuple):
    """Hands a backend to transformers, which would otherwise copy it. That takes as long as building it."""

    backend: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.backend
