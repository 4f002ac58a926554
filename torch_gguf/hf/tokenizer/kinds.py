"""Chooses the kind of vocabulary that a tokenizer is written as, and makes the keys of that kind."""

import base64
from collections.abc import Mapping
from typing import Any

from torch_gguf.file.values import ValueType, remember_type
from torch_gguf.hf.tokenizer.original import Original, inexpressible
from torch_gguf.hf.tokenizer.split_names import name_split
from torch_gguf.hf.tokenizer.splits import NFC_FAMILIES
from torch_gguf.hf.tokenizer.unigram import white_space_map
from torch_gguf.hf.tokenizer.vocabulary import SPACE, TokenType

# llama.cpp hides control tokens from its chat parser, which has to see these.
_GEMMA4_VISIBLE = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
}


def kind_keys(original: Original, special: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata that says what kind of tokenizer this is.

    `special` has the keys of the special tokens. The result may overrule some.
    """
    kind = original.model["type"]
    if kind == "WordPiece":
        keys = _word_piece(original, special)
    elif kind == "Unigram":
        keys = _unigram(original)
    elif kind != "BPE":
        raise inexpressible(f"it is of type {kind}, not BPE, Unigram or WordPiece")
    elif original.model["byte_fallback"] and "ByteLevel" not in original.steps:
        keys = _over_characters(original, special)
    else:
        keys = {"model": "gpt2", "pre": name_split(original), "merges": _merges(original)}
    if "NFC" in original.steps or keys.get("pre") in NFC_FAMILIES:
        keys["normalizer.nfc"] = "NFC" in original.steps
    return {"tokens": original.tokens} | keys | {"token_type": list(map(int, keys.get("token_type", original.types)))}


def _word_piece(original: Original, special: Mapping[str, Any]) -> dict[str, Any]:
    if not special["add_bos_token"] or not special["add_eos_token"]:
        raise inexpressible("it is a WordPiece that does not put a text between CLS and SEP")
    prefix = original.model["continuing_subword_prefix"]

    def spelled(token: str, type: TokenType) -> str:
        if type in (TokenType.CONTROL, TokenType.UNUSED):
            return token
        return token.removeprefix(prefix) if token.startswith(prefix) and token != prefix else SPACE + token

    tokens = list(map(spelled, original.tokens, original.types))
    if len(set(tokens)) < len(tokens):
        raise inexpressible(f"two of its word pieces are the same once {SPACE} marks the start of a word")
    return {
        "model": "bert",
        "pre": "default",
        "tokens": tokens,
        "unknown_token_id": _unknown(original, original.backend.token_to_id(original.model["unk_token"])),
        "seperator_token_id": special["eos_token_id"],
        "normalizer.lowercase": original.normalize("A") == "a",
        "normalizer.strip_accents": original.normalize("é") == "e",
    }


def _unigram(original: Original) -> dict[str, Any]:
    unknown, types = _unknown(original, original.model["unk_id"]), list(original.types)
    types[unknown] = TokenType.UNKNOWN
    listed, never = dict(original.model["vocab"]), -10000.0  # llama.cpp matches unused tokens too
    scores = [
        float(listed[token]) if type == TokenType.NORMAL else never if type == TokenType.UNUSED else 0.0
        for token, type in zip(original.tokens, types, strict=True)
    ]
    single, double = (original.words(original.normalize(text)) for text in ("a a", "a  a"))
    keys = {"model": "t5", "pre": "default", "token_type": types, "scores": scores, "unknown_token_id": unknown}
    keys |= _prefix_keys(original) | {"remove_extra_whitespaces": single == double}
    if character_map := original.steps.get("Precompiled", {}).get("precompiled_charsmap"):
        keys["precompiled_charsmap"] = remember_type(list(base64.b64decode(character_map)), ValueType.UINT8)
    elif "WhitespaceSplit" in original.steps:  # it cuts at tabs and line ends too
        keys["precompiled_charsmap"] = remember_type(list(white_space_map()), ValueType.UINT8)
    return keys


def _over_characters(original: Original, special: Mapping[str, Any]) -> dict[str, Any]:
    merges, scheme = original.model["merges"], original.prepend_scheme()
    first_rank = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    tokens, types = list(original.tokens), list(original.types)
    # A file's user-defined tokens are plain text, but Gemma's runs of spaces are added in SentencePiece's spelling.
    for id, added in original.added.items():
        if SPACE in added.content and not added.special:
            if added.normalized and scheme == "never":
                tokens[id] = added.content.replace(SPACE, " ")
            elif added.content in first_rank:
                types[id] = TokenType.NORMAL
    keys: dict[str, Any] = {"tokens": tokens, "token_type": types} | _prefix_keys(original)

    if scheme == "never" and "<turn|>" in tokens and "bos_token_id" in special:
        for id in original.added:
            if tokens[id] in _GEMMA4_VISIBLE:
                types[id] = TokenType.USER_DEFINED
        return keys | {"model": "gemma4", "merges": _merges(original), "add_bos_token": True}
    if scheme != "always" and _needs_listed_merges(original, first_rank):
        pre = "domyn-small" if scheme == "first" else "sarvam-moe"
        return keys | {"model": "gpt2", "pre": pre, "merges": _merges(original), "add_space_prefix": False}

    if (unknown := original.model["unk_token"]) in tokens:
        keys["unknown_token_id"] = tokens.index(unknown)
        types[keys["unknown_token_id"]] = TokenType.UNKNOWN
    # Only the order of the scores matters, and the merges still have it.
    scores = [-float(first_rank.get(token, len(merges))) for token in original.tokens]
    return keys | {"model": "llama", "pre": "default", "scores": scores}


def _needs_listed_merges(original: Original, merged: Mapping[str, int]) -> bool:
    """Whether scores alone would give other merges.

    Scores would join any two parts of a token, where a list can leave some out.
    """
    if any("\n" in token and token.strip("\n") for token in merged):
        return False  # llama.cpp applies a list to each line by itself
    pieces = {token for token, type in zip(original.tokens, original.types, strict=True) if type == TokenType.NORMAL}
    listed = set(map(tuple, original.model["merges"]))
    return any(
        token[:cut] in pieces and token[cut:] in pieces and (token[:cut], token[cut:]) not in listed
        for token in pieces
        for cut in range(1, len(token))
    )


def _prefix_keys(original: Original) -> dict[str, Any]:
    scheme = original.prepend_scheme()
    return {"add_space_prefix": scheme != "never"} | ({"metaspace.prepend_scheme": scheme} if scheme == "first" else {})


def _merges(original: Original) -> list[str]:
    return [" ".join(merge) for merge in original.model["merges"]]


def _unknown(original: Original, id: int | None) -> int:
    if id is None or id >= len(original.tokens):
        raise inexpressible(f"it is a {original.model['type']} with no token for unknown text")
    return id
