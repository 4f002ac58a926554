"""What the model has read for earlier answers, so that a prompt with the same start need not be read again."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torch_gguf.hf.decoding import cache_rows
from torch_gguf.hf.decoding.batch import Row

_MOST_CHECKPOINTS = 5  # of one sequence: its first, and its last ones


class Checkpoint(NamedTuple):
    """A sequence's saved state at an earlier length, from which a prompt can go on."""

    cache: Any  # its recurrent states and windows, which cannot be cut back. None if it has neither.
    logits: Tensor | None = None  # at a prompt's end, so that the same prompt gets the same bits again

    @property
    def size(self) -> int:
        return (0 if self.cache is None else cache_rows.size_of(self.cache)) + getattr(self.logits, "nbytes", 0)


Checkpoints = dict[int, Checkpoint]  # by their lengths


@dataclass(eq=False)
class _Entry:
    keys: np.ndarray
    row: Row
    checkpoints: Checkpoints
    size: int

    def usable(self, shared: int, wanted: int) -> int:
        """The greatest length, up to `shared`, from which a prompt of the `wanted` length can go on."""
        if shared == wanted and (wanted not in self.checkpoints or self.checkpoints[wanted].logits is None):
            shared -= 1
        if cache_rows.can_be_cut(self.row.cache) or shared == self.row.length:
            return shared
        return max((length for length in self.checkpoints if length <= shared), default=0)


class Found(NamedTuple):
    row: Row | None  # the caller's own
    checkpoints: Checkpoints  # within that row
    shared: int  # with any earlier sequence, even if the row is shorter. It is a good place for a checkpoint.


class PrefixCache:
    """Keeps the sequences that were used last. A sequence's keys are its tokens, with other numbers for images.

    Args:
        most_bytes, most_sequences: its bounds.
    """

    def __init__(self, most_bytes: int, most_sequences: int = 32) -> None:
        self.most_bytes, self._most_sequences = most_bytes, most_sequences
        self._entries: list[_Entry] = []  # the one that was used longest ago comes first

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self._entries)

    def clear(self) -> None:
        self._entries.clear()

    def find(self, keys: list[int], least: int, longest_saved: int) -> Found:
        """The longest known start of `keys` with at least `least` of them. It is whole only if its logits are known."""
        wanted = np.array(keys, dtype=np.int64)
        shares = {each: shared_length(each.keys, wanted) for each in self._entries if each.row.length <= longest_saved}
        entry = max(reversed(shares), key=lambda each: each.usable(shares[each], len(keys)), default=None)
        if entry is None or (length := entry.usable(shares[entry], len(keys))) < max(least, 1):
            return Found(None, {}, max(shares.values(), default=0))
        self._entries.remove(entry)
        self._entries.append(entry)
        saved = entry.row.cache
        earlier = entry.checkpoints.get(length, Checkpoint(None)).cache
        row = replace(entry.row, cache=cache_rows.resume(saved, saved if earlier is None else earlier, length))
        row.length, row.offset = length, row.offset if min(keys[:length]) < 0 else 0
        return Found(row, {at: each for at, each in entry.checkpoints.items() if at <= length}, max(shares.values()))

    def keep(self, keys: list[int], row: Row, checkpoints: Checkpoints) -> None:
        """Saves a copy of a row, which has read the start of `keys`."""
        lengths = sorted(checkpoints)
        checkpoints = {at: checkpoints[at] for at in lengths[:1] + lengths[1 - _MOST_CHECKPOINTS :]}
        size = cache_rows.size_of(row.cache) + sum(each.size for each in checkpoints.values())
        for at in [*lengths[:-2], *reversed(lengths[-2:])]:  # The next turn most likely needs the last but one.
            if size > self.most_bytes and at in checkpoints:
                size -= checkpoints.pop(at).size
        if not row.length or size > self.most_bytes:
            return
        own = np.array(keys[: row.length], dtype=np.int64)
        can_be_cut = cache_rows.can_be_cut(row.cache)

        def is_covered(entry: _Entry) -> bool:
            length = len(entry.keys)
            return shared_length(entry.keys, own) == length and (can_be_cut or length in (row.length, *checkpoints))

        self._entries = [entry for entry in self._entries if not is_covered(entry)]
        while len(self._entries) >= self._most_sequences or self.size + size > self.most_bytes:
            del self._entries[0]
        self._entries.append(_Entry(own, replace(row, cache=cache_rows.snapshot(row.cache)), checkpoints, size))


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length
