"""One decoding step over buffers that stay where they are."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_gguf.hf.generation.cpu_tape import record_tape
from torch_gguf.hf.generation.cuda_graphs import capture_graph

# A recording has fixed shapes, so it attends to a multiple of this many slots and masks the excess.
_SPANS = {"cpu": 128, "cuda": 256}
_RECORDERS = {"cpu": record_tape, "cuda": capture_graph}
_KEPT_RECORDINGS = 16  # each holds its own temporaries

DEVICE_TYPES = tuple(_RECORDERS)


class Program(NamedTuple):
    """The compiled stages, with their weights bound."""

    embed: partial
    layers: Sequence[partial]
    head: partial

    @property
    def identity(self) -> list:
        """Equal for programs that run the same code on the same memory."""
        stages = (self.embed, *self.layers, self.head)
        return [(stage.func, [weight.data_ptr() for weight in stage.args]) for stage in stages]


class Step:
    """Holds the inputs and the keys and values of `capacity` tokens, for a batch shaped like `keys`."""

    def __init__(self, program: Program, keys: Tensor, capacity: int) -> None:
        batch, heads, _, head_dim = keys.shape
        self.program, self.capacity = program, capacity
        self.ids = keys.new_zeros(batch, 1, dtype=torch.long)
        self.positions = torch.zeros_like(self.ids)
        self.slot = keys.new_zeros(1, dtype=torch.long)  # of the newest token; each run advances it
        self.unpadded = keys.new_ones(capacity, batch, dtype=torch.bool)
        # Each layer's keys and then its values. On the CPU, the slots not yet written take no memory.
        self.states = keys.new_empty(2 * len(program.layers), batch, heads, capacity, head_dim)
        self._layers = list(zip(program.layers, self.states[0::2], self.states[1::2], strict=True))
        self._replays: dict[int, Callable[[], Tensor]] = {}
        self._span = 0

    def load(self, states: Sequence[Tensor], attention_mask: Tensor | None) -> None:
        """Continues from each layer's keys and values so far."""
        length = states[0].shape[2]
        for buffer, state in zip(self.states[..., :length, :], states, strict=True):
            buffer.copy_(state)
        self._span = 0
        self.slot.fill_(length - 1)
        self.unpadded.fill_(True)
        if attention_mask is not None:
            self.unpadded[:length] = attention_mask[:, :length].T

    def __call__(self, ids: Tensor, positions: Tensor, length: int) -> Tensor:
        """The logits after `ids`, which follow `length` tokens. The next call overwrites them."""
        self.ids.copy_(ids)
        self.positions.copy_(positions)
        if length >= self._span:
            multiple = _SPANS[self.slot.device.type]
            self._span = (length // multiple + 1) * multiple
            self.states[..., length : self._span, :].zero_()  # a masked slot still spreads any NaN in it
        with torch.inference_mode():
            if replay := self._replays.get(self._span):
                return replay()
            if len(self._replays) == _KEPT_RECORDINGS:
                self._replays.popitem()
            logits, self._replays[self._span] = _RECORDERS[self.slot.device.type](self._run)
            return logits

    def _run(self) -> Tensor:
        hidden, *shared = self.program.embed(self.ids, self.positions, self.slot, self.unpadded[: self._span])
        for layer, keys, values in self._layers:
            (hidden,) = layer(hidden, *shared, self.slot, keys, values)
        return self.program.head(hidden)[0]
