"""The recorded steps that a model keeps from one generation to the next."""

from collections import deque
from collections.abc import Hashable
from typing import Any

from torch_gguf.backends import heap
from torch_gguf.hf.decoding.cuda_graph import Pool
from torch_gguf.hf.decoding.prompts import Prompt
from torch_gguf.hf.decoding.step import Step
from torch_gguf.hf.decoding.survey import IdleSurvey, Survey

_KEPT_STEPS, _KEPT_RECORDINGS = 16, 4  # each step holds its own temporaries


class Recordings:
    """A model's recorded steps and prompts, which are valid while its `Survey` has the same `description`.

    With `same_bits`, a step is recorded only where its replays give an eager step's very bits.
    """

    def __init__(self, same_bits: bool = False) -> None:
        self.same_bits = same_bits
        self.steps: dict[Hashable, Step] = {}  # the one that was used longest ago comes first
        self.pool = Pool()
        self.has_states = False  # whether the cache holds more than keys and values
        self._prompts: dict[Hashable, Prompt] = {}
        self._description: Any = None
        self._survey: Survey | None = None  # a new one, while a generation runs
        self._idle_survey: IdleSurvey | None = None

    def survey_of(self, model: Any) -> Survey:
        """Returns an up-to-date survey of the model, and drops the recordings that no longer fit it."""
        if self._idle_survey and (survey := self._idle_survey.resume(model)):
            return survey
        self._survey, self._idle_survey = Survey(model), None
        if self._survey.description != self._description:
            self._description, self.steps, self._prompts = self._survey.description, {}, {}
        return self._survey

    def keep(self, key: Hashable, step: Step) -> None:
        _keep_newest(self.steps, key, step)

    def prompt(self, key: Hashable, cache_name: str) -> Prompt:
        _keep_newest(self._prompts, key, self._prompts.pop(key, None) or Prompt(cache_name, self.pool))
        return self._prompts[key]

    def release(self, but: Step | None = None) -> None:
        for step in self.steps.values():
            if step is not but:
                step.release()

    def end_generation(self) -> None:
        """Drops every reference to the model and the cache."""
        self.release()
        if self._survey:
            self._idle_survey, self._survey = self._survey.as_idle(), None


def _keep_newest(kept: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    kept[key] = value
    if len(kept) > _KEPT_STEPS:
        del kept[next(iter(kept))]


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
        recordings.end_generation()
        self._kept.append(recordings)
