"""A file's tokens, their types, and the ids of the special ones."""

import enum
from collections.abc import Mapping
from typing import Any

from torch_gguf.hf.settings import Settings

PREFIX = "tokenizer.ggml."

# transformers' name for each special token, and the key of its id. The misspelling is GGUF's.
SPECIAL_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
    "sep_token": "seperator_token_id",
    "mask_token": "mask_token_id",
}
END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
_SENTENCEPIECE_DEFAULTS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

# Most files record only one of their end tokens, so the others have to be known by sight.
_END_TEXTS = {
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<eos>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}


class TokenType(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.settings = settings = Settings(metadata, PREFIX)
        self.model = settings.get("model", str, "none")
        self.tokens = settings.list_of("tokens", str, [])
        self.types = settings.list_of("token_type", int, [TokenType.NORMAL.value] * len(self.tokens))
        if len(self.types) < len(self.tokens):
            raise settings.error("token_type", "is shorter than the list of tokens")

    def special_id(self, key: str, vocab_size: int) -> int | None:
        """Converters write -1, or an id past the end, for a token that the model lacks."""
        default = _SENTENCEPIECE_DEFAULTS.get(key, -1) if self.model == "llama" else -1
        id = self.settings.get(key, int, default)
        return id if 0 <= id < vocab_size else None

    def end_ids(self, vocab_size: int) -> list[int]:
        """Every token that ends a generation, the file's EOS first."""
        recorded = [self.special_id(key, vocab_size) for key in END_KEYS]
        # Old converters typed `<|im_end|>` as normal text. `</s>` really is text in a vocabulary such as Qwen's.
        recognized = [
            id
            for id, token in enumerate(self.tokens[:vocab_size])
            if token in _END_TEXTS and (token.startswith("<|") or self.types[id] != TokenType.NORMAL)
        ]
        return list(dict.fromkeys(id for id in recorded + recognized if id is not None))


def special_token_ids(metadata: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """The attributes of a model's config from which `generate` learns where to stop and how to pad."""
    vocabulary = Vocabulary(metadata)
    ends = vocabulary.end_ids(vocab_size)
    return {
        "bos_token_id": vocabulary.special_id("bos_token_id", vocab_size),
        "pad_token_id": vocabulary.special_id("padding_token_id", vocab_size),
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
    }
