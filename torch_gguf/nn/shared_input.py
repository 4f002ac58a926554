"""Runs linear layers that take the same input, such as Q, K and V, in one call.

The model's own code still calls each layer. The first call does the work of all, and the others pick theirs up.
"""

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torch_gguf import ops
from torch_gguf.tensor import GGUFTensor


class _Current(threading.local):
    group: "SharedInput | None" = None


_current = _Current()


class SharedInput:
    """A context in which `layers` are expected to be called with one tensor. Nothing breaks if they are not."""

    def __init__(self, layers: Iterable[Any]) -> None:
        self._waiting = {layer: found for layer in layers if (found := operands(layer))}
        self._input: Tensor | None = None
        self._results: dict[nn.Module, Tensor] = {}

    def __enter__(self) -> None:
        _current.group = self

    def __exit__(self, *exception: object) -> None:
        _current.group = None

    def _result_of(self, layer: nn.Module, x: Tensor) -> Tensor | None:
        if layer in self._waiting:
            layers, self._waiting = self._waiting, {}
            if results := ops.call_fast_linears(x, list(layers.values())):
                self._input, self._results = x, dict(zip(layers, results, strict=True))
        return self._results.pop(layer, None) if x is self._input else None


def shared_result(layer: nn.Module, x: Tensor) -> Tensor | None:
    """The layer's output, if it is one of a group that can run together."""
    if torch.compiler.is_compiling() or (group := _current.group) is None:
        return None
    return group._result_of(layer, x)


def operands(layer: Any) -> tuple[Tensor, Tensor | None, str] | None:
    """The blocks, bias and format of a layer that is no more than the fast kernel. A hook might change its input."""
    if not isinstance(layer, nn.Linear) or layer._forward_pre_hooks or layer._forward_hooks:
        return None
    weight = layer._parameters.get("weight")
    if not isinstance(weight, GGUFTensor) or (torch.is_grad_enabled() and weight.requires_grad):
        return None
    format, _, precision, transposed, folded = weight._encoding
    if precision != "fast" or transposed or folded or torch._C._is_any_autocast_enabled():
        return None
    return weight.blocks, layer.bias, format
