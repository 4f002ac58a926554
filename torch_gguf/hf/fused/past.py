"""A KV cache that gradients pass through, by which a piece of a long sequence sees the tokens before it."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

ATTENTION, CONVOLUTION, DELTA_RULE = "attention", "convolution", "delta rule"


class NeedsWhole(Exception):
    """Raised where a layer cannot run in pieces, as when its tokens see later ones."""


class _Complete(Exception):
    """Ends a piece early, once it has computed all that later pieces need."""


class Past:
    """A context in which attention and recurrences continue from earlier pieces, and save their own state in `left`.

    Args:
        earlier: those of the pieces before this one.
        stops_early: whether the `with` block ends as soon as `left` is complete.
    """

    def __init__(self, earlier: Sequence["Past"], stops_early: bool = False) -> None:
        self._before, self._stops_early = [each.left for each in earlier], stops_early
        self.left: dict[str, Any] = {}

    def __enter__(self) -> "Past":
        current.past = self
        return self

    def __exit__(self, kind: type | None, *rest: Any) -> bool:
        current.past, self._before = None, []
        return kind is _Complete

    def attention(self, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Any, ...]:
        """Returns all keys and values so far, and the mask over them. Without a mask, attention is causal."""
        self._leave_last(ATTENTION, (key, value))
        if not self._before:
            return key, value, mask
        pairs = [each[ATTENTION] for each in (*self._before, self.left)]
        keys, values = (torch.cat(parts, 2) for parts in zip(*pairs, strict=True))
        if mask is None:
            mask = key.new_ones(1, 1, key.shape[2], keys.shape[2], dtype=torch.bool).tril_(keys.shape[2] - key.shape[2])
        return keys, values, mask

    def convolution(self, convolve: Any, x: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
        """Calls `convolve`, transformers' `causal_conv1d_fn`, with the last piece's final inputs before `x`."""
        # Channels lie next to each other, and stay so.
        joined = torch.cat([self._before[-1][CONVOLUTION], x.mT], 1) if self._before else x.mT
        self.left[CONVOLUTION] = joined[:, max(joined.shape[1] - weight.shape[-1] + 1, 0) :].clone()
        out = convolve(joined.mT, weight, *args, **options)
        return out.mT[:, -x.shape[-1] :].mT if self._before else out

    def delta_rule(self, delta_rule: Any, *args: Tensor, **options: Any) -> tuple[Tensor, None]:
        """Calls `delta_rule`, transformers' `torch_chunk_gated_delta_rule`, from the last piece's state."""
        state = self._before[-1][DELTA_RULE] if self._before else None
        out, state = delta_rule(*args, **options | {"initial_state": state, "output_final_state": True})
        self._leave_last(DELTA_RULE, state)
        return out, None

    def _leave_last(self, operator: str, value: Any) -> None:
        self.left[operator] = value
        if self._stops_early:
            raise _Complete


class _Current(threading.local):
    past: Past | None = None  # of the piece that runs now


current = _Current()
