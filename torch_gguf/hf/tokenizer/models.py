"""Chooses the algorithm for each kind of vocabulary. All are built from parts that the `tokenizers` library offers."""

from tokenizers import Tokenizer, normalizers

from torch_gguf.errors import GGUFError
from torch_gguf.hf.tokenizer import bpe, unigram, wordpiece
from torch_gguf.hf.tokenizer.special import added_tokens
from torch_gguf.hf.tokenizer.splits import NFC_FAMILIES
from torch_gguf.hf.tokenizer.vocabulary import ADVICE, Vocabulary

_BUILDERS = {
    "llama": bpe.by_score,
    "gpt2": bpe.by_pre_tokenizer,
    "gemma4": bpe.by_character,
    "whitespace": bpe.by_words,
    "bert": wordpiece.build,
    "t5": unigram.build,
}
# The steps that only some kinds of vocabulary have.
_OWNERS = {
    "remove_extra_whitespaces": ["t5"],
    "normalizer.lowercase": ["bert", "whitespace"],
    "normalizer.strip_accents": ["bert"],
}


def build_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    if vocabulary.model in ("none", "no_vocab") or not vocabulary.tokens:
        raise GGUFError("the file holds no tokenizer")
    if vocabulary.model not in _BUILDERS:
        raise GGUFError(f"the tokenizer model {vocabulary.model!r:.50} is not supported. {ADVICE}")
    for key, owners in _OWNERS.items():
        if vocabulary.model not in owners:
            vocabulary.settings.require(key, False)
    tokenizer = _BUILDERS[vocabulary.model](vocabulary)
    if vocabulary.settings.get("normalizer.nfc", bool, NFC_FAMILIES.get(vocabulary.pre) in vocabulary.ids):
        steps = [normalizers.NFC(), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    tokenizer.add_tokens(added_tokens(vocabulary))
    return tokenizer
