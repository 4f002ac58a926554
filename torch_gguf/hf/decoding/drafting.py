"""Speculative decoding: a cheap guess at the next tokens is checked in one step of the model.

Every token is chosen from the model's own logits, as it would be without a draft. The draft counts for as long as it
equals those choices. So neither greedy text nor the text of a seed depends on it.
"""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable

from torch import Tensor

from torch_gguf.hf.decoding import cache_rows
from torch_gguf.hf.decoding.batch import Batch

WIDEST = 8  # tokens in a step. Up to here the CPU kernels give each token the bits that it would get alone.
_TOKEN_COSTS = {True: 0.27, False: 0.05}  # of a further token, in steps, on the CPU and elsewhere, until it is measured
_LEAST_GAIN = 1.15  # that repays the recording of another width
_MEMORY = 16  # about so many guesses make up the chance that the next is right
_RETRY_STEPS = 32  # after which a drafter that was stopped is tried again


class Drafter:
    """The base class of drafters, each of which guesses the next tokens of one sequence.

    Attributes:
        widths: of the steps that check its drafts. Each is recorded once.
        token_cost: of a drafted token, in steps, until it has been measured.
    """

    widths: tuple[int, ...] = (2, 3, 4, 6, WIDEST)
    token_cost = 0.1

    def add_hidden_states(self, ids: list[int], hidden: Tensor, end: int) -> None:
        """Receives the model's hidden states of the tokens before `ids[end]`, as `[1, tokens, width]`."""

    def forecast(self, ids: list[int]) -> tuple[Hashable, float, int | None] | None:
        """Describes the next draft without making it, or returns None if there would be none.

        Returns:
            A key under which its acceptance is tracked, the usual rate of acceptance, and its first token if that
            costs nothing to know.
        """
        return "any", 0.8, None

    def draft(self, ids: list[int], count: int, batch: Batch) -> list[int]:
        raise NotImplementedError

    def close(self) -> None:
        """Releases what the drafter holds, after its last draft."""


class Drafting:
    """Decodes one sequence with drafts, and chooses the length of each by how often earlier ones were accepted.

    Args:
        drafter: for this sequence.
        longest: the most tokens in a draft.
        is_timed: whether to measure what steps cost. Otherwise the lengths depend on the text alone.

    Attributes:
        drafted, accepted: tokens so far.
    """

    def __init__(self, drafter: Drafter, longest: int = WIDEST - 1, is_timed: bool = False) -> None:
        self.drafter, self._is_timed = drafter, is_timed
        self._widths = sorted({min(width, longest + 1) for width in drafter.widths})
        self._longest = longest
        self.drafted = self.accepted = self._steps_without = 0
        self._chances: dict[Hashable, float] = {}
        self._seconds: dict[Hashable, deque[float]] = defaultdict(lambda: deque(maxlen=9))

    def step(self, batch: Batch, ids: list[int], choose: Callable[[Tensor], bool], room: int) -> None:
        """Drafts, checks the draft in one step, and adds the accepted tokens to a batch of one row.

        Args:
            ids: the whole sequence, whose last tokens the row has not read.
            choose: takes a token's logits, appends its choice to `ids`, and says whether to go on.
            room: the most tokens that may be added.
        """
        start, known = batch.rows[0].length, len(ids)
        unread, forecast = ids[start:], self.drafter.forecast(ids)
        count = self._best_length(self._chances.setdefault(*forecast[:2]), len(unread), batch) if forecast else 0
        began = time.perf_counter()
        draft = self.drafter.draft(ids, count, batch) if 0 < count < room else []
        if draft:
            self._seconds["draft"].append((time.perf_counter() - began) / len(draft))
            began = time.perf_counter()
            batch.mark()
        logits, hidden = batch.step([unread + draft])
        try:
            for index, guess in enumerate([*draft, None], len(unread) - 1):
                if not choose(logits[0, index]) or ids[-1] != guess:
                    break
        finally:
            if draft:
                batch.roll_back(len(ids) - 1)
        self._seconds[len(unread) + len(draft)].append(time.perf_counter() - began)
        if hidden is not None:
            self.drafter.add_hidden_states(ids, hidden[:, : len(ids) - 1 - start], len(ids) - 1)
        self.drafted, self.accepted = self.drafted + len(draft), self.accepted + len(ids) - 1 - known
        self._steps_without = 0 if draft else self._steps_without + 1
        if forecast:
            kind, _, free_guess = forecast
            for guess, token in zip(draft or ([] if free_guess is None else [free_guess]), ids[known:], strict=False):
                self._chances[kind] += ((guess == token) - self._chances[kind]) / _MEMORY

    def _best_length(self, chance: float, unread: int, batch: Batch) -> int:
        """The draft length that gives the most tokens in a second, if each is accepted with this `chance`."""
        lengths = [width - unread for width in self._widths if 0 < width - unread <= self._longest]
        if not lengths or (self._is_timed and len(self._seconds[1]) < 4):
            return 0
        if self._steps_without >= _RETRY_STEPS and self.drafter.token_cost:
            return lengths[0]
        if chance < 1.5 * (token_cost := _TOKEN_COSTS[batch.is_on_cpu]):
            return 0
        rereads = cache_rows.has_states(batch.cache)

        def rate(length: int) -> float:
            tokens = sum(chance**i for i in range(length + 1))
            cost = self._cost(unread + length, 1 + token_cost * (unread + length - 1))
            cost += length * self._cost("draft", self.drafter.token_cost)
            cost += rereads * (1 - chance**length) * (unread + length / 3) * token_cost
            return tokens / cost

        best = max(lengths, key=rate)
        return best if rate(best) > _LEAST_GAIN * rate(0) else 0

    def _cost(self, what: Hashable, guess: float) -> float:
        """The measured time of a step or a drafted token, in steps of one token, or else `guess`.

        The first calls of each width record it, so several are needed.
        """
        if not self._is_timed or len(self._seconds[what]) < 7:
            return guess
        return statistics.median(self._seconds[what]) / statistics.median_low(self._seconds[1])
