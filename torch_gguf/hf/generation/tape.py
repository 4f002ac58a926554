"""A step as a tape of calls: the CPU's counterpart of a CUDA graph.

The tape keeps every tensor of one run, and repeats the calls on that memory. Views and allocations then cost nothing,
and each run of our own kernels is a single call into C++.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_gguf.backends import extension
from torch_gguf.backends.selection import is_native
from torch_gguf.hf.generation import lowering
from torch_gguf.hf.generation.recording import Unrecordable, refuse_reading_values

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


class _OtherBranch(Exception):
    pass


class _CacheView(NamedTuple):
    tensor: Tensor
    owner: int  # which of the cache's tensors has its memory
    geometry: tuple[Any, ...]


class Tape:
    """A `Recording` for the CPU."""

    def record(self, step: Callable[[], Any], cache: Sequence[Tensor], rewind: Callable[[], None]) -> Any:
        recorder = _Recorder(cache)
        token = extension.listener.set(recorder.add_kernel if recorder.has_kernels else None)
        try:
            with recorder:
                result = step()
        finally:
            extension.listener.reset(token)
        self._entries, self._cache_views = recorder.entries, recorder.cache_views
        self._borrowed = list(recorder.borrowed)
        self._cache, self._addresses = list(cache), list[int]()
        return result

    def attach(self, cache: Sequence[Tensor]) -> bool:
        if not (self._cache and all(map(operator.is_, cache, self._cache))):
            with torch.inference_mode():
                for view, owner, geometry in self._cache_views:
                    view.set_(cache[owner].untyped_storage(), *geometry)
            self._cache, self._addresses = list(cache), []
        return True

    def release(self) -> None:
        if self._cache:
            with torch.inference_mode():
                for view, _, _ in self._cache_views:
                    view.set_(UntypedStorage())
            self._cache = []

    def replay(self) -> bool:
        # Memory can move under a tensor, as with `share_memory_`, and C++ holds only addresses.
        addresses = [*map(UntypedStorage.data_ptr, self._borrowed), *map(Tensor.data_ptr, self._cache)]
        if addresses != self._addresses:
            self._calls, self._addresses = _link(self._entries), addresses
        try:
            with torch.inference_mode(), torch.autocast("cpu", enabled=False):
                for call in self._calls:
                    call()
        except _OtherBranch:
            return False
        return True


def _link(entries: list[Any]) -> list[Callable[[], Any]]:
    calls: list[Callable[[], Any]] = []
    for is_kernel, run in itertools.groupby(entries, lambda entry: isinstance(entry, tuple)):
        items = list(run)
        calls += [functools.partial(extension.kernels.replay, extension.kernels.keep(*items))] if is_kernel else items
    return calls


def _expect(flag: Tensor, value: bool) -> None:
    if flag.item() != value:
        raise _OtherBranch


class _Recorder(TorchDispatchMode):
    def __init__(self, cache: Sequence[Tensor]) -> None:
        super().__init__()
        self.has_kernels = is_native(torch.empty(0, dtype=torch.float32, device="cpu"))
        self.entries: list[Any] = []  # calls of our kernels, as tuples, and other callables
        self.cache_views: list[_CacheView] = []
        self.borrowed: set[UntypedStorage] = set()  # the memory that existed before, such as the weights'
        self._allocated: set[UntypedStorage] = set()
        self._owners = {tensor.untyped_storage(): index for index, tensor in enumerate(cache)}

    def add_kernel(self, call: extension.Call) -> None:
        with torch._C._DisableTorchDispatch():
            self.entries.append(self._frozen(call))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # a packed tensor turns this into calls on plain ones, which come back here
        if func is aten.lift_fresh.default:  # a literal, which the step may go on to overwrite
            func = aten.clone.default
        with self:  # inference mode leaves operators such as `reshape` whole
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        token = extension.listener.set(None)  # whatever the operator calls is part of it
        try:
            result = func(*args, **kwargs)
            if not (func.is_view or func is aten._unsafe_view.default or torch.Tag.inplace_view in func.tags):
                self._add(func, args, kwargs, result)
        finally:
            extension.listener.reset(token)
        return result

    def _add(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        outputs = [result] if isinstance(result, Tensor) else [leaf for leaf in tree_leaves(result) if leaf is not None]
        # A flag may choose a branch, as long as a replay can still stop there without having changed anything.
        if func is aten._local_scalar_dense.default and isinstance(result, bool) and not self.cache_views:
            self.entries.append(functools.partial(_expect, self._frozen(args[0]), result))
            return
        refuse_reading_values(func, args)
        if not all(isinstance(output, Tensor) for output in outputs):
            raise Unrecordable(f"its forward calls {func}, which returns more than tensors")
        if not func._schema.is_mutable:
            self._allocated.update(output.untyped_storage() for output in outputs)
        if func.overloadpacket in _ALLOCATIONS:
            return
        if self.has_kernels and (calls := lowering.as_kernels(func, args, kwargs, result)) is not None:
            self.entries += self._frozen(calls)
        else:
            named = dict(zip(kwargs, self._frozen(list(kwargs.values())), strict=True))
            self.entries.append(lowering.into(func, self._frozen(args), named, self._frozen(outputs)))

    def _frozen(self, value: Any) -> Any:
        """`value`, with a view of our own for each tensor. The step may reshape its own in place."""
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self._frozen, value))
        if not isinstance(value, Tensor):
            return value
        storage, geometry = value.untyped_storage(), (value.storage_offset(), value.shape, value.stride())
        view = value.new_empty(0).set_(storage, *geometry)
        if storage in self._owners:
            self.cache_views.append(_CacheView(view, self._owners[storage], geometry))
        elif storage not in self._allocated:
            self.borrowed.add(storage)
        return view
