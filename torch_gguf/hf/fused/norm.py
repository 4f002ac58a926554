"""Fuses RMS norms, plain and gated."""

import copy
import itertools
from functools import partial
from typing import Any

from torch import Tensor

from torch_gguf.backends import reference_layers
from torch_gguf.hf.fused.probing import agrees, sample, stand_in
from torch_gguf.hf.fused.stock import Code
from torch_gguf.ops.layers import fits_kernels, runner

_EPSILONS = {"variance_epsilon": 200.0, "eps": 50.0}  # the attribute's names, each with a value that gives it away


def fused_forward(stock: Any, code: Code) -> Any:
    if "RMSNorm" not in stock.__name__:
        return None
    x, gate, weight = sample(2, 3, 8), sample(2, 3, 8, seed=2), sample(8, seed=3) / 30
    module = stand_in(stock, weight=weight, with_scale=True, activation="silu", group_size=None, **_EPSILONS)
    grouped, logistic = copy.copy(module), copy.copy(module)
    grouped.group_size, logistic.activation = 4, "sigmoid"
    for epsilon, offset in itertools.product(_EPSILONS, (0.0, 1.0)):
        normed = reference_layers.rms_norm(x, weight, _EPSILONS[epsilon], offset)
        if agrees(partial(module.forward, x), normed):
            in_groups = _in_groups(reference_layers, x, weight, _EPSILONS[epsilon], offset, 4)
            return _forward(stock, code, epsilon, offset, 1, agrees(partial(grouped.forward, x), in_groups))
        if agrees(partial(module.forward, x, gate), reference_layers.gated(gate, normed, "silu")):
            has_sigmoid = agrees(partial(logistic.forward, x, gate), normed * gate.sigmoid())
            return _forward(stock, code, epsilon, offset, 2, has_sigmoid)
    return None


def _in_groups(kernels: Any, x: Tensor, weight: Tensor, epsilon: float, offset: float, size: int) -> Tensor:
    """Normalizes each run of `size` values alone, as Qwen4 does each of its residual streams."""
    normed = kernels.rms_norm(x.reshape(-1, size), None, epsilon, 0.0).view(x.shape)
    return (normed * (weight.float() + offset)).to(x.dtype)


def _forward(stock: Any, code: Code, epsilon: str, offset: float, inputs: int, has_variant: bool) -> Any:
    """Builds the fused `forward` of a norm with one input, or of a gated one with two.

    `has_variant` says that a plain norm's class can also work in groups, or that a gated one's can use a sigmoid.
    """

    def forward(self: Any, *args: Tensor, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != inputs or not code.is_unchanged() or not fits_kernels(x := args[0]):
            return stock.forward(self, *args, **kwargs)
        weight = self.weight if self.__dict__.get("with_scale", True) else None
        if weight is not None and (weight.dtype != x.dtype or weight.shape != x.shape[-1:]):
            return stock.forward(self, *args)
        if (size := self.__dict__.get("group_size")) is not None:
            if inputs == 2 or not has_variant or weight is None:
                return stock.forward(self, *args)
            return _in_groups(runner(x), x, weight, getattr(self, epsilon), offset, size)
        activation = self.__dict__.get("activation", "silu")
        if inputs == 2 and activation != "silu" and not (has_variant and activation == "sigmoid"):
            return stock.forward(self, *args)
        normed = runner(x, weight).rms_norm(x, weight, getattr(self, epsilon), offset)
        if inputs == 1:
            return normed
        gate = args[1]
        return runner(normed, gate).gated(gate, normed, "silu") if activation == "silu" else normed * gate.sigmoid()

    return forward
