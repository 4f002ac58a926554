"""Added tokens, which are matched whole in a text, and special tokens such as BOS, which are put around it."""

import re
from typing import Any

from tokenizers import AddedToken, processors
from transformers import PreTrainedTokenizerFast

from torch_gguf.hf.tokenizer.splits import SPLITS
from torch_gguf.hf.tokenizer.vocabulary import SPECIAL_KEYS, TokenType, Vocabulary

# Converters that typed the end of a turn as normal text did the same to these.
_TURN_OPENINGS = ("<start_of_turn>", "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<|turn>")
MATCHING = ("lstrip", "rstrip", "single_word")  # the flags of an added token that say how it is found in a text
_MASK_TAKES_SPACE = ("roberta-bpe", "modern-bert", "jina-v2-code", "jina-v2-de", "jina-v2-es")


def added_tokens(vocabulary: Vocabulary) -> list[AddedToken]:
    """The tokens that are picked out of a text before the rest of it is tokenized.

    Some take the white space beside them along. Only our own files record which, so the usual ones are known here.
    """
    ends = set(vocabulary.end_ids(len(vocabulary.tokens)))
    masks = ("<mask>", "[MASK]") if vocabulary.model == "t5" or vocabulary.pre in _MASK_TAKES_SPACE else ()
    is_phi3, special_types = _is_phi3(vocabulary), (TokenType.CONTROL, TokenType.UNKNOWN)
    recorded = {
        flag: set(vocabulary.own.list_of(f"{flag}_ids", int, []))
        for flag in MATCHING
        if f"{flag}_ids" in vocabulary.own
    }
    added = []
    for id, (token, type) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=False)):
        special = type in special_types or id in ends or (type == TokenType.NORMAL and token in _TURN_OPENINGS)
        if (special or type == TokenType.USER_DEFINED) and token in vocabulary.ids:
            rstrip = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            normalized = vocabulary.model == "bert" and not special  # a word added to an uncased BERT has no case
            flags = {"lstrip": token in masks, "rstrip": rstrip} | {flag: id in ids for flag, ids in recorded.items()}
            added.append(AddedToken(token, special=special, normalized=normalized, **flags))
    return added


def special_options(vocabulary: Vocabulary) -> dict[str, Any]:
    """The arguments that name a tokenizer's special tokens, and say which of them frame a text."""
    settings, model = vocabulary.settings, vocabulary.model
    names = {name: token for name, key in SPECIAL_KEYS.items() if (token := vocabulary.special_token(key)) is not None}
    if _is_encoder(vocabulary) and "bos_token" in names:
        names["cls_token"] = names["bos_token"]
    if model == "t5" and "<mask>" in vocabulary.ids:
        names.setdefault("mask_token", "<mask>")

    split = SPLITS.get(vocabulary.pre) if model == "gpt2" else None
    opens = model == "llama" or _is_encoder(vocabulary) or (split is not None and split.adds_bos)
    closes = model == "t5" or _is_encoder(vocabulary)
    # Gemma 4 fails without BOS, though its first files said to leave it out.
    adds_bos = settings.get("add_bos_token", bool, opens) or "gemma4" in (model, vocabulary.pre)
    adds_eos = settings.get("add_eos_token", bool, closes)
    if model == "bert":  # its EOS is SEP, so either flag asks for it
        adds_eos = adds_eos or settings.get("add_sep_token", bool, True)
    inputs = ["input_ids", *["token_type_ids"] * _has_segments(vocabulary), "attention_mask"]
    return names | {"add_bos_token": adds_bos, "add_eos_token": adds_eos, "model_input_names": inputs}


def frame_pairs(tokenizer: PreTrainedTokenizerFast, vocabulary: Vocabulary) -> None:
    """Sets how special tokens surround a pair of texts.

    transformers frames each text of a pair by itself. An encoder wants one frame, with a separator inside it.
    """
    settings, is_encoder = vocabulary.settings, _is_encoder(vocabulary)
    # RoBERTa and XLM-R put SEP after the first text's EOS. BERT has just the one.
    adds_sep = settings.get("add_sep_token", bool, is_encoder and tokenizer.sep_token == "</s>")
    if not is_encoder and not adds_sep:
        return
    if vocabulary.model == "bert" and not settings.get("add_eos_token", bool, True):
        adds_sep = False  # it already stands in for EOS
    bos, eos = ["bos"] * tokenizer.add_bos_token, ["eos"] * tokenizer.add_eos_token
    sep = ["sep"] * (adds_sep and tokenizer.sep_token is not None)
    first, second = [*bos, "$A", *eos], [f"{piece}:{_has_segments(vocabulary):d}" for piece in ("$B", *eos)]
    tokens = [
        {"id": name, "ids": [getattr(tokenizer, f"{name}_token_id")], "tokens": [getattr(tokenizer, f"{name}_token")]}
        for name in bos + eos + sep
    ]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(first, first + sep + second, tokens)


def _is_encoder(vocabulary: Vocabulary) -> bool:
    return vocabulary.model == "bert" or "token_type_count" in vocabulary.settings


def _has_segments(vocabulary: Vocabulary) -> bool:
    return vocabulary.settings.get("token_type_count", int, 2 if vocabulary.model == "bert" else 1) > 1


def _is_phi3(vocabulary: Vocabulary) -> bool:
    """Whether this is Phi-3's vocabulary.

    Some of its files have the architecture `llama`. Phi-4 has Phi-3's architecture, but another tokenizer.
    """
    names = " ".join(vocabulary.general.get(key, str, "") for key in ("architecture", "name"))
    return vocabulary.model == "llama" and bool(re.search(r"\bphi([-_ ]?3|moe)", names, re.IGNORECASE))
