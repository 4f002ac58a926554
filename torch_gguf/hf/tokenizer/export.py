"""A transformers tokenizer as GGUF metadata."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import cached_file

from torch_gguf.file.values import ValueType, remember_type
from torch_gguf.hf.tokenizer.kinds import kind_keys
from torch_gguf.hf.tokenizer.models import build_tokenizer
from torch_gguf.hf.tokenizer.original import PROBE, Original, inexpressible
from torch_gguf.hf.tokenizer.special import MATCHING, added_tokens
from torch_gguf.hf.tokenizer.vocabulary import END_KEYS, OWN_PREFIX, PREFIX, SPECIAL_KEYS, TokenType, Vocabulary

# What the splits' probe leaves out: long runs, which show the order of merges, and text that normalizers change.
_MORE = "".join(f"a{' ' * count}the" for count in (2, 3, 5, 18, 37)) + "\n\n\n---- ====== CAFÉ cafe\u0301 \ufb01n"


def checkpoint_tokenizer(source: str | os.PathLike[str]) -> PreTrainedTokenizerFast:
    """The tokenizer in a folder or a Hub repository. None of the checkpoint's code is run.

    A tokenizer's class rebuilds it from defaults, which can drop steps of the saved one. Yet only the class reads the
    older files, and often only the class knows which token is EOS.
    """
    try:
        is_saved = cached_file(source, "tokenizer.json") is not None
    except OSError:
        is_saved = False
    try:
        by_class = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (ValueError, OSError, ImportError):
        if not is_saved:
            raise
        return PreTrainedTokenizerFast.from_pretrained(source)
    if not is_saved:
        if not isinstance(by_class, PreTrainedTokenizerFast):
            raise ValueError(f"{source} has no tokenizer.json, and its {type(by_class).__name__} cannot make one")
        if len(by_class) <= len(by_class.added_tokens_decoder) + 1:  # given no files, a class makes up a stub
            raise ValueError(f"{source} holds no tokenizer")
        return by_class
    tokenizer = PreTrainedTokenizerFast.from_pretrained(source)
    added = tokenizer.get_added_vocab()
    for name in (*SPECIAL_KEYS, "cls_token"):
        if getattr(tokenizer, name) is None and (token := getattr(by_class, name)) in added:
            setattr(tokenizer, name, token)
    return tokenizer


def write_tokenizer(tokenizer: PreTrainedTokenizerFast, vocab_size: int, end_ids: Sequence[int]) -> dict[str, Any]:
    """The metadata for a model with `vocab_size` embeddings, which stops at `end_ids`."""
    original = Original(tokenizer, vocab_size)
    keys = _special_keys(tokenizer, vocab_size)
    keys |= kind_keys(original, keys)
    metadata = {PREFIX + key: value for key, value in keys.items()}
    metadata |= _end_keys(metadata, [keys.get("eos_token_id"), tokenizer.eos_token_id, *end_ids], vocab_size)
    metadata |= {OWN_PREFIX + key: value for key, value in _own_keys(tokenizer, original, Vocabulary(metadata)).items()}
    _check_ids(tokenizer, original, Vocabulary(metadata))
    return metadata | _template_keys(tokenizer.chat_template)


def _special_keys(tokenizer: PreTrainedTokenizerFast, vocab_size: int) -> dict[str, Any]:
    """The metadata for the special tokens.

    A file frames a text with BOS and EOS, so the tokens that do it here get those names, whatever their own.
    """
    named = {key: getattr(tokenizer, f"{name}_id") for name, key in SPECIAL_KEYS.items()}
    keys: dict[str, Any] = {key: id for key, id in named.items() if id is not None and id < vocab_size}
    framed = tokenizer("a", return_special_tokens_mask=True)
    ids, mask = framed["input_ids"], framed["special_tokens_mask"]
    if 0 not in mask:
        raise inexpressible("it gives no token for a letter")
    opening, closing = ids[: mask.index(0)], ids[len(ids) - mask[::-1].index(0) :]
    for end, frame in ("bos", opening), ("eos", closing):
        if len(frame) > 1:
            raise inexpressible("it frames a text with tokens other than BOS and EOS")
        if frame and frame[0] >= vocab_size:
            raise ValueError(f"every text gets the token {frame[0]}, but the model has only {vocab_size} embeddings")
        keys |= {f"add_{end}_token": bool(frame)} | {f"{end}_token_id": id for id in frame}

    # RoBERTa puts a separator between the first text's EOS and the second text.
    pair = tokenizer("a", "a", return_special_tokens_mask=True)
    following, is_frame = (pair[field][len(ids) : len(ids) + 1] for field in ("input_ids", "special_tokens_mask"))
    if any(is_frame) and (following != opening or following == closing):
        return keys | {"add_sep_token": True, "seperator_token_id": following[0]}
    return keys | {"add_sep_token": False}


def with_end_ids(metadata: dict[str, Any], end_ids: Sequence[int], vocab_size: int) -> dict[str, Any]:
    """A file's keys, changed so that it stops at `end_ids`, unless those are the ends that it has."""
    vocabulary = Vocabulary(metadata)
    if not end_ids or set(end_ids) == set(vocabulary.end_ids(vocab_size)):
        return metadata
    eos = vocabulary.special_id("eos_token_id", vocab_size)
    is_needed = eos in end_ids or vocabulary.settings.get("add_eos_token", bool, False)  # It may close every text.
    others = {
        key: value for key, value in metadata.items() if key.removeprefix(PREFIX) not in (*END_KEYS, "eos_token_ids")
    }
    return others | _end_keys(others, [eos if is_needed else None, *end_ids], vocab_size)


def _end_keys(metadata: dict[str, Any], ids: Sequence[int | None], vocab_size: int) -> dict[str, Any]:
    """The metadata for the tokens that end a generation.

    llama.cpp has three keys for them. When those are too few, they go to the tokens whose text is unfamiliar, and
    Ollama's list holds all.
    """
    ends = list(dict.fromkeys(id for id in ids if id is not None and 0 <= id < vocab_size))
    keys: dict[str, Any] = {}
    if len(ends) > len(END_KEYS):
        known = Vocabulary(metadata).end_ids(vocab_size)
        ends[1:] = sorted(ends[1:], key=known.__contains__)
        if lost := [id for id in ends[len(END_KEYS) :] if id not in known]:
            warnings.warn(f"llama.cpp reads only three end tokens, so it will not stop at {lost}", stacklevel=3)
            keys["eos_token_ids"] = remember_type(ends, ValueType.INT32)
    return {PREFIX + key: id for key, id in (dict(zip(END_KEYS, ends, strict=False)) | keys).items()}


def _own_keys(tokenizer: PreTrainedTokenizerFast, original: Original, vocabulary: Vocabulary) -> dict[str, Any]:
    """The settings that GGUF has no key for, where a reader would otherwise assume others."""
    keys: dict[str, Any] = {}
    assumed = {vocabulary.ids[token.content]: token for token in added_tokens(vocabulary)}
    for flag in MATCHING:
        ids = sorted(id for id, token in original.added.items() if id in assumed and getattr(token, flag))
        if ids != [id for id, token in assumed.items() if getattr(token, flag)]:
            keys[f"{flag}_ids"] = remember_type(ids, ValueType.INT32)
    if tokenizer.clean_up_tokenization_spaces and original.model["type"] != "BPE":  # for which transformers ignores it
        keys["clean_up_spaces"] = True
    if vocabulary.model == "t5" and TokenType.BYTE in original.types:
        if original.model.get("byte_fallback"):
            warnings.warn("llama.cpp's Unigram has no byte fallback: there, a rare character is unknown", stacklevel=3)
        else:
            keys["byte_fallback"] = False
    return keys


def _check_ids(tokenizer: PreTrainedTokenizerFast, original: Original, vocabulary: Vocabulary) -> None:
    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    text = PROBE + _MORE  # ends in a letter, since the forms of one Unigram disagree about a last space
    if "Precompiled" in original.steps:  # the library maps CRLF as one character, unlike SentencePiece and a file
        text = text.replace("\r\n", "\n")
    if build_tokenizer(vocabulary).encode(text).ids != encode(text):
        raise inexpressible("the converted one would give other token ids")


def _template_keys(templates: str | dict[str, str] | None) -> dict[str, Any]:
    named = {"default": templates} if isinstance(templates, str) else dict(templates or {})
    keys: dict[str, Any] = {"tokenizer.chat_template": named.pop("default")} if "default" in named else {}
    if named:
        keys["tokenizer.chat_templates"] = list(named)
    return keys | {f"tokenizer.chat_template.{name}": template for name, template in named.items()}
