"""Turns transformers' logits processors into the rules of our sampler, and holds the tokens of one generation."""

import functools
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from torch_gguf.backends.sampling import DRAW_BITS, FAILED, Rules, State, sampling_call
from torch_gguf.errors import NotFiniteError
from torch_gguf.hf.decoding.tape import as_call
from torch_gguf.hf.fused.stock import code_of
from torch_gguf.internals.of_torch import dict_version

_DRAWN_AT_ONCE = 256
_GROWTH = 2048  # tokens

# The rule that each known processor sets, and its value. It is None for settings that the sampler lacks.
_RULES: dict[type, tuple[str, Callable[[Any], Any]]] = {
    transformers.RepetitionPenaltyLogitsProcessor: ("penalty", lambda p: p.penalty),
    transformers.MinLengthLogitsProcessor: ("bans", lambda p: _bans(p.eos_token_id, p.min_length)),
    transformers.MinNewTokensLengthLogitsProcessor: (
        "bans",
        lambda p: _bans(p.eos_token_id, p.prompt_length_to_skip + p.min_new_tokens),
    ),
    transformers.SuppressTokensLogitsProcessor: ("bans", lambda p: _bans(p.suppress_tokens, sys.maxsize)),
    transformers.TemperatureLogitsWarper: ("temperature", lambda p: p.temperature if p.temperature > 0 else None),
    transformers.TopKLogitsWarper: ("top_k", lambda p: p.top_k if p.filter_value == -torch.inf else None),
    transformers.TopPLogitsWarper: ("top_p", lambda p: p.top_p if _only_filters(p) else None),
    transformers.MinPLogitsWarper: ("min_p", lambda p: p.min_p if _only_filters(p) else None),
}


def _bans(tokens: Tensor, allowed_from: int) -> list[tuple[int, int]]:
    return [(token, allowed_from) for token in tokens.flatten().tolist()]


def _only_filters(processor: Any) -> bool:
    return processor.filter_value == -torch.inf and processor.min_tokens_to_keep == 1


def is_stock_call(thing: Any) -> bool:
    return code_of(type(thing), "__call__").is_stock


def split_processors(processors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Splits logits processors into the first ones, which must run in Python, and our rules for the rest."""
    left, rules, order = list(processors), dict[str, Any](), list(Rules._fields)
    while left and type(left[-1]) in _RULES and is_stock_call(left[-1]):
        name, read = _RULES[type(left[-1])]
        if name not in order or (value := read(left[-1])) is None:
            break
        rules[name] = rules.get(name, []) + value if name == "bans" else value
        if name == "penalty" and (skipped := left[-1].prompt_ignore_length) is not None:
            rules["unpenalized"] = torch.as_tensor(skipped, dtype=torch.int64)
        order = order[: order.index(name) + (name == "bans")]
        left.pop()
    return left, rules


class Sampler:
    """Samples and appends tokens on the device, and lets the host read them later.

    Args:
        prompt: `[batch, tokens]`, on the device of the logits.
        processors: all of the generation's.
        draws: whether to draw tokens, or to take the likeliest.
        keeps_scores: whether the caller wants the processors' result, so that all must run in Python.
        ends: the tokens that finish a row.
        padding: the token that a finished row gets.

    Attributes:
        in_python: the processors that the caller applies before `append`.
        call_on: takes logits, and gives a tape's entry that appends their tokens. It is replaced if that changes.
        length: of the sequences, with the tokens that the device has yet to choose.
    """

    def __init__(
        self, prompt: Tensor, processors: Sequence[Any], draws: bool, keeps_scores: bool, ends: list[int], padding: int
    ) -> None:
        self._processors, self._draws, self._keeps_scores = processors, draws, keeps_scores
        (batch, self.length), self._device = prompt.shape, prompt.device
        self._ending: dict[str, Any] = {"ends": self._tensor(ends), "padding": padding}
        zeros = functools.partial(torch.zeros, dtype=torch.int64, device=self._device)
        sequences = F.pad(prompt.long(), (0, _GROWTH), value=-1).contiguous()
        self.state = State(
            zeros(batch, 1), sequences, zeros(1) + self.length, zeros(batch), zeros(_DRAWN_AT_ONCE, batch)
        )
        self._drawn_until, self._versions = self.length, None
        self._arriving: deque[tuple[Any, Any]] = deque()

    def _tensor(self, values: list[Any] | None) -> Tensor | None:
        return torch.tensor(values, dtype=torch.int64, device=self._device) if values else None

    def prepare(self) -> None:
        """Gets ready for the next token: grows the buffer, rereads changed processors and draws random numbers."""
        versions: Any = [dict_version(vars(each)) if type(each) in _RULES else id(each) for each in self._processors]
        if self.length == self.state.sequences.shape[1]:
            self.state = self.state._replace(sequences=F.pad(self.state.sequences, (0, _GROWTH), value=-1))
            self._versions = None
        if versions != self._versions:  # A callback may adjust a processor.
            self.in_python, rules = (self._processors, {}) if self._keeps_scores else split_processors(self._processors)
            temperature = rules.get("temperature", 1.0) if self._draws else 0.0
            rules |= {"temperature": temperature, "bans": self._tensor(rules.get("bans"))}
            if "unpenalized" in rules:
                rules["unpenalized"] = (
                    rules["unpenalized"].to(self._device).expand(len(self.state.finished)).contiguous()
                )
            self.call_on = functools.partial(sampling_call, self.state, Rules(**rules, **self._ending))
            self._versions, self._host = versions, self.state.sequences.numpy() if self._device.type == "cpu" else None
        if self._draws and self.length == self._drawn_until:
            # Rolled so that a seed gives the same draws after a prompt of any length.
            drawn = torch.randint(1 << DRAW_BITS, self.state.draws.shape, device=self._device)
            self.state.draws.copy_(drawn.roll(self.length, 0))
            self._drawn_until += _DRAWN_AT_ONCE

    def append(self, scores: Tensor) -> None:
        """Samples a token for each row from these scores, and appends it."""
        as_call(self.call_on(scores.to(self._device)))()
        self.note_appended()

    def note_appended(self) -> None:
        """Starts a new token on its way to the host. Call it after an entry from `call_on` has been run or queued."""
        if self._host is not None:
            self._arriving.append((self._host[:, self.length], None))
        else:
            tokens, copied = self.state.sequences[:, self.length].to("cpu", non_blocking=True), torch.cuda.Event()
            copied.record(torch.cuda.current_stream(self._device))
            self._arriving.append((tokens, copied))
        self.length += 1

    def read(self) -> list[int]:
        """Returns the oldest unread token of each row, and waits for the device if need be.

        Raises:
            NotFiniteError: if the logits allowed no choice.
        """
        tokens, copied = self._arriving.popleft()
        if copied:
            copied.synchronize()
        return checked(tokens.tolist())


def checked(tokens: list[int]) -> list[int]:
    if FAILED in tokens:
        raise NotFiniteError(
            "no token can be chosen: the model's logits hold NaN or infinity, or the processors ruled out every "
            "token. If float16 overflowed, load the model with dtype=torch.bfloat16, or with dtype=torch.float32 "
            'and precision="exact"'
        )
    return tokens
