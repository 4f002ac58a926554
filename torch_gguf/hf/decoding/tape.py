"""A recorded step, which repeats its calls on fixed buffers. Views and allocations then cost nothing.

On the CPU, a run of our own kernels is a single call into C++. On a GPU, a run of any calls is a CUDA graph.
"""

import functools
import heapq
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import UntypedStorage

from torch_gguf.backends import extension, low_rank
from torch_gguf.backends.low_rank import Copies
from torch_gguf.hf.decoding import cuda_graph
from torch_gguf.hf.decoding.merging import MERGED_ENTRIES, merge_launches
from torch_gguf.hf.decoding.recorder import Branch, Buffer, Recorder
from torch_gguf.hf.decoding.segments import Segment

_KEPT = type(extension.kernels.keep()) if extension.unavailable_reason is None else ()
_LEAST_SCRATCH = 1 << 16  # bytes, in a temporary that is worth giving back


@dataclass
class Program:
    """The calls that replay a tape. Calling it runs them."""

    calls: list[Callable[[], Any]]
    entries: list[Any]  # of whose tensors C++ keeps only the addresses

    def __call__(self) -> None:
        _call_each(self.calls)

    @property
    def is_captured(self) -> bool:
        """Whether it is one CUDA graph, which needs its memory's addresses but none of its tensors."""
        return len(self.calls) == 1 and getattr(self.calls[0], "is_captured", False)


class Tape:
    """The recorded calls of a step, with their temporaries and constants.

    It refers to the weights and the cache only between `attach` and `release`. Its CUDA graphs outlast that, and serve
    again if the next memory has the same addresses.

    Args:
        recorder: one that has finished.
        outside: the memory of the model and of the cache.
        device: the model's.
        pool: for its CUDA graphs.
        result: if given, the tape owns no large temporary but this one. `attach` must then lend it the others.

    Attributes:
        scratch_sizes: of the memory that it must be lent, after `outside`.
    """

    def __init__(
        self,
        recorder: Recorder,
        outside: Sequence[UntypedStorage],
        device: torch.device,
        pool: cuda_graph.Pool,
        result: Buffer | None = None,
    ) -> None:
        self._device, self._pool, entries, aliases = device, pool, list(recorder.entries), dict[Buffer, Buffer]()
        for cloned, copied_back, clone, state in recorder.round_trips:
            if clone.last_use == copied_back:
                entries[cloned], entries[copied_back], aliases[clone] = None, None, state
        owners = _share_memory([each for each in recorder.temporaries if each not in aliases])
        distinct = dict.fromkeys(owners.values())
        lent = [each for each in distinct if result and each is not owners[result] and each.nbytes >= _LEAST_SCRATCH]
        places: dict[Any, int] = {each: index for index, each in enumerate([*outside, *lent])}
        own = {each: UntypedStorage(each.nbytes, device=each.device) for each in distinct if each not in places}
        self.scratch_sizes, self._borrowed = [each.nbytes for each in lent], []
        for tensor, buffer, geometry in recorder.views.values():
            buffer = aliases.get(buffer, buffer)
            memory = owners[buffer] if buffer.storage is None else buffer.storage
            if memory in places:
                self._borrowed.append((tensor, places[memory], geometry))
            else:
                tensor.set_(own[memory] if isinstance(memory, Buffer) else memory, *geometry)
        self._entries = [entry for entry in entries if entry is not None]
        self._outside: list[UntypedStorage] = []
        self._addresses: list[int] = []
        self._linked: list[Any] = []
        self._plain: Program | None = None
        weights = {id(tensor) for tensor, _, _ in self._borrowed}
        self._interleaved = {id(entry) for entry in self._entries if id(low_rank.strided_stack(entry)) in weights}

    @property
    def gains_by_copies(self) -> bool:
        """Whether the step has LoRA on experts, whose factors it reads faster from a copy in another order."""
        return bool(self._interleaved)

    def attach(self, outside: list[UntypedStorage]) -> bool:
        """Gives the tape the weights and the cache, laid out as the recorded ones were. Returns whether any is new."""
        addresses = list(map(UntypedStorage.data_ptr, outside))
        if addresses != self._addresses:
            self._plain = None
        elif self._outside and all(map(operator.is_, outside, self._outside)):
            return False
        self.release()
        self._outside, self._addresses = outside, addresses
        return True

    def release(self) -> None:
        if self._linked:
            nothing = {device: UntypedStorage(device=device) for device in (self._device, torch.device("cpu"))}
            for tensor, _, _ in self._borrowed:
                tensor.set_(nothing[tensor.device], 0, (0,), (1,))
        self._outside, self._linked = [], []
        self._plain = self._plain if cuda_graph.is_graphed(self._device) else None

    def _link(self) -> list[Any]:
        """Points the entries' tensors at the attached memory, and returns the entries as they will run."""
        if not self._linked:
            for tensor, place, geometry in self._borrowed:
                tensor.set_(self._outside[place], *geometry)
            self._linked = _join_kernels(merge_launches(self._entries))
        return self._linked

    def run(self) -> None:
        if not (self._plain and self._plain.is_captured):
            entries = self._link()
            self._plain = self._plain or self._as_program(entries)
        self._plain()

    def between(self, before: Sequence[Any], after: Sequence[Any], copies: Copies | None) -> Program:
        """Returns a program that runs `before`, the step and `after`. It is valid until the tape has new memory.

        With `copies` it reads some weights from there, after adding those that are missing.
        """
        if cuda_graph.is_graphed(self._device):  # The step's own graph holds nothing of this generation's.
            return Program([*map(as_call, before), self.run, *self._as_program(after).calls], [])
        linked = self._link()
        return self._as_program([*before, *(linked if copies is None else self._reading(copies)), *after])

    def _as_program(self, entries: Sequence[Any]) -> Program:
        calls: list[Callable[[], Any]] = []
        is_graphed, joined = cuda_graph.is_graphed(self._device), _join_kernels(entries)
        for is_python, group in itertools.groupby(joined, lambda entry: isinstance(entry, Branch | Segment)):
            run = list(group)
            if is_python or (not is_graphed and all(isinstance(entry, _KEPT) for entry in run)):
                calls += map(as_call, run)
            else:
                replay = functools.partial(_without_autocast, self._device.type, list(map(as_call, run)))
                calls.append(cuda_graph.Graphed(replay, self._device, self._pool) if is_graphed else replay)
        return Program(calls, list(entries))

    def _reading(self, copies: Copies) -> list[Any]:
        return [low_rank.on_a_copy(each, copies) if id(each) in self._interleaved else each for each in self._entries]


def as_call(entry: Any) -> Callable[[], Any]:
    if isinstance(entry, _KEPT):
        return functools.partial(extension.kernels.replay, entry)
    if isinstance(entry, tuple):
        kernel, *arguments = entry
        return (
            functools.partial(extension.run, *entry)
            if isinstance(kernel, str)
            else functools.partial(kernel, *arguments)
        )
    return entry


def _call_each(calls: list[Callable[[], Any]]) -> None:
    for call in calls:
        call()


def _without_autocast(device: str, calls: list[Callable[[], Any]]) -> None:
    if not torch.is_autocast_enabled(device):
        return _call_each(calls)
    with torch.autocast(device, enabled=False):  # Its casts are on the tape.
        _call_each(calls)


def _join_kernels(entries: Sequence[Any]) -> list[Any]:
    """Joins each run of native kernels into one call into C++."""

    def is_native(entry: Any) -> bool:
        return isinstance(entry[0], str) if isinstance(entry, tuple) else isinstance(entry, _KEPT)

    joined: list[Any] = []
    for are_native, group in itertools.groupby(entries, is_native):
        run = list(group)
        joined += [extension.kernels.keep(*run)] if are_native else run
    return joined


def _share_memory(buffers: list[Buffer]) -> dict[Buffer, Buffer]:
    """Finds whose memory each temporary uses: that of a dead one of its size, which is likely cached, or its own."""
    owners: dict[Buffer, Buffer] = {}
    idle_from: dict[Any, list[tuple[int, int, Buffer]]] = defaultdict(list)
    for number, buffer in enumerate(buffers):
        alike = idle_from[buffer.nbytes, buffer.device]
        is_idle = alike and alike[0][0] <= buffer.first_use
        owners[buffer] = heapq.heappop(alike)[2] if is_idle else buffer
        heapq.heappush(alike, (buffer.last_use + MERGED_ENTRIES, number, owners[buffer]))
    return owners
