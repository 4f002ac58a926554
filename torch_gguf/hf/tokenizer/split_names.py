"""Finds the known pre-tokenizer that cuts text as a tokenizer's own does, since a file can only name one."""

import functools
import itertools

from torch_gguf.hf.tokenizer.bpe import pre_tokenizer_for
from torch_gguf.hf.tokenizer.original import PROBE, Original, inexpressible
from torch_gguf.hf.tokenizer.splits import SPLITS, Split

# Several names share each split. An added token gives away the family, and so the name that llama.cpp's converter uses.
_FAMILIES = {
    "olmo": ("<|padding|>", "|||EMAIL_ADDRESS|||"),
    "refact": ("<commit_msg>",),
    "starcoder": ("<pr_diff>",),
    "command-r": ("<|START_OF_TURN_TOKEN|>",),
    "exaone": ("[|endofturn|]",),
    "exaone4": ("[|endofturn|]",),
    "glm4": ("[gMASK]",),
    "chatglm-bpe": ("[gMASK]",),
    "deepseek-r1-qwen": ("<\uff5cUser\uff5c>",),
    "llama4": ("<|header_start|>",),
    "minimax-m2": ("[e~[",),
}
# Only the name tells a reader that this token takes the space before it.
_MASKS = {"roberta-bpe": "<mask>", "modern-bert": "[MASK]"}


def name_split(original: Original) -> str:
    words = original.words(PROBE)
    alike = [name for name, split in SPLITS.items() if _words(split) == words]
    if not (alike := alike or _nearest_coarser(original)):
        raise inexpressible("it splits text unlike any supported pre-tokenizer")
    added = {token.content: token for token in original.added.values()}

    def fit(name: str) -> tuple[bool, ...]:
        return (
            SPLITS[name].whole_words == original.model["ignore_merges"],
            _MASKS.get(name) in added and added[_MASKS[name]].lstrip,
            any(token in added for token in _FAMILIES.get(name, ())),
        )

    return max(alike, key=fit)


def _nearest_coarser(original: Original) -> list[str]:
    """The closest pre-tokenizer that cuts in fewer places.

    Falcon looks for digits after spelling bytes as characters, and so also cuts at a byte that is spelled "²".
    Its split in a file leaves such cuts out. That is harmless, as merges that were learned with them never cross them.
    """
    if list(original.steps)[-3:] != ["ByteLevel", "Digits", "Split"]:
        return []
    made = _cuts(original.words(PROBE))
    coarser = {name: len(cuts) for name, split in SPLITS.items() if (cuts := _cuts(_words(split))) <= made}
    return [name for name, count in coarser.items() if count == max(coarser.values())]


@functools.cache  # Many names share a split, and compiling its patterns is slow.
def _words(split: Split) -> list[str]:
    return [word for word, _ in pre_tokenizer_for(split).pre_tokenize_str(PROBE)]


def _cuts(words: list[str]) -> set[int]:
    return set(itertools.accumulate(map(len, words)))
