"""Chooses each row's next token from its logits, as transformers' processors would, without sorting the vocabulary.

All of a sampler's state is in tensors, so that the same call can end every replay of a step.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_gguf.backends.selection import is_native, kernels_for

FAILED = -1  # the token of a row whose logits hold a NaN, or allow no token to be drawn
DRAW_BITS = 53
WEIGHT_UNIT = 2.0**40  # Weights are integers, whose sums on a GPU do not depend on their order.
_MOST_TRITON_TOP_K = 1024  # One program ranks these. For more, or for no `top_k`, torch uses the whole GPU.


class State(NamedTuple):
    """The tensors that sampling reads and updates at each token. All are int64."""

    next_ids: Tensor  # [batch, 1]: the last tokens, with 0 for one that failed
    sequences: Tensor  # [batch, capacity]: all tokens so far, and then -1
    length: Tensor  # [1]
    finished: Tensor  # [batch]: 1 for a row that gets only padding from now on
    draws: Tensor  # [any, batch]: random integers of `DRAW_BITS`, of which each token takes row `length % any`


class Rules(NamedTuple):
    """What is done to the logits, in this order. The defaults do nothing, and take the most likely token."""

    penalty: float = 1.0  # for each token in the sequence
    unpenalized: Tensor | None = None  # [batch]: how many of a row's first tokens do not count, such as padding
    bans: Tensor | None = None  # [any, 2]: a token, and the length from which it is allowed
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    ends: Tensor | None = None  # the tokens that finish a row
    padding: int = 0


def sampling_call(state: State, rules: Rules, logits: Tensor) -> Any:
    """A call that appends a token to each row of `logits[batch, vocabulary]`: a native kernel's, or else a function."""
    if kernels_for(logits) == "triton" and (not rules.temperature or 0 < rules.top_k <= _MOST_TRITON_TOP_K):
        from torch_gguf.backends.triton import sampler  # which imports Triton

        return functools.partial(sampler.sample, state, rules, logits)
    if not is_native(logits) or logits.stride(1) != 1:
        return functools.partial(sample, state, rules, logits)
    numbers = rules.padding, rules.penalty, rules.temperature, rules.top_k, rules.top_p, rules.min_p
    return "sample", *state[:4], logits, state.draws, rules.unpenalized, rules.bans, rules.ends, *numbers


def sample(state: State, rules: Rules, logits: Tensor) -> None:
    """The definition, in torch. It never waits for a GPU."""
    scores = _penalized(state, rules, logits.float())
    top, tokens = scores.max(1, keepdim=True)
    if rules.temperature:
        totals = _weights(scores, top, rules).cumsum(1)
        draws = state.draws.index_select(0, state.length % len(state.draws)).T
        target = (draws.double() * 2.0**-DRAW_BITS * totals[:, -1:]).long()
        tokens = torch.searchsorted(totals, torch.minimum(target, totals[:, -1:] - 1), right=True)
    tokens = tokens.masked_fill(~top.isfinite() if rules.temperature else top.isnan(), FAILED)
    tokens = tokens.masked_fill(state.finished[:, None] != 0, rules.padding)
    state.sequences.index_copy_(1, state.length, tokens)
    torch.clamp(tokens, min=0, out=state.next_ids)
    if rules.ends is not None:
        state.finished.bitwise_or_((tokens == rules.ends).any(1))
    state.length.add_(1)


def _penalized(state: State, rules: Rules, scores: Tensor) -> Tensor:
    if rules.penalty == 1 and rules.bans is None:
        return scores
    scores = F.pad(scores, (1, 1))  # Tokens that are outside the vocabulary go to these columns.
    last = scores.shape[1] - 1
    if rules.penalty != 1:
        seen = (state.sequences + 1).clamp(0, last)
        if rules.unpenalized is not None:
            seen = seen * (torch.arange(seen.shape[1], device=seen.device) >= rules.unpenalized[:, None])
        found = scores.gather(1, seen)
        scores.scatter_(1, seen, torch.where(found < 0, found * rules.penalty, found / rules.penalty))
    if rules.bans is not None:
        tokens, allowed_from = rules.bans.T
        banned = ((tokens + 1) * (state.length < allowed_from)).clamp(0, last)
        scores.scatter_(1, banned.expand(len(scores), -1), -torch.inf)
    return scores[:, 1:-1]


def _weights(scores: Tensor, top: Tensor, rules: Rules) -> Tensor:
    def weigh(values: Tensor) -> Tensor:
        return (((values - top) / rules.temperature).exp() * WEIGHT_UNIT).long()

    weights, best = weigh(scores), None
    if 0 < rules.top_k < scores.shape[1]:
        best = scores.topk(rules.top_k).values
        weights = weights * (scores >= best[:, -1:])
    if rules.top_p < 1:
        ranked = weights.sort(descending=True).values if best is None else weigh(best)
        wanted = (weights.sum(1, keepdim=True).double() * rules.top_p).ceil().long().clamp(min=1)
        least = ranked.masked_fill(ranked.cumsum(1) - ranked >= wanted, int(WEIGHT_UNIT)).amin(1, keepdim=True)
        # Of the tokens that tie at the cut, the last ones stay, as after transformers' sort.
        missing = wanted - (ranked * (ranked > least)).sum(1, keepdim=True)
        tied = (weights * (weights == least)).cumsum(1)
        weights = weights * ((weights > least) | ((weights == least) & (tied[:, -1:] - tied < missing)))
    return weights * (weights >= int(rules.min_p * WEIGHT_UNIT)) if rules.min_p else weights
