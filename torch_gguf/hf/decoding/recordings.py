"""The recorded steps that a model keeps from one generation to the next."""

from collections import deque
from collections.abc import Hashable
from typing import Any

from torch_gguf.backends import heap
from torch_gguf.hf.decoding.cuda_graph import Pool
from torch_gguf.hf.decoding.step import Step

_KEPT_STEPS, _KEPT_RECORDINGS = 16, 4  # each step holds its own temporaries


class Recordings:
    """A model's recorded steps, which are valid while its `Survey` has the same `description`.

    With `same_bits`, a step is recorded only where its replays give an eager step's very bits.
    """

    def __init__(self, same_bits: bool = False) -> None:
        self.same_bits = same_bits
        self.description: Any = None
        self.steps: dict[Hashable, Step] = {}  # the one that was used longest ago comes first
        self.pool = Pool()
        self.has_states = False  # whether the cache holds more than keys and values

    def keep(self, key: Hashable, step: Step) -> None:
        self.steps[key] = step
        if len(self.steps) > _KEPT_STEPS:
            del self.steps[next(iter(self.steps))]

    def release(self, but: Step | None = None) -> None:
        for step in self.steps.values():
            if step is not but:
                step.release()


class IdleRecordings:
    """A pool of `Recordings`. Each running generation borrows its own, so threads need no lock."""

    def __init__(self, same_bits: bool = False) -> None:
        self._same_bits = same_bits
        self._kept: deque[Recordings] = deque(maxlen=_KEPT_RECORDINGS)

    def borrow(self) -> Recordings:
        try:
            recordings = self._kept.pop()
        except IndexError:
            return Recordings(self._same_bits)
        if recordings.has_states:  # glibc seldom fits new ones into the holes that the last generation's have left.
            heap.trim()
        return recordings

    def give_back(self, recordings: Recordings) -> None:
        recordings.release()
        self._kept.append(recordings)
