"""SentencePiece's handling of spaces, for BPE and Unigram: each becomes `SPACE`, and one may be put before the text."""

from collections.abc import Sequence

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers

from torch_gguf.hf.tokenizer.vocabulary import SPACE, Vocabulary


def mark_spaces(
    tokenizer: Tokenizer, vocabulary: Vocabulary, prefix: bool, before: Sequence[normalizers.Normalizer] = ()
) -> None:
    """Sets the normalizer and the decoder. `prefix` is the default for the file's `add_space_prefix`."""
    prefix = vocabulary.settings.get("add_space_prefix", bool, prefix)
    scheme = vocabulary.settings.get("metaspace.prepend_scheme", str, "always" if prefix else "never")
    if scheme not in ("always", "first", "never"):
        raise vocabulary.settings.error("metaspace.prepend_scheme", f"cannot be {scheme!r:.50}")
    normalize = [*before, normalizers.Replace(" ", SPACE)]
    decode = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if scheme == "always":  # also after each added token
        normalize.append(normalizers.Prepend(SPACE))
    elif scheme == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
    if scheme != "never":
        decode.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(normalize)
    tokenizer.decoder = decoders.Sequence(decode)
