"""SentencePiece's Unigram model, as in T5 and XLM-R."""

import math

import numpy as np
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers
from tokenizers.models import Unigram

from torch_gguf.hf.architectures.settings import Settings
from torch_gguf.hf.tokenizer.spaces import mark_spaces
from torch_gguf.hf.tokenizer.vocabulary import SPACE, TokenType, Vocabulary

_CHARSMAP = "precompiled_charsmap"
_NEVER = -1e6  # the library has no token types, so a score has to keep text from turning into `<0x41>` or `</s>`
_FIXED_SCORES: dict[int, float] = {
    TokenType.USER_DEFINED: 0.0,
    **dict.fromkeys((TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED, TokenType.BYTE), _NEVER),
}


def build(vocabulary: Vocabulary) -> Tokenizer:
    settings = vocabulary.settings
    unknown = vocabulary.special_id("unknown_token_id", len(vocabulary.tokens))
    if unknown is None:
        raise settings.error("unknown_token_id", "names no token, but Unigram needs one")
    scores = list(map(_FIXED_SCORES.get, vocabulary.types, vocabulary.scores()))
    if not all(map(math.isfinite, scores)):
        raise settings.error("scores", "must hold only finite numbers")
    # SentencePiece gives a vocabulary byte tokens only to fall back on them.
    falls_back = vocabulary.own.get("byte_fallback", bool, TokenType.BYTE in vocabulary.types)
    tokenizer = Tokenizer(Unigram(list(zip(vocabulary.ids, scores, strict=False)), unknown, byte_fallback=falls_back))

    steps = _character_map(settings)
    if trims := settings.get("remove_extra_whitespaces", bool, False):
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    mark_spaces(tokenizer, vocabulary, prefix=trims, before=steps)
    # Where no token spans two words, cutting between them changes no id, and gives `word_ids` its meaning.
    if SPACE in vocabulary.ids and not any(SPACE in token[1:] for token in vocabulary.ids):
        cuts = [tokenizer.pre_tokenizer, pre_tokenizers.Split(SPACE, "merged_with_next")]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([cut for cut in cuts if cut is not None])
    return tokenizer


def white_space_map() -> bytes:
    """A character map that turns all white space into spaces. Each node has a block to itself for its children."""
    cut = pre_tokenizers.WhitespaceSplit()
    blanks = [text.encode() for text in map(chr, range(0x3001)) if text.isspace() and not cut.pre_tokenize_str(text)]
    nodes = sorted({blank[:end] for blank in blanks for end in range(len(blank) + 1)})
    blocks = {node: 256 * number for number, node in enumerate(nodes, start=1)}
    units = np.zeros(256 * (len(nodes) + 1), "<u4")
    for node, block in blocks.items():
        index, label = (blocks[node[:-1]] ^ node[-1], node[-1]) if node else (0, 0)
        units[index] = (index ^ block) << 10 | (node in blanks) << 8 | label
        units[block] = (node in blanks) << 31  # every leaf points to the one text
    return units.nbytes.to_bytes(4, "little") + units.tobytes() + b" \0"


def _character_map(settings: Settings) -> list[normalizers.Normalizer]:
    data = bytes(byte & 0xFF for byte in settings.list_of(_CHARSMAP, int, []))  # some files store signed bytes
    if not data:
        return []
    if not _is_sound(data):
        raise settings.error(_CHARSMAP, "is damaged")
    mapping = normalizers.Precompiled(data)
    # The library takes CRLF for one character, and would lose the second.
    return [normalizers.Replace("\r\n", mapping.normalize_str("\r") + "\n"), mapping]


def _is_sound(data: bytes) -> bool:
    """Whether every link stays inside the map, since the library follows them unchecked.

    The map is the size of a trie, the trie as a double array in blocks of 256 units, and the replacement texts.
    """
    size = int.from_bytes(data[:4], "little")
    texts = data[4 + size :]
    if not size or size % 1024 or not texts or texts.decode(errors="ignore").encode() != texts:
        return False
    units = np.frombuffer(data, "<u4", size // 4, offset=4).astype(np.int64)
    is_node = units >> 31 == 0
    children = np.arange(len(units)) ^ (units >> 10 << np.where(units & 0x200, 8, 0))
    if not is_node[0] or (children[is_node] >= len(units)).any():
        return False
    starts = units[children[is_node & (units & 0x100 != 0)]] & 0x7FFFFFFF
    return bool((starts < len(texts)).all() and (np.frombuffer(texts, np.uint8)[starts] >> 6 != 0b10).all())
