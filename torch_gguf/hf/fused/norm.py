"""RMS norms, plain and gated."""

import itertools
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
    module = stand_in(stock, weight=weight, with_scale=True, activation="silu", **_EPSILONS)
    for epsilon, offset in itertools.product(_EPSILONS, (0.0, 1.0)):
        normed = reference_layers.rms_norm(x, weight, _EPSILONS[epsilon], offset)
        if agrees(lambda: module.forward(x), normed):
            return _forward(stock, code, epsilon, offset, inputs=1)
        if agrees(lambda: module.forward(x, gate), reference_layers.gated(gate, normed, "silu")):
            return _forward(stock, code, epsilon, offset, inputs=2)
    return None


def _forward(stock: Any, code: Code, epsilon: str, offset: float, inputs: int) -> Any:
    def forward(self: Any, *args: Tensor, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != inputs or not code.is_unchanged() or not fits_kernels(x := args[0]):
            return stock.forward(self, *args, **kwargs)
        weight = self.weight if self.__dict__.get("with_scale", True) else None
        if weight is not None and (weight.dtype != x.dtype or weight.shape != x.shape[-1:]):
            return stock.forward(self, *args)
        if inputs == 2 and self.__dict__.get("activation", "silu") != "silu":
            return stock.forward(self, *args)
        normed = runner(x, weight).rms_norm(x, weight, getattr(self, epsilon), offset)
        return normed if inputs == 1 else runner(normed, args[1]).gated(args[1], normed, "silu")

    return forward
