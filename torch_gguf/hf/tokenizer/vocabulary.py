"""A file's tokens, their types, and the ids of the special ones."""

import enum
import functools
from collections.abc import Mapping
from typing import Any

from torch_gguf.hf.architectures.settings import Settings

PREFIX = "tokenizer.ggml."
OWN_PREFIX = "tokenizer.torch_gguf."  # for what GGUF has no key for. llama.cpp passes over these.
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece writes one
ADVICE = "Load the tokenizer of the model's original repository with transformers.AutoTokenizer instead."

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

# The id or the text of the special tokens that a file may leave unsaid.
_DEFAULTS: dict[str, dict[str, int | str]] = {
    "llama": {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    "t5": {"padding_token_id": "<pad>", "eos_token_id": "</s>", "unknown_token_id": "<unk>"},
    "bert": {
        "padding_token_id": "[PAD]",
        "unknown_token_id": "[UNK]",
        "bos_token_id": "[CLS]",
        "seperator_token_id": "[SEP]",
        "mask_token_id": "[MASK]",
    },
}

# Most files record only one of their end tokens, so the others are recognized by their text.
_END_TEXTS = {
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|END_OF_TURN_TOKEN|>",
    "<|calls|>",
    "<|call|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eom|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "_<EOT>",
}
_GLM_ENDS = {"<|user|>", "<|observation|>"}  # GLM ends its turn by opening the next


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
        self.own = Settings(metadata, OWN_PREFIX)
        self.general = Settings(metadata, "general.")
        self.model = settings.get("model", str, "none")
        self.pre = settings.get("pre", str, "")
        self.tokens = settings.list_of("tokens", str, [])
        self.types = settings.list_of("token_type", int, [TokenType.NORMAL.value] * len(self.tokens))
        if len(self.types) < len(self.tokens):
            raise settings.error("token_type", "is shorter than the list of tokens")
        if self.model == "bert":
            self.tokens = list(map(_as_word_piece, self.tokens, self.types))
        elif self.model == "t5":
            self._restore_lost_tokens()

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        """Each token's id.

        In order. A token that no text can produce, being empty, repeated or invalid UTF-8, gets a stand-in.
        """
        ids: dict[str, int] = {}
        for id, token in enumerate(self.tokens):
            if not token or token in ids or not _is_unicode(token):
                token = f"[PAD{id}]"
                while token in ids:
                    token += "_"
            ids[token] = id
        return ids

    def scores(self) -> list[float]:
        scores = self.settings.list_of("scores", float, [0.0] * len(self.tokens))
        if len(scores) < len(self.tokens):
            raise self.settings.error("scores", "is shorter than the list of tokens")
        return scores

    def special_id(self, key: str, vocab_size: int) -> int | None:
        """The id of a special token, if the model has it.

        Converters write -1, or an id past the end, for a token that the model lacks.
        """
        if self.model == "bert":  # its texts lie between CLS and SEP, whatever else the file calls BOS and EOS
            opening = "cls_token_id" if "cls_token_id" in self.settings else key
            key = {"bos_token_id": opening, "eos_token_id": "seperator_token_id"}.get(key, key)
        id = self.settings.optional(key, int)
        if id is None:
            default = _DEFAULTS.get(self.model, {}).get(key, -1)
            id = self.ids.get(default, -1) if isinstance(default, str) else default
        return id if 0 <= id < vocab_size else None

    def special_token(self, key: str) -> str | None:
        id = self.special_id(key, len(self.tokens))
        return None if id is None else list(self.ids)[id]

    def end_ids(self, vocab_size: int) -> list[int]:
        """Every token that ends a generation, the file's EOS first."""
        watched = _END_TEXTS | _GLM_ENDS | {"[gMASK]", "<|message|>"}
        # Converters have typed any of these as normal text. `</s>` really is text in a vocabulary such as Qwen's.
        found = {
            token: id
            for id, token in enumerate(self.tokens[:vocab_size])
            if token in watched and (token != "</s>" or self.types[id] != TokenType.NORMAL)
        }
        texts = _END_TEXTS | _GLM_ENDS if "[gMASK]" in found else _END_TEXTS
        if "<eos>" in found:  # Gemma's `</s>` is an HTML tag
            texts = texts - {"</s>"}
        ids = [self.special_id(key, vocab_size) for key in END_KEYS]
        ids += [id for id in self.settings.list_of("eos_token_ids", int, []) if 0 <= id < vocab_size]  # Ollama's
        ids += [id for token, id in found.items() if token in texts]
        # In gpt-oss's format and in Muse's, one of these only closes the reasoning that comes before the answer.
        pauses = [found.get("<|end|>")] if found.keys() & {"<|call|>", "<|calls|>"} else []
        pauses += [found.get("<|eom|>")] if "<|message|>" in found else []
        return list(dict.fromkeys(id for id in ids if id is not None and id not in pauses))

    def _restore_lost_tokens(self) -> None:
        """Fills in tokens that a file left blank.

        The converter reads only the SentencePiece model, and leaves blanks for what the original adds after it.
        """
        blanks = [id for id in range(len(self.tokens)) if self.types[id] == TokenType.UNUSED]
        if self.tokens[:4] == ["<s>", "<pad>", "</s>", "<unk>"]:  # XLM-R
            lost = {id: "<mask>" for id in blanks if id == self.settings.get("mask_token_id", int, blanks[0])}
        elif blanks[:100] == list(range(32000, 32100)):  # T5, whose sentinels count down
            lost = {id: f"<extra_id_{32099 - id}>" for id in blanks[:100]}
        else:
            return
        self.tokens = [lost.get(id, token) for id, token in enumerate(self.tokens)]
        self.types = [TokenType.CONTROL if id in lost else type for id, type in enumerate(self.types)]


def special_token_ids(metadata: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """The attributes of a model's config from which `generate` learns where to stop and how to pad."""
    vocabulary = Vocabulary(metadata)
    ends = vocabulary.end_ids(vocab_size)
    return {
        "bos_token_id": vocabulary.special_id("bos_token_id", vocab_size),
        "pad_token_id": vocabulary.special_id("padding_token_id", vocab_size),
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
    }


def _as_word_piece(token: str, type: int) -> str:
    """Spells a token as WordPiece does.

    A file marks the pieces that start a word, and WordPiece those that do not. Neither marks `[CLS]`.
    """
    if token.startswith(SPACE) and token != SPACE:
        return token[1:]
    is_bare = type in (TokenType.CONTROL, TokenType.UNKNOWN) or (token.startswith("[") and token.endswith("]"))
    return token if is_bare else f"##{token}"


def _is_unicode(text: str) -> bool:
    return text.isascii() or text.encode(errors="replace").decode() == text
