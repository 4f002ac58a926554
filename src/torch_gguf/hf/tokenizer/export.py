"""A transformers tokenizer as GGUF metadata."""

import json
import re
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from torch_gguf.hf.tokenizer.bpe import pre_tokenizer_for
from torch_gguf.hf.tokenizer.models import build_tokenizer
from torch_gguf.hf.tokenizer.splits import SPLITS
from torch_gguf.hf.tokenizer.vocabulary import END_KEYS, PREFIX, SPACE, SPECIAL_KEYS, TokenType, Vocabulary

# A text on which the known pre-tokenizers all differ.
_PROBE = (
    "It's 1234567 or 3.14, isn't it? I'LL see camelCase/paths_(x)!!\n/\n  two  spaces  7\t\r\n\r\n"
    "`a+b`=$5^2 <=> naïve 中文字 日本語です 한국어 Привет नमस्ते ½ 🦙\n   "
)


def write_tokenizer(tokenizer: PreTrainedTokenizerFast, vocab_size: int, end_ids: Sequence[int]) -> dict[str, Any]:
    """The metadata for a model with `vocab_size` embeddings, which stops at `end_ids`."""
    backend = tokenizer.backend_tokenizer
    model = json.loads(backend.to_str())["model"]
    if model["type"] != "BPE":
        raise ValueError(f"a tokenizer of type {model['type']} cannot be written, only BPE")
    if (highest := max(backend.get_vocab().values())) >= vocab_size:
        raise ValueError(f"the tokenizer has a token {highest}, but the model has only {vocab_size} embeddings")

    keys = _token_keys(backend, vocab_size, model["byte_fallback"]) | _special_keys(tokenizer, end_ids)
    keys |= _sentencepiece_keys(backend, model, keys["tokens"]) if model["byte_fallback"] else _bpe_keys(backend, model)
    metadata = {PREFIX + key: value for key, value in keys.items()}
    rebuilt = build_tokenizer(Vocabulary(metadata))
    if rebuilt.encode(_PROBE).ids != tokenizer.encode(_PROBE, add_special_tokens=False):
        raise ValueError("GGUF cannot express this tokenizer: the converted one would give other token ids")
    return metadata | _template_keys(tokenizer.chat_template)


def _token_keys(backend: Tokenizer, vocab_size: int, has_byte_tokens: bool) -> dict[str, Any]:
    tokens, types = [f"[PAD{id}]" for id in range(vocab_size)], [TokenType.UNUSED] * vocab_size
    for token, id in backend.get_vocab().items():
        is_byte = has_byte_tokens and re.fullmatch("<0x[0-9A-F]{2}>", token)
        tokens[id], types[id] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    for id, added in backend.get_added_tokens_decoder().items():
        types[id] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    return {"tokens": tokens, "token_type": [int(type) for type in types]}


def _special_keys(tokenizer: PreTrainedTokenizerFast, end_ids: Sequence[int]) -> dict[str, Any]:
    keys = {key: id for name, key in SPECIAL_KEYS.items() if (id := getattr(tokenizer, f"{name}_id")) is not None}
    ends = dict.fromkeys(id for id in (tokenizer.eos_token_id, *end_ids) if id is not None)
    keys |= dict(zip(END_KEYS, ends, strict=False))
    bare, framed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    adds_bos, adds_eos = framed[0] != bare[0], framed[-1] != bare[-1]
    if framed != [tokenizer.bos_token_id] * adds_bos + bare + [tokenizer.eos_token_id] * adds_eos:
        raise ValueError("GGUF cannot express this tokenizer: it frames a text with tokens other than BOS and EOS")
    return keys | {"add_bos_token": adds_bos, "add_eos_token": adds_eos}


def _bpe_keys(backend: Tokenizer, model: dict[str, Any]) -> dict[str, Any]:
    """A file can only name its pre-tokenizer, so this finds a known one that cuts text in the same places."""

    def words(pre_tokenizer: Any) -> list[str]:
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(_PROBE)] if pre_tokenizer else []

    alike = [name for name, split in SPLITS.items() if words(pre_tokenizer_for(split)) == words(backend.pre_tokenizer)]
    if not alike:
        raise ValueError("GGUF cannot express this tokenizer: it splits text unlike any supported pre-tokenizer")
    name = max(alike, key=lambda name: SPLITS[name].whole_words == model["ignore_merges"])
    keys: dict[str, Any] = {"model": "gpt2", "pre": name, "merges": [" ".join(merge) for merge in model["merges"]]}
    if backend.normalizer and backend.normalizer.normalize_str("e\N{COMBINING ACUTE ACCENT}") == "é":
        keys["normalizer.nfc"] = True
    return keys


def _sentencepiece_keys(backend: Tokenizer, model: dict[str, Any], tokens: list[str]) -> dict[str, Any]:
    """Only the order of the scores matters, and the merges still have it."""
    first_rank = {"".join(merge): rank for rank, merge in reversed(list(enumerate(model["merges"])))}
    return {
        "model": "llama",
        "pre": "default",
        "scores": [-float(first_rank.get(token, len(model["merges"]))) for token in tokens],
        "add_space_prefix": backend.encode("a", add_special_tokens=False).tokens[0].startswith(SPACE),
    }


def _template_keys(templates: str | dict[str, str] | None) -> dict[str, Any]:
    named = {"default": templates} if isinstance(templates, str) else dict(templates or {})
    keys: dict[str, Any] = {"tokenizer.chat_template": named.pop("default")} if "default" in named else {}
    if named:
        keys["tokenizer.chat_templates"] = list(named)
    return keys | {f"tokenizer.chat_template.{name}": template for name, template in named.items()}
