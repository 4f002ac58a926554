"""Reads what a file needs from a transformers tokenizer: its tokens and their types, its model, and its steps."""

import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedTokenizerFast

from torch_gguf.hf.tokenizer.vocabulary import TokenType

# A text on which the known pre-tokenizers all differ.
PROBE = (
    "It's 1234567 or 3.14, isn't it? Ali'nin O'Toole I'LL see camelCase/paths_(x)!!\n/\n  two  spaces  7\t\r\n\r\n"
    "`a+b`=$5^2 <=> naïve 中文字 日本語です 한국어 Привет नमस्ते ½ 🦙 a\u200db 2\n      x\n   "
)
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_PADDING = re.compile(r"\[PAD\d+\]")


class Original:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, vocab_size: int) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise inexpressible(f"a {type(tokenizer).__name__} is not built on the tokenizers library")
        self.backend = tokenizer.backend_tokenizer
        saved = json.loads(self.backend.to_str())
        self.model: dict[str, Any] = saved["model"]
        self.steps = {step["type"]: step for part in ("normalizer", "pre_tokenizer") for step in _steps(saved[part])}
        added, ids = self.backend.get_added_tokens_decoder(), self.backend.get_vocab()

        if beyond := sorted(id for id in ids.values() if id >= vocab_size):
            limit = f"the model has only {vocab_size} embeddings"
            if base := [id for id in beyond if id not in added]:
                raise ValueError(f"the tokenizer has a token {base[-1]}, but {limit}")
            names = ", ".join(repr(added[id].content) for id in beyond[:4]) + (", ..." if len(beyond) > 4 else "")
            warnings.warn(f"{limit}, so these added tokens are left out: {names}", stacklevel=3)
        self.added = {id: token for id, token in added.items() if id < vocab_size}

        self.tokens, self.types = [f"[PAD{id}]" for id in range(vocab_size)], [TokenType.UNUSED] * vocab_size
        has_bytes = self.model["type"] != "WordPiece" and "ByteLevel" not in self.steps
        for token, id in ids.items():
            if id < vocab_size:
                self.tokens[id] = token
                if not _PADDING.fullmatch(token):  # a tokenizer that came from a file has some already
                    self.types[id] = TokenType.BYTE if has_bytes and _BYTE.fullmatch(token) else TokenType.NORMAL
        for id, whole in self.added.items():
            self.tokens[id] = whole.content
            self.types[id] = TokenType.CONTROL if whole.special else TokenType.USER_DEFINED

    def normalize(self, text: str) -> str:
        return self.backend.normalizer.normalize_str(text) if self.backend.normalizer else text

    def words(self, text: str) -> list[str]:
        cut = self.backend.pre_tokenizer
        return [word for word, _ in cut.pre_tokenize_str(text)] if cut else [text]

    def prepend_scheme(self) -> str:
        """Where a space is put: before every stretch of text between added tokens, before the first, or never."""
        return "always" if "Prepend" in self.steps else self.steps.get("Metaspace", {}).get("prepend_scheme", "never")


def inexpressible(reason: str) -> ValueError:
    return ValueError(f"GGUF cannot express this tokenizer: {reason}")


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        for part in step.get("normalizers") or step.get("pretokenizers") or ():
            yield from _steps(part)
    elif step:
        yield step
