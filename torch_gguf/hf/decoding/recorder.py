"""Records the operators and kernels that a step calls, while the step runs as usual."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from torch_gguf.backends import extension
from torch_gguf.backends.native_operators import as_exact_kernels, as_kernels
from torch_gguf.backends.selection import kernels_for
from torch_gguf.hf.decoding import lowering
from torch_gguf.internals.of_torch import (
    TO_COPY,
    UNSAFE_VIEW,
    DispatchKey,
    TorchDispatchMode,
    schema_of,
    tree_leaves,
    without_dispatch_modes,
    without_torch_functions,
)
from torch_gguf.ops.dispatch import is_recording
from torch_gguf.ops.library import KERNELS

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_MOST_CHAINED = 1 << 16  # elements. For more, a launch costs little beside the work.
_READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}  # which the dispatcher does not see


class Unrecordable(Exception):
    """Raised where a step cannot be replayed. The message says why."""


class OtherBranch(Exception):
    """Raised by a replay, before it changes anything, if the step's Python code would now take another branch."""


@dataclass
class Branch:
    """A tape's entry that checks that a flag, on which the step's Python code branched, still has its value."""

    flag: Tensor
    value: bool

    def __call__(self) -> None:
        if self.flag.item() != self.value:
            raise OtherBranch


@dataclass(eq=False)
class Buffer:
    """A storage that the step used, with the indices of the first and the last entry that used it."""

    storage: UntypedStorage | None  # None for a temporary, which the step allocated and may free as usual
    nbytes: int
    device: torch.device
    first_use: int
    last_use: int


class View(NamedTuple):
    """A tensor in a tape's entries. It has no memory until the tape points it at its buffer."""

    tensor: Tensor
    buffer: Buffer
    geometry: tuple[Any, ...]


class Recorder(TorchDispatchMode):
    """A dispatch mode that lists a step's kernels and operators as entries for a tape.

    It never stops the step. If that does something which a replay could not repeat, `why_unsupported` says what.

    Args:
        device: the model's.
        cache: the tensors that the step updates.
        same_bits: whether a replay must give an eager call's very bits.
        may_chain: whether a GPU's replays may run small operators on other kernels than this call does.

    Attributes:
        entries: calls of our kernels, as tuples, and other callables.
        round_trips: each clone of a cache's tensor that was copied back: the two entries, the clone and the original.
    """

    def __init__(self, device: torch.device, cache: Sequence[Tensor], same_bits: bool, may_chain: bool = False) -> None:
        super().__init__()
        self._as_kernels = as_exact_kernels if same_bits else as_kernels
        self.entries: list[Any] = []
        self.temporaries: list[Buffer] = []
        self.views: dict[Any, View] = {}
        self.round_trips: list[tuple[int, int, Buffer, Buffer]] = []
        self.why_unsupported: str | None = None
        self._backend = kernels_for(torch.empty(0, dtype=torch.float32, device=device))
        self.chains = may_chain and self._backend == "triton" and not same_bits
        self._cache = {tensor.untyped_storage() for tensor in cache}
        self._buffers = weakref.WeakKeyDictionary[UntypedStorage, Buffer]()
        self._clones: dict[tuple[Buffer, Buffer], int] = {}
        self._may_branch = True
        self._active = contextlib.ExitStack()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._start()
        with self._active:
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._active.close()
        try:
            yield
        finally:
            self._may_branch = False
            self._start()

    def _start(self) -> None:
        listener, flag = extension.listener, is_recording
        self._active.callback(listener.reset, listener.set(self._add_kernel if self._backend else None))
        self._active.callback(flag.reset, flag.set(True))
        self._active.enter_context(_NoReading(self.refuse))
        self._active.enter_context(self)

    def refuse(self, reason: str) -> None:
        self.why_unsupported = self.why_unsupported or reason

    def _add_kernel(self, call: extension.Call) -> None:
        with without_dispatch_modes(), without_torch_functions():
            self.entries.append(self.for_tape(call))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # a packed tensor turns this into calls on plain ones, which come back here
        if func is aten.lift_fresh.default:  # a literal, which the step may go on to overwrite
            func = aten.clone.default
        if parts := KERNELS.get(func) if self._backend and func in KERNELS else _decomposition(func):
            with self:
                return parts(*args, **kwargs)
        token = extension.listener.set(None)  # whatever the operator calls is part of it
        try:
            return (
                func(*args, **kwargs)
                if _is_view(func) or self.why_unsupported
                else self._run_operator(func, args, kwargs)
            )
        finally:
            extension.listener.reset(token)

    def _run_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs and records one operator. It uses the replay's kernels, so the first call has the bits of later ones."""
        is_native, in_place = self._backend == "native", schema_of(func).is_mutable
        calls = self._as_kernels(func, args, kwargs, args[0]) if is_native and in_place else None
        result = func(*args, **kwargs) if calls is None else args[0]
        outputs = [result] if isinstance(result, Tensor) else [leaf for leaf in tree_leaves(result) if leaf is not None]
        # A flag may choose a branch, as long as a replay can still stop there without having changed anything.
        if (
            isinstance(result, bool)
            and torch.Tag.data_dependent_output in func.tags
            and len(args) == 1
            and self._may_branch
        ):
            self.entries.append(Branch(self.for_tape(args[0]), result))
        elif reason := _why_unsupported(func, args, outputs):
            self.refuse(reason)
        elif func.overloadpacket in _ALLOCATIONS:
            self.add_temporaries(outputs)
        else:
            if not in_place:
                self.add_temporaries(outputs)
                calls = self._as_kernels(func, args, kwargs, result) if is_native else None
            self._note_round_trip(func, args, result)
            for call in calls or ():
                extension.run(*call)
                self.entries.append(self.for_tape(call))
            if calls is None:
                self.entries.append(self._in_torch(func, args, kwargs, result, outputs))
        return result

    def _in_torch(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, outputs: list[Tensor]) -> Any:
        """Returns the entry for an operator that torch has run."""
        named, targets = dict(zip(kwargs, self.for_tape(list(kwargs.values())), strict=True)), self.for_tape(outputs)
        entry = lowering.writing_into(func, self.for_tape(args), named, targets)
        is_small = self.chains and outputs and outputs[0].numel() <= _MOST_CHAINED
        calls = as_kernels(func, args, kwargs, result) if is_small else None
        return lowering.Chainable(entry, targets, self.for_tape(calls)) if calls else entry

    def _note_round_trip(self, func: Any, args: Any, result: Any) -> None:
        """Notices a recurrent state that is cloned, updated and copied back, which a replay can update in place."""
        if func not in (aten.clone.default, aten.copy_.default) or args[0].untyped_storage() not in self._cache:
            return
        state, other = args[0], result if func is aten.clone.default else args[1]
        if not (_is_whole(state) and _is_whole(other) and (state.shape, state.dtype) == (other.shape, other.dtype)):
            return
        pair = self.buffer_of(other), self.buffer_of(state)
        if func is aten.clone.default:
            self._clones[pair] = len(self.entries)
        elif self._clones.get(pair) == pair[1].last_use:
            self.round_trips.append((pair[1].last_use, len(self.entries), *pair))

    def add_temporaries(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self.buffer_of(tensor, is_temporary=True)

    def buffer_of(self, tensor: Tensor, is_temporary: bool = False) -> Buffer:
        storage, now = tensor.untyped_storage(), len(self.entries)
        if (buffer := self._buffers.get(storage)) is None:
            buffer = Buffer(None if is_temporary else storage, storage.nbytes(), storage.device, now, now)
            self._buffers[storage] = buffer
            self.temporaries += [buffer] if is_temporary else []
            self._may_branch &= storage not in self._cache
        return buffer

    def for_tape(self, value: Any) -> Any:
        """Copies an argument for the tape, with new views of its tensors, since the step may reshape its own."""
        if type(value) in (list, tuple):
            return type(value)(map(self.for_tape, value))
        if not isinstance(value, Tensor):
            return value
        buffer, geometry = self.buffer_of(value), (value.storage_offset(), value.shape, value.stride())
        buffer.last_use = len(self.entries)
        if (view := self.views.get(key := (buffer, value.dtype, geometry))) is None:
            with torch.inference_mode(False):  # A later replay may run outside it.
                view = self.views[key] = View(torch.empty(0, dtype=value.dtype, device=value.device), buffer, geometry)
        return view.tensor


class _NoReading(TorchFunctionMode):
    """Notices where a step reads a tensor's values into Python, which a replay could not repeat."""

    def __init__(self, refuse: Callable[[str], None]) -> None:
        self._refuse = refuse

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READERS:
            self._refuse(f"its forward reads a tensor's values into Python, with {func.__name__}")
        return func(*args, **(kwargs or {}))


@functools.cache
def _decomposition(func: Any) -> Callable[..., Any] | None:
    """Returns a function that splits a composite operator such as `reshape`, which inference mode leaves whole."""
    return func.decompose if func.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd) else None


@functools.cache
def _is_view(func: Any) -> bool:
    return func.is_view or func is UNSAFE_VIEW or torch.Tag.inplace_view in func.tags


def _is_whole(x: Tensor) -> bool:
    return isinstance(x, Tensor) and x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes()


def _why_unsupported(func: Any, args: Any, outputs: list[Any]) -> str | None:
    tags = func.tags
    if torch.Tag.data_dependent_output in tags or not all(isinstance(output, Tensor) for output in outputs):
        return f"its forward reads a tensor's value into Python, with {func}"
    if func is aten.index.Tensor:
        is_shaped = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    else:
        is_shaped = torch.Tag.dynamic_output_shape in tags
    if is_shaped:
        return f"a shape in its forward depends on a tensor's values, in {func}"
    is_dropout = func is aten.bernoulli_.float and args[0].is_cpu  # A replay draws a new mask, as in GRPO's rollouts.
    if torch.Tag.nondeterministic_seeded in tags and "attention" not in func.__name__ and not is_dropout:
        return f"its forward draws random numbers, with {func}"
    if func in (TO_COPY, aten.copy_.default):
        source = args[func is aten.copy_.default]
        if isinstance(source, Tensor) and source.device != outputs[0].device:
            return "its forward copies a tensor to another device"
    return None
