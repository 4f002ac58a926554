"""Chooses one answer's tokens. Each answer has its own random numbers, so others cannot change it."""

import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_gguf.backends.sampling import DRAW_BITS, Rules, State, sampling_call
from torch_gguf.hf.decoding.sampler import checked
from torch_gguf.hf.decoding.tape import as_call

_GROWTH = 2048  # tokens
_COLDEST = 1e-6  # A lower temperature would overflow float32, and is as good as 0.


@dataclass(frozen=True)
class Sampling:
    """The settings of OpenAI's API, and transformers' `top_k`, `min_p` and `repetition_penalty`."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    top_logprobs: int | None = None  # None for no log-probabilities at all

    @classmethod
    def over(cls, config: Any, **given: Any) -> "Sampling":
        """Combines the settings that are `given` and not None with those that a generation config suggests."""
        names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
        layers: tuple[dict[str, Any], ...] = (
            {"temperature": 1.0},
            {name: getattr(config, name) for name in names},
            given,
        )
        return cls(**{name: value for layer in layers for name, value in layer.items() if value is not None})


class Constraint(Protocol):
    """Rules out the tokens that would break a grammar."""

    def applied(self, logits: Tensor) -> Tensor: ...

    def advance(self, token: int) -> bool:
        """Returns whether nothing may follow."""


class Logprob(NamedTuple):
    """A token's log probability under the model, before any bias, penalty or temperature."""

    token: int
    value: float
    likeliest: list[tuple[int, float]]


class Chooser:
    """The sampler of one answer.

    Args:
        history: the tokens that the repetition penalty counts from the start.
        banned: tokens that are never chosen.
    """

    def __init__(self, sampling: Sampling, history: list[int], vocabulary: int, banned: Sequence[int]) -> None:
        self._sampling, self._random = sampling, random.Random(None if sampling.seed is None else str(sampling.seed))
        self._rules = Rules(
            penalty=sampling.repetition_penalty,
            bans=torch.tensor([(token, sys.maxsize) for token in banned]) if banned else None,
            temperature=sampling.temperature if sampling.temperature >= _COLDEST else 0.0,
            top_k=min(sampling.top_k, vocabulary),
            top_p=sampling.top_p,
            min_p=sampling.min_p,
        )
        self._length, self._seen = len(history), set[int]()
        next_ids, finished, draws = (torch.zeros(shape, dtype=torch.int64) for shape in ((1, 1), (1,), (1, 1)))
        sequences = torch.tensor([history], dtype=torch.int64)
        self._state = State(next_ids, sequences, torch.tensor([self._length]), finished, draws)
        self._draw, self._tokens = draws.numpy(), sequences.numpy()
        self._bias = None
        if sampling.logit_bias or sampling.frequency_penalty or sampling.presence_penalty:
            self._bias = torch.zeros(vocabulary)
            self._bias[list(sampling.logit_bias)] = torch.tensor(list(map(float, sampling.logit_bias.values())))

    def choose(self, logits: Tensor, constraint: Constraint | None) -> tuple[int, Logprob | None]:
        """Raises `NotFiniteError` if these logits, of one token, allow no choice."""
        sampling = self._sampling
        scores = logits = logits.to("cpu", torch.float32)
        if self._bias is not None:
            scores = scores + self._bias[: len(scores)]
        if constraint:
            scores = constraint.applied(scores)
        if self._length == self._tokens.shape[1]:
            self._state = self._state._replace(sequences=F.pad(self._state.sequences, (0, _GROWTH), value=-1))
            self._tokens = self._state.sequences.numpy()
        self._draw[0, 0] = self._random.getrandbits(DRAW_BITS)
        as_call(sampling_call(self._state, self._rules, scores[None]))()
        (token,) = checked([int(self._tokens[0, self._length])])
        self._length += 1
        if self._bias is not None:
            self._bias[token] -= sampling.frequency_penalty + sampling.presence_penalty * (token not in self._seen)
            self._seen.add(token)
        if sampling.top_logprobs is None:
            return token, None
        logprobs = logits.log_softmax(0).clamp(min=-9999)  # as OpenAI writes minus infinity
        values, tokens = logprobs.topk(sampling.top_logprobs)
        return token, Logprob(token, float(logprobs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True)))
