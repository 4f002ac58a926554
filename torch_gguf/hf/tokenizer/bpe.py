"""The three kinds of BPE: over bytes, over characters with listed merges, and over characters with scores."""

import warnings
from collections.abc import Iterator

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from torch_gguf.errors import GGUFError
from torch_gguf.hf.tokenizer.spaces import mark_spaces
from torch_gguf.hf.tokenizer.special import added_tokens
from torch_gguf.hf.tokenizer.splits import SPLITS, UNSPLIT, Split
from torch_gguf.hf.tokenizer.vocabulary import ADVICE, SPACE, Vocabulary


def by_pre_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    if vocabulary.pre in UNSPLIT:
        return by_character(vocabulary)
    if builder := _OVER_CHARACTERS.get(vocabulary.pre):
        return builder(vocabulary)
    if vocabulary.pre in ("", "default"):  # which no model was trained with
        warnings.warn(f"the file names no pre-tokenizer, so its tokens may be wrong. {ADVICE}", stacklevel=5)
    elif vocabulary.pre not in SPLITS:
        raise GGUFError(f"the pre-tokenizer {vocabulary.pre!r:.50} is not supported. {ADVICE}")
    split = SPLITS[vocabulary.pre or "default"]
    tokenizer = Tokenizer(BPE(vocabulary.ids, _listed_merges(vocabulary), ignore_merges=split.whole_words))
    tokenizer.pre_tokenizer = pre_tokenizer_for(split)
    if split.dropped:
        tokenizer.normalizer = normalizers.Replace(Regex(split.dropped), "")
    tokenizer.decoder = decoders.Sequence([*_respellings(vocabulary), decoders.ByteLevel()])
    return tokenizer


def by_character(vocabulary: Vocabulary) -> Tokenizer:
    return _with_byte_fallback(vocabulary, _listed_merges(vocabulary), prefix=False)


def by_words(vocabulary: Vocabulary) -> Tokenizer:
    """Merges the characters of each word, and drops the white space."""
    tokenizer = Tokenizer(BPE(vocabulary.ids, _listed_merges(vocabulary), byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if vocabulary.settings.get("normalizer.lowercase", bool, False):
        tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


def _mmbert(vocabulary: Vocabulary) -> Tokenizer:
    """Builds mmBERT's tokenizer, in which each space and each line starts a word."""
    tokenizer = _with_byte_fallback(vocabulary, _listed_merges(vocabulary), prefix=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="always")
    tokenizer.add_tokens([token for token in vocabulary.ids if not token.strip("\n")])
    return tokenizer


def _soprano(vocabulary: Vocabulary) -> Tokenizer:
    unknown = vocabulary.special_token("unknown_token_id")
    tokenizer = Tokenizer(BPE(vocabulary.ids, _listed_merges(vocabulary), unk_token=unknown))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), normalizers.Replace(Regex(r"\s+"), " ")])
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\p{N}|\s+|[\p{L}_]+"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


_OVER_CHARACTERS = {"mmbert": _mmbert, "soprano": _soprano, "whitespace": by_words}


def by_score(vocabulary: Vocabulary) -> Tokenizer:
    scores = vocabulary.scores()
    if len(set(scores)) == 1:
        # A conversion from tokenizer.json has no real scores. Tokens lie in the order of their merges, spaces aside.
        scores = [-id if token.strip(SPACE) else -len(scores) for token, id in vocabulary.ids.items()]
    return _with_byte_fallback(vocabulary, _merges_by_score(vocabulary.ids, scores), prefix=True)


def pre_tokenizer_for(split: Split) -> pre_tokenizers.PreTokenizer:
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    return pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _with_byte_fallback(vocabulary: Vocabulary, merges: list[tuple[str, str]], prefix: bool) -> Tokenizer:
    unknown = vocabulary.special_token("unknown_token_id")
    tokenizer = Tokenizer(BPE(vocabulary.ids, merges, unk_token=unknown, byte_fallback=True))
    mark_spaces(tokenizer, vocabulary, prefix)
    return tokenizer


def _respellings(vocabulary: Vocabulary) -> Iterator[decoders.Decoder]:
    """The decoder's steps for added tokens.

    Added tokens are plain text, but the byte-level decoder would take one such as "ü" for the name of a byte.
    """
    alphabet, as_bytes = set(pre_tokenizers.ByteLevel.alphabet()), pre_tokenizer_for(Split(()))
    for text in map(str, added_tokens(vocabulary)):
        if not text.isascii() and alphabet.issuperset(text):
            pattern = "".join(rf"\x{{{ord(character):x}}}" for character in text)
            yield decoders.Replace(Regex(rf"\A{pattern}\z"), as_bytes.pre_tokenize_str(text)[0][0])


def _listed_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    ids, merges = vocabulary.ids, []
    for merge in vocabulary.settings.list_of("merges", str):
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids:  # others are left over from a trimmed vocabulary
            merges.append((left, right))
    return merges


def _merges_by_score(ids: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """The list of merges that a SentencePiece vocabulary implies.

    SentencePiece joins whichever neighbours make the best-scoring token, and the leftmost of equals.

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
