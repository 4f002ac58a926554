"""Launches kernels from plans that are made once, since Python would otherwise take longer than the GPU."""

import contextlib
import functools
import math
import subprocess
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from triton import knobs
from triton.errors import TritonError
from triton.runtime import driver

from torch_gguf.backends.extension import listener
from torch_gguf.backends.proving import CompileError, note_launch
from torch_gguf.backends.triton.card import card_of
from torch_gguf.backends.triton.floats import INTERPRETED
from torch_gguf.backends.triton.precompiling import announcing
from torch_gguf.internals.of_torch import direct_allocator, tree_leaves, without_dispatch_modes

Plan = Callable[..., Any]

_KEPT_PLANS = 4096  # Eager attention makes one for each length of the cache.
plans: dict[Hashable, Plan] = {}  # They hold no tensor of a caller, so weights of one geometry share theirs.


# Triton's own two are meant for kernels, and take microseconds to call.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


class Launch:
    """A kernel with its grid, its last arguments and its options. Calling it with the first arguments launches it.

    The first call compiles the kernel. Later ones go straight to its launcher, so their tensors must have the dtypes
    and alignment of the first. `device` must be the current one. Pass `debug=True` to keep a kernel's assertions,
    and `overlaps=True` for a kernel that calls `overlap.wait_for_inputs`. On the meta device it only compiles.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], device: torch.device, *settings: Any, **options: Any):
        self.kernel, self._grid, self.settings = kernel, (*grid, 1, 1)[:3], settings
        card = card_of(device)
        if options.pop("overlaps", False) and card.overlaps_kernels:
            options["launch_pdl"] = True
        self._options = {
            "sanitize_overflow": False,  # Unpackers overflow by design.
            "enable_fp_fusion": True,
            **options,
        }
        if card.is_amd:
            self._options.pop("maxnreg", None)
        self._only_compiles = device.type == "meta"
        self._direct: Callable[[tuple[Any, ...]], None] | None = None

    def __call__(self, *arguments: Any) -> None:
        if tell := listener.get():
            tell((self, *arguments))
            with without_dispatch_modes():  # The interpreter's own copies are no part of the step.
                self._run(arguments)
        else:
            self._run(arguments)

    def _run(self, arguments: tuple[Any, ...]) -> None:
        if self._direct and not _has_hooks():
            self._direct(arguments + self.settings)
            return
        if self._only_compiles:
            self.kernel.warmup(*arguments, *self.settings, grid=self._grid, **self._options)
            return
        try:
            with contextlib.nullcontext() if self._direct or INTERPRETED else announcing(self.kernel.__name__):
                compiled = self.kernel[self._grid](*arguments, *self.settings, **self._options)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TritonError, subprocess.CalledProcessError) as error:
            raise CompileError(_cause_of(error)) from error
        if compiled:  # not if interpreted
            self._direct = _direct_launcher(compiled, self._grid)
        note_launch(compiled or self.kernel)


def _cause_of(error: BaseException) -> str:
    """One line. Triton wraps an error once for each function on its way, in a quote of the source."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().rpartition("\n")[2] or type(error).__name__


def _has_hooks() -> bool:
    """Whether a profiler such as Proton listens to launches. Triton holds a chain of hooks, or else one, or None."""
    before, after = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


def _direct_launcher(compiled: Any, grid: tuple[int, ...]) -> Callable[[tuple[Any, ...]], None]:
    """Calls a compiled kernel's launcher on the current stream, without the details and hooks of a profiler."""
    (x, y, z), run = grid, compiled.run
    device, stream_of = driver.active.get_current_device(), driver.active.get_current_stream
    return lambda arguments: run(
        x, y, z, stream_of(device), compiled.function, compiled.packed_metadata, None, None, None, *arguments
    )


def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """A `torch.empty` with these arguments that takes a third of the time. `device` must be the current one.

    It skips the parser and the dispatcher, as the code that Inductor writes does.
    """
    if device.type == "meta":
        return functools.partial(torch.empty, shape, dtype=dtype, device=device)
    empty = direct_allocator(device)
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    # A recording has to see the allocation, or it would take the memory for a constant and never share it.
    return lambda: torch.empty(shape, dtype=dtype, device=device) if listener.get() else empty(shape, strides, dtype)


def geometry(tensor: Tensor) -> Hashable:
    """All of a tensor that a plan, or Triton's choice of a compiled kernel, may depend on. FSDP empties storages."""
    alignment, is_freed = tensor.data_ptr() & 15, not tensor.untyped_storage().nbytes()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, alignment, is_freed


def keep(key: Hashable, device: torch.device, plan: Plan) -> Plan:
    """Stores a plan for later calls. Returns the stored one, which makes `device` the current one while it runs."""
    if len(plans) >= _KEPT_PLANS:
        plans.clear()
    if torch.cuda.device_count() > 1:
        plan = functools.partial(_run_on, device.index, plan)
    plans[key] = plan
    return plan


def _run_on(device: int | None, plan: Plan, *arguments: Any) -> Any:
    if device is None or device == torch.cuda.current_device():
        return plan(*arguments)
    with torch.cuda.device(device):
        return plan(*arguments)


def planned(make_plan: Callable[..., Launch]) -> Callable[..., None]:
    """Turns a function that plans a launch into one that launches, and plans only for tensors of a new geometry.

    Positional arguments are the kernel's first ones. Keyword arguments are for the plan alone.
    """

    @functools.wraps(make_plan, assigned=("__name__", "__doc__"))
    def launch(*arguments: Any, **choices: Hashable) -> None:
        key = make_plan, _describe(arguments), *choices.items()
        if (plan := plans.get(key)) is None:
            tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
            _check_memory(tensors)
            plan = keep(key, tensors[0].device, make_plan(*arguments, **choices))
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
