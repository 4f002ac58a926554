"""BERT's tokenizer."""

import string

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import WordPiece

from torch_gguf.hf.tokenizer.vocabulary import Vocabulary


def build(vocabulary: Vocabulary) -> Tokenizer:
    unknown = vocabulary.special_token("unknown_token_id")
    if unknown is None:
        raise vocabulary.settings.error("unknown_token_id", "names no token, but WordPiece needs one")
    # Older files do not say whether they are cased, but only a cased vocabulary has a use for capitals.
    is_cased = all(letter in vocabulary.ids for letter in string.ascii_uppercase)
    lowercase = vocabulary.settings.get("normalizer.lowercase", bool, not is_cased)
    strip_accents = vocabulary.settings.get("normalizer.strip_accents", bool, lowercase)

    tokenizer = Tokenizer(WordPiece(vocabulary.ids, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer
