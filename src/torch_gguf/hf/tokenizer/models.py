"""Builds each kind of vocabulary's algorithm from the parts that the `tokenizers` library offers."""

import warnings
from collections.abc import Iterator

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from torch_gguf.errors import GGUFError
from torch_gguf.hf.tokenizer.splits import SPLITS, Split
from torch_gguf.hf.tokenizer.vocabulary import TokenType, Vocabulary

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece writes one
_ADVICE = "Load the tokenizer of the model's original repository with transformers.AutoTokenizer instead."


def build_tokenizer(vocabulary: Vocabulary) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether its texts start with BOS when the file does not say."""
    if vocabulary.model in ("none", "no_vocab") or not vocabulary.tokens:
        raise GGUFError("the file holds no tokenizer")
    for key in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"):
        vocabulary.settings.require(key, False)
    if vocabulary.model == "llama":
        tokenizer, adds_bos = _sentencepiece(vocabulary), True
    elif vocabulary.model == "gpt2":
        split = _split_of(vocabulary)
        tokenizer, adds_bos = _byte_level(vocabulary, split), split.adds_bos
    else:
        raise GGUFError(f"the tokenizer model {vocabulary.model!r:.50} is not supported. {_ADVICE}")
    tokenizer.add_tokens(_added_tokens(vocabulary))
    return tokenizer, adds_bos


def pre_tokenizer_for(split: Split) -> pre_tokenizers.PreTokenizer:
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    return pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _ids_of(vocabulary: Vocabulary) -> dict[str, int]:
    """A token that no text can produce, being empty, repeated or invalid UTF-8, still has to keep its id taken."""
    ids: dict[str, int] = {}
    for id, token in enumerate(vocabulary.tokens):
        ids[token if token and token not in ids and _is_unicode(token) else f"[PAD{id}]"] = id
    return ids


def _is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def _added_tokens(vocabulary: Vocabulary) -> list[AddedToken]:
    """The tokens that are picked out of a text before the rest of it is tokenized."""
    ends = set(vocabulary.end_ids(len(vocabulary.tokens)))
    added = []
    for id, (token, type) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=False)):
        special = type in (TokenType.CONTROL, TokenType.UNKNOWN) or id in ends
        if (special or type == TokenType.USER_DEFINED) and _is_unicode(token):
            added.append(AddedToken(token, special=special, normalized=False))
    return added


def _split_of(vocabulary: Vocabulary) -> Split:
    name = vocabulary.settings.optional("pre", str)
    if not name:
        warnings.warn(f"the file names no pre-tokenizer, so its tokens may be wrong. {_ADVICE}", stacklevel=4)
        return SPLITS["default"]
    if name not in SPLITS:
        raise GGUFError(f"the pre-tokenizer {name!r:.50} is not supported. {_ADVICE}")
    return SPLITS[name]


def _byte_level(vocabulary: Vocabulary, split: Split) -> Tokenizer:
    ids = _ids_of(vocabulary)
    merges = []
    for merge in vocabulary.settings.list_of("merges", str):
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids:  # others are left over from a trimmed vocabulary
            merges.append((left, right))
    tokenizer = Tokenizer(BPE(ids, merges, ignore_merges=split.whole_words))
    if vocabulary.settings.get("normalizer.nfc", bool, False):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizer_for(split)
    tokenizer.decoder = decoders.Sequence([*_respellings(vocabulary), decoders.ByteLevel()])
    return tokenizer


def _respellings(vocabulary: Vocabulary) -> Iterator[decoders.Decoder]:
    """Added tokens are plain text, but the byte-level decoder would take one such as "ü" for the name of a byte."""
    alphabet, as_bytes = set(pre_tokenizers.ByteLevel.alphabet()), pre_tokenizer_for(Split(()))
    for text in map(str, _added_tokens(vocabulary)):
        if not text.isascii() and alphabet.issuperset(text):
            pattern = "".join(rf"\x{{{ord(character):x}}}" for character in text)
            yield decoders.Replace(Regex(rf"\A{pattern}\z"), as_bytes.pre_tokenize_str(text)[0][0])


def _sentencepiece(vocabulary: Vocabulary) -> Tokenizer:
    ids = _ids_of(vocabulary)
    scores = vocabulary.settings.list_of("scores", float, [0.0] * len(vocabulary.tokens))
    if len(scores) < len(vocabulary.tokens):
        raise vocabulary.settings.error("scores", "is shorter than the list of tokens")
    unknown = vocabulary.special_id("unknown_token_id", len(vocabulary.tokens))
    unknown_token = next((token for token, id in ids.items() if id == unknown), None)
    tokenizer = Tokenizer(BPE(ids, _merges_by_score(ids, scores), unk_token=unknown_token, byte_fallback=True))

    normalize: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decode: list[decoders.Decoder] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.settings.get("add_space_prefix", bool, True):
        normalize.append(normalizers.Prepend(SPACE))
        decode.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(normalize)
    tokenizer.decoder = decoders.Sequence(decode)
    return tokenizer


def _merges_by_score(ids: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the best-scoring token, and the leftmost of equals.

    BPE's ranks cannot tie. Putting the longer left part first has the same effect where ties occur, in runs of one
    character.
    """
    merges = [
        (token[:cut], token[cut:])
        for token in ids
        for cut in range(1, min(len(token), 256))  # the bound keeps a damaged vocabulary from taking quadratic time
        if token[:cut] in ids and token[cut:] in ids
    ]
    return sorted(merges, key=lambda merge: (-scores[ids[merge[0] + merge[1]]], -len(merge[0]), -len(merge[1])))
