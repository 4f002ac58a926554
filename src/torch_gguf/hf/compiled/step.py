"""One decoding step over buffers that stay where they are."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor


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

    def load(self, states: Sequence[Tensor], attention_mask: Tensor | None) -> None:
        """Continues from each layer's keys and values so far."""
        length = states[0].shape[2]
        for buffer, state in zip(self.states[..., :length, :], states, strict=True):
            buffer.copy_(state)
        self.slot.fill_(length - 1)
        self.unpadded.fill_(True)
        if attention_mask is not None:
            self.unpadded[:length] = attention_mask[:, :length].T

    def __call__(self, ids: Tensor, positions: Tensor, length: int) -> Tensor:
        """The logits after `ids`, which bring the cache to `length` tokens."""
        self.ids.copy_(ids)
        self.positions.copy_(positions)
        return self.run(length)

    def run(self, length: int) -> Tensor:
        """Attends to the first `length` slots."""
        with torch.inference_mode():  # skips autograd's share of each product's dispatch
            hidden, *shared = self.program.embed(self.ids, self.positions, self.slot, self.unpadded[:length])
            for layer, keys, values in self._layers:
                (hidden,) = layer(hidden, *shared, self.slot, keys, values)
            return self.program.head(hidden)[0]
