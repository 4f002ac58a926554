"""Runs a quantized layer on the quantized model's hidden states, and compares its output with the original's."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from torch_gguf.hf.calibration.layer_calls import Call

_HELD_OUT = 20  # One chunk in so many only judges the corrections.


class LayerPair(NamedTuple):
    """A layer of the quantized model, with its arguments, its input and the original's output for each chunk."""

    layers: list[nn.Module]
    calls: list[Call]
    states: list[Tensor]
    aim: Callable[[int], Tensor]

    def split(self) -> tuple[range, range]:
        """The chunks to fit on, and those that are held out."""
        count = math.ceil(len(self.calls) / _HELD_OUT)
        return range(count, len(self.calls)), range(count)

    def output(self, chunk: int) -> Tensor:
        return self.calls[chunk].run(self.layers, self.states[chunk])

    def error(self, chunk: int) -> tuple[Tensor, Tensor]:
        """Each token's error relative to its hidden state's norm, and that norm. A few tokens have huge ones."""
        out = by_token(self.output(chunk))
        aim = self.aim(chunk).to(out).view_as(out)
        return (aim - out) / (norms := aim.norm(dim=1, keepdim=True).clamp_min(1e-20)), norms

    def held_out_loss(self, metric: Tensor) -> float:
        errors = (self.error(chunk)[0] for chunk in self.split()[1])
        return sum(float((error @ metric).mul_(error).sum()) for error in errors)


def by_token(x: Tensor) -> Tensor:
    return x.flatten(0, -2)
