"""A recorded step, which repeats its calls on fixed buffers. Views and allocations then cost nothing.

On the CPU, a run of our own kernels is a single call into C++. On a GPU, a run of any calls is a CUDA graph.
"""

import functools
import heapq
import itertools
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


@dataclass
class Program:
    """The calls that replay a tape. Calling it runs them."""

    calls: list[Callable[[], Any]]
    entries: list[Any]  # of whose tensors C++ keeps only the addresses

    def __call__(self) -> None:
        _call_each(self.calls)


class Tape:
    """The recorded calls of a step, with their temporaries and constants.

    It refers to the weights and the cache only between `attach` and `release`.

    Args:
        recorder: one that has finished.
        outside: the memory of the model and of the cache.
    """

    def __init__(self, recorder: Recorder, outside: Sequence[UntypedStorage], device: torch.device) -> None:
        self._device, entries, aliases = device, list(recorder.entries), dict[Buffer, Buffer]()
        for cloned, copied_back, clone, state in recorder.round_trips:
            if clone.last_use == copied_back:
                entries[cloned], entries[copied_back], aliases[clone] = None, None, state
        places = {storage: index for index, storage in enumerate(outside)}
        own = _share_memory([each for each in recorder.temporaries if each not in aliases])
        self._borrowed = []
        for tensor, buffer, geometry in recorder.views.values():
            buffer = aliases.get(buffer, buffer)
            if buffer.storage in places:
                self._borrowed.append((tensor, places[buffer.storage], geometry))
            else:
                tensor.set_(own[buffer] if buffer.storage is None else buffer.storage, *geometry)
        self._entries = [entry for entry in entries if entry is not None]
        self._linked: list[Any] = []
        weights = {id(tensor) for tensor, _, _ in self._borrowed}
        self._interleaved = {id(entry) for entry in self._entries if id(low_rank.strided_stack(entry)) in weights}

    @property
    def gains_by_copies(self) -> bool:
        """Whether the step has LoRA on experts, whose factors it reads faster from a copy in another order."""
        return bool(self._interleaved)

    def attach(self, outside: Sequence[UntypedStorage]) -> None:
        """Points the tape at the weights and the cache, which must be laid out as the recorded ones were."""
        for tensor, place, geometry in self._borrowed:
            tensor.set_(outside[place], *geometry)
        self._linked = _join_kernels(merge_launches(self._entries))

    def release(self) -> None:
        if self._linked:
            nothing = {device: UntypedStorage(device=device) for device in (self._device, torch.device("cpu"))}
            for tensor, _, _ in self._borrowed:
                tensor.set_(nothing[tensor.device], 0, (0,), (1,))
            self._linked = []

    def program(
        self, pool: cuda_graph.Pool, before: Sequence[Any] = (), after: Sequence[Any] = (), copies: Copies | None = None
    ) -> Program:
        """Returns a program that runs `before`, the step and `after`. It is valid until the tape is attached again.

        With `copies` it reads some weights from there, after adding those that are missing.
        """
        calls: list[Callable[[], Any]] = []
        own = [*before, *(self._linked if copies is None else self._reading(copies)), *after]
        entries = _join_kernels(own)
        for is_python, group in itertools.groupby(entries, lambda entry: isinstance(entry, Branch | Segment)):
            run = list(group)
            is_graphed = cuda_graph.is_graphed(self._device)
            if is_python or (not is_graphed and all(isinstance(entry, _KEPT) for entry in run)):
                calls += map(as_call, run)
            else:
                replay = functools.partial(_without_autocast, self._device.type, list(map(as_call, run)))
                calls.append(cuda_graph.Graphed(replay, self._device, pool) if is_graphed else replay)
        return Program(calls, own)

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


def _join_kernels(entries: list[Any]) -> list[Any]:
    """Joins each run of native kernels into one call into C++."""

    def is_native(entry: Any) -> bool:
        return isinstance(entry[0], str) if isinstance(entry, tuple) else isinstance(entry, _KEPT)

    joined: list[Any] = []
    for are_native, group in itertools.groupby(entries, is_native):
        run = list(group)
        joined += [extension.kernels.keep(*run)] if are_native else run
    return joined


def _share_memory(buffers: list[Buffer]) -> dict[Buffer, UntypedStorage]:
    """Allocates the temporaries. Each reuses the memory of a dead one of its size, which is likely still cached."""
    found: dict[Buffer, UntypedStorage] = {}
    idle_from: dict[Any, list[tuple[int, int, UntypedStorage]]] = defaultdict(list)
    for number, buffer in enumerate(buffers):
        size, device = buffer.nbytes, buffer.device
        alike = idle_from[size, device]
        is_idle = alike and alike[0][0] <= buffer.first_use
        found[buffer] = heapq.heappop(alike)[2] if is_idle else UntypedStorage(size, device=device)
        heapq.heappush(alike, (buffer.last_use + MERGED_ENTRIES, number, found[buffer]))
    return found
