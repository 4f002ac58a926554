"""Launches kernels from plans that are made once, since Python would otherwise take longer than the GPU."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch_gguf.backends.triton.card import card_of

_KEPT_PLANS = 4096  # Eager attention makes one for each length of the cache.
plans: dict[Hashable, Any] = {}  # They hold no tensor of a caller, so weights of one geometry share theirs.

Plan = TypeVar("Plan")


# Triton's own two are meant for kernels, and take microseconds to call.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


class Launch:
    """A kernel with its grid, its last arguments and its options. Calling it with the first arguments launches it.

    The first call compiles the kernel. Later ones skip Triton's search for it, so their tensors must have the dtypes
    and alignment of the first. Pass `debug=True` to keep a kernel's assertions.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], device: torch.device, *settings: Any, **options: Any):
        self._kernel, self._grid, self._settings = kernel, (*grid, 1, 1)[:3], settings
        self._device_to_select = device.index if torch.cuda.device_count() > 1 else None
        self._options = {
            "sanitize_overflow": False,
            "enable_fp_fusion": True,
            **options,
        }  # unpackers overflow by design
        if card_of(device).is_amd:
            self._options.pop("maxnreg", None)
        self._compiled: Any = None

    def __call__(self, *arguments: Any) -> None:
        if self._device_to_select is not None and self._device_to_select != torch.cuda.current_device():
            with torch.cuda.device(self._device_to_select):
                self(*arguments)
        elif self._compiled:
            self._compiled(*arguments, *self._settings)
        elif compiled := self._kernel[self._grid](*arguments, *self._settings, **self._options):  # not if interpreted
            self._compiled = compiled[self._grid]


def geometry(tensor: Tensor) -> Hashable:
    """All of a tensor that a plan, or Triton's choice of a compiled kernel, may depend on. FSDP empties storages."""
    alignment, is_freed = tensor.data_ptr() & 15, not tensor.untyped_storage().nbytes()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, alignment, is_freed


def keep(key: Hashable, plan: Plan) -> Plan:
    if len(plans) >= _KEPT_PLANS:
        plans.clear()
    plans[key] = plan
    return plan


def planned(make_plan: Callable[..., Launch]) -> Callable[..., None]:
    """Turns a function that plans a launch into one that launches, and plans only for tensors of a new geometry.

    Positional arguments are the kernel's first ones. Keyword arguments are for the plan alone.
    """

    def launch(*arguments: Any, **choices: Hashable) -> None:
        key = make_plan, _describe(arguments), *choices.items()
        if (plan := plans.get(key)) is None:
            _check_memory([leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)])
            plan = keep(key, make_plan(*arguments, **choices))
        plan(*arguments)

    return launch


def _describe(value: Any) -> Hashable:
    if type(value) is tuple:
        return tuple(map(_describe, value))
    return geometry(value) if hasattr(value, "data_ptr") else value


def _check_memory(tensors: list[Tensor]) -> None:
    if len(devices := sorted({str(tensor.device) for tensor in tensors})) > 1:
        raise RuntimeError(f"expected all tensors to be on one device, but found {' and '.join(devices)}")
    if any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in tensors):
        raise RuntimeError("the memory of a tensor is freed or was never allocated")
