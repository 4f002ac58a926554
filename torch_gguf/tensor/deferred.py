"""A tensor whose values are computed only if somebody reads them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.internals.of_torch import tree_map_only, without_subclass_functions
from torch_gguf.tensor.addresses import without_memory

_PROPERTIES_WITH_VALUES = ("T", "mT", "H", "mH", "data", "real", "imag", "__cuda_array_interface__")
_WITHOUT_VALUES = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.element_size, Tensor.is_inference),
    *(Tensor.is_floating_point, torch.is_floating_point, Tensor.is_complex, torch.is_complex),
    *(Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward),
}


class Deferred(Tensor):
    """Has a shape, a dtype and a place in autograd's graph, but no memory until a function needs its values.

    From then on every function gets one plain tensor in its stead, so views and writes act as usual.
    """

    _compute: Callable[[], Tensor]
    _result: Tensor | None = None
    _plain: Tensor | None = None  # the values, with this tensor as their source in the graph

    def __new__(cls, compute: Callable[[], Tensor], shape: Sequence[int], like: Tensor) -> Any:
        tensor = without_memory(cls, shape, dtype=like.dtype, device=like.device)  # type: ignore[arg-type]
        tensor._compute = compute
        return tensor

    def __init__(self, *args: Any) -> None:
        pass

    @property
    def is_computed(self) -> bool:
        return self._result is not None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _needs_values(func):
            args, kwargs = tree_map_only(Deferred, Deferred._as_plain, (args, kwargs))
            return func(*args, **(kwargs or {}))
        with without_subclass_functions():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Serves callers in C++, such as autograd when it adds two gradients."""
        args, kwargs = tree_map_only(Deferred, Deferred._computed, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _computed(self) -> Tensor:
        if self._result is None:
            with torch.no_grad():
                self._result = self._compute()
        return self._result

    def _as_plain(self) -> Tensor:
        if self._plain is None:
            with torch.inference_mode(self.is_inference()), torch.enable_grad():
                self._plain = _Reading.apply(self)
        return self._plain


class _Reading(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Deferred) -> Tensor:
        return tensor._computed().detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0]


def _needs_values(func: Any) -> bool:
    if getattr(func, "__name__", None) in ("__get__", "__set__"):
        return any(func.__self__ is getattr(Tensor, name) for name in _PROPERTIES_WITH_VALUES)
    return func not in _WITHOUT_VALUES
