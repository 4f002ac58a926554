"""One answer, from its request to its last piece of text."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from torch_gguf.chat.choosing import Chooser, Constraint, Logprob, Sampling
from torch_gguf.chat.detokenizing import TextStream
from torch_gguf.hf.tokenizer.prompting import Prompt


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    sampling: Sampling
    max_tokens: int | None = None  # The model's context limits it too.
    stops: Sequence[str] = ()
    ends: Collection[int] = ()  # tokens that end the answer, besides the model's own
    shown: Collection[int] = ()  # control tokens that stay in the text, for a parser
    constraint: Constraint | None = None


class Piece(NamedTuple):
    text: str
    logprob: Logprob | None = None
    finish: str | None = None  # in the last piece: "stop", "length", "cancelled" or "error"


class Job:
    """Turns logits into pieces, which it passes to `emit`. Other threads may read its attributes, and `cancel` it.

    Attributes:
        ids: the prompt's tokens and the answer's.
        cached: how many of the prompt's did not have to be read.
        times: when the engine took it up, and when it chose the first and the last token.
    """

    def __init__(
        self,
        request: Request,
        chooser: Chooser,
        text: TextStream,
        ends: Collection[int],
        limit: int,
        emit: Callable[[Piece], None],
    ) -> None:
        self.request, self._chooser, self._text, self._ends, self._emit = request, chooser, text, ends, emit
        self.ids, self._limit = list(request.prompt.ids), limit
        self.generated = self.cached = self.drafted = self.accepted = 0
        self.times: list[float] = []
        self.is_cancelled = self.is_over = False
        self.error: Exception | None = None

    @property
    def room(self) -> int:
        """How many tokens may follow."""
        return self._limit - self.generated

    def cancel(self) -> None:
        self.is_cancelled = True

    def take(self, logits: Tensor) -> bool:
        """Chooses the next token. Returns whether the answer goes on."""
        constraint = self.request.constraint
        try:
            token, logprob = self._chooser.choose(logits, constraint)
            is_end = token in self._ends
            is_complete = is_end or bool(constraint and constraint.advance(token))
        except (ArithmeticError, ValueError, RuntimeError) as error:  # which need not end the batch's other answers
            self.fail(error)
            return False
        self.ids.append(token)
        self.generated += 1
        self.times[2:] = [time.perf_counter()]
        text = "" if is_end else self._text.add(token)
        self.is_over = is_complete or self._text.has_stopped or not self.room
        if not self.is_over:
            self._emit(Piece(text, logprob))
            return True
        text += self._text.finish()
        self._emit(
            Piece(text, None if is_end else logprob, "stop" if is_complete or self._text.has_stopped else "length")
        )
        return False

    def fail(self, error: Exception | None) -> None:
        """Ends it early. Without an error, it was cancelled."""
        if not self.is_over:
            self.is_over, self.error = True, error
            self._emit(Piece("", None, "error" if error else "cancelled"))
