"""Runs linear layers that take the same input, such as Q, K and V, in one call.

The model's own code still calls each layer. The first call does the work of all, and the others pick theirs up. Rotated
layers share the transform of that input in the same way.
"""

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torch_gguf import ops
from torch_gguf.backends.modes import is_autocast
from torch_gguf.internals.of_torch import (
    forward_hooks,
    forward_pre_hooks,
    has_global_hooks,
    own_buffers,
    own_children,
    own_parameters,
)
from torch_gguf.ops.matmul import Operands
from torch_gguf.tensor import GGUFTensor


class _Current(threading.local):
    group: "SharedInput | None" = None


_current = _Current()


class SharedInput:
    """A context in which `layers` are expected to be called with one tensor. Nothing breaks if they are not.

    A layer that wraps another, as an adapter does, may name that one in its attribute `shares_as`.
    """

    def __init__(self, layers: Iterable[Any]) -> None:
        self._layers = [vars(layer).get("shares_as") or layer for layer in layers if isinstance(layer, nn.Module)]
        self._plain = {layer: found for layer in self._layers if (found := operands(layer))}
        self._rotated = {layer: found for layer in self._layers if (found := _rotated_operands(layer))}
        self._results: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # each with its input
        self._rotation: tuple[Any, Tensor, Tensor] | None = None  # the first one's key, input and result

    def __enter__(self) -> None:
        _current.group = self

    def __exit__(self, *exception: object) -> None:
        _current.group = None

    def _result_of(self, layer: nn.Module, x: Tensor) -> Tensor | None:
        if layer in (waiting := self._plain if layer in self._plain else self._rotated):
            if results := ops.call_fast_linears(x, list(waiting.values())):
                self._results |= {each: (x, result) for each, result in zip(waiting, results, strict=True)}
            waiting.clear()
        given, result = self._results.pop(layer, (None, None))
        return result if x is given else None

    def _rotation_of(self, hadamard: Any, x: Tensor) -> Tensor:
        if self._rotation and self._rotation[0] == hadamard.key and self._rotation[1] is x:
            return self._rotation[2]
        result = hadamard(x)
        if self._rotation is None and all(layer in self._rotated or not _holds_hook(layer) for layer in self._layers):
            self._rotation = hadamard.key, x, result
        return result


def shared_result(layer: nn.Module, x: Tensor) -> Tensor | None:
    """Returns the layer's output from its group's joint call, if it has one. A rotated layer's lacks its bias."""
    if torch.compiler.is_compiling() or (group := _current.group) is None:
        return None
    return group._result_of(layer, x)


def shared_rotation(hadamard: nn.Module, x: Tensor) -> Tensor:
    """`hadamard(x)`, which is computed once for the layers of a group."""
    if torch.compiler.is_compiling() or (group := _current.group) is None:
        return hadamard(x)
    return group._rotation_of(hadamard, x)


def operands(layer: Any) -> Operands | None:
    """Returns the blocks, bias and format of a layer that only calls the fast kernel, and has no hook."""
    if not isinstance(layer, nn.Linear) or _is_hooked(layer):
        return None
    return _of_weight(own_parameters(layer).get("weight"), layer.bias)


def _rotated_operands(layer: Any) -> Operands | None:
    """Returns the `operands` of a rotated layer's matmul, which takes the rotated input."""
    if "hadamard" not in own_children(layer) or _holds_hook(layer):
        return None
    part, *others = own_children(layer)["parts"]
    return None if others or own_buffers(part)["weight_scale"] is not None else _of_weight(part.weight, None)


def _of_weight(weight: Tensor | None, bias: Tensor | None) -> Operands | None:
    if type(weight) is not GGUFTensor or (torch.is_grad_enabled() and weight.requires_grad):
        return None
    format, _, precision, transposed, folded = weight._encoding
    if precision != "fast" or transposed or folded or is_autocast(weight.blocks):
        return None
    return weight.blocks, bias, format


def _is_hooked(layer: nn.Module) -> bool:
    return bool(forward_pre_hooks(layer) or forward_hooks(layer)) or has_global_hooks()


def _holds_hook(layer: Any) -> bool:
    return _is_hooked(layer) or any(child is not None and _holds_hook(child) for child in own_children(layer).values())
