"""Layers of transformers' `DynamicCache` that append in place, where the stock ones copy everything for each token.

A stock layer becomes one of these where it lies, and behaves as before. A copy or a pickle of it is stock again.
"""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from torch_gguf.backends.allocation import lazy_zeros
from torch_gguf.hf.fused.stock import code_of
from torch_gguf.ops.layers import store

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "layer_past")  # the argument's, by family and release
# Layers that also keep compressed keys, as DeepSeek V4's do. transformers 5.17 has none.
_COMPRESSED = "DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer"
COMPRESSED_LAYERS = tuple(getattr(cache_utils, name) for name in _COMPRESSED if hasattr(cache_utils, name))
# Layers that also keep a convolution's state, as Inkling's do.
CONVOLVING_LAYERS = (
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)
OWN_ATTRIBUTES = "buffers", "cursor", "next_caller", "is_fused", "has_overflowed", "keeps_past"  # of a `BufferedLayer`


def find_cache(arguments: Mapping[str, Any]) -> Any:
    for name in CACHE_NAMES:
        if (cache := arguments.get(name)) is not None:
            return cache
    return None


def is_stock_cache(cache: Any) -> bool:
    """Whether this is a default cache whose `update` nobody has patched, so that ours may take its place."""
    return type(cache) is DynamicCache and not cache.offloading and "update" not in vars(cache) and _is_stock_update()


def _is_stock_update() -> bool:
    return all(code_of(kind, "update").is_stock for kind in (DynamicCache, DynamicLayer, DynamicSlidingWindowLayer))


def buffered(cache: Any, index: int | None) -> "BufferedLayer | None":
    """Turns one of a default cache's layers into a `BufferedLayer`, in place. Returns it, or None for other kinds."""
    if index is None or not is_stock_cache(cache):
        return None
    while cache.layer_class_to_replicate and len(cache.layers) <= index:
        cache.layers.append(cache.layer_class_to_replicate())
    return as_buffered(cache.layers[index]) if index < len(cache.layers) else None


def as_buffered(layer: Any) -> "BufferedLayer | None":
    """`buffered`, for a layer of a cache that is known to be stock."""
    if kind := _BUFFERED.get(type(layer)):
        layer.buffers = Buffer(vars(layer).pop("keys")), Buffer(vars(layer).pop("values"))
        layer.__class__ = kind
    return layer if isinstance(layer, BufferedLayer) else None


def capacity_for(tokens: int) -> int:
    """Rounds a count of tokens up to one of a few sizes, since a step is recorded anew for each size of cache."""
    step = max(256, 1 << max(tokens.bit_length() - 3, 0))
    return -(-tokens // step) * step


class Buffer:
    """Holds one layer's keys or values, as `memory[:, :, start:end]` or as a tensor that was `assigned` to it.

    A caller may hold the slots before `lent_until`, so they are never written again.
    """

    def __init__(self, assigned: Tensor | None) -> None:
        self.memory: Any = None
        self.start = self.end = self.lent_until = 0
        self.assigned = assigned

    def get(self) -> Tensor | None:
        return self.assigned if self.memory is None else self.memory[:, :, self.start : self.end]

    def lend(self) -> Tensor | None:
        """Returns the contents to a caller who may keep them."""
        self.lent_until = max(self.lent_until, self.end)
        return self.get()

    def set(self, tensor: Tensor | None) -> None:
        """Replaces the contents. A slice of the same memory, as `crop` assigns, is kept without a copy."""
        if tensor is not None and (memory := self.memory) is not None and _shares_memory(tensor, memory):
            start, rest = divmod(tensor.storage_offset(), memory.shape[3])
            run = memory[:, :, start : start + tensor.shape[2]] if tensor.dim() == 4 else None
            if run is not None and not rest and (run.shape, run.stride()) == (tensor.shape, tensor.stride()):
                self.start, self.end = start, start + tensor.shape[2]
                return
        self.memory, self.assigned = None, tensor

    def reserve(self, count: int, like: Tensor | None, dtype: torch.dtype | None, least: int) -> None:
        """Makes room for `count` more tokens. New memory has at least `least` slots."""
        memory = self.memory
        is_free = memory is not None and self.lent_until <= self.end <= memory.shape[2] - count
        if not is_free or dtype not in (None, memory.dtype):
            self.move(count, like, dtype, least)

    def move(self, count: int, like: Tensor | None, dtype: torch.dtype | None, least: int) -> None:
        """Copies the contents to new memory, with room for `count` more tokens."""
        held = self.get()
        length = held.shape[2] if held is not None and held.dim() == 4 else 0
        source: Any = held if length else like
        batch, heads, _, size = source.shape
        # Zeros, since a masked slot would still spread a NaN. A later call may run outside inference mode.
        with torch.inference_mode(False):
            shape = batch, heads, capacity_for(max(length + count, least)), size
            memory = lazy_zeros(shape, dtype or source.dtype, source.device)
        if length:
            memory[:, :, :length] = source
        self.memory, self.start, self.end, self.lent_until, self.assigned = memory, 0, length, 0, None


class Caller(enum.Enum):
    """Who calls a cache layer's `update`, which decides whether it may reuse its memory and keep float16."""

    UNKNOWN = enum.auto()  # It may keep what it gets.
    INDIRECT = enum.auto()  # It keeps nothing, but other code than the fused attention reads what it gets.
    FUSED = enum.auto()
    FUSED_ON_HALVES = enum.auto()  # Its attention takes float16 keys and values.


class Cursor(NamedTuple):
    """The positions at which a recorded step writes. They are tensors, so that a replay can change them."""

    slots: Tensor
    length_before: Tensor
    length_after: Tensor


class BufferedLayer(DynamicLayer):
    """A layer of the KV cache that appends to preallocated memory."""

    buffers: tuple[Buffer, Buffer]
    next_caller = Caller.UNKNOWN  # of `update`, which the fused attention sets beforehand
    is_fused = False  # whether the last update went straight to the fused attention
    has_overflowed = False  # float16, so that it keeps float32
    keeps_past = False  # whether a window keeps what it has passed, until `take_back`
    # With a cursor this is a static cache: `update` gives all of its memory, and leaves `advance` to the caller.
    cursor: Cursor | None = None

    keys = property(lambda self: self.buffers[0].lend(), lambda self, tensor: self.buffers[0].set(tensor))
    values = property(lambda self: self.buffers[1].lend(), lambda self, tensor: self.buffers[1].set(tensor))

    @property
    def is_compileable(self) -> bool:  # type: ignore[override]
        return self.cursor is not None

    @property
    def first_position(self) -> int:
        """The position of the token in the memory's first slot."""
        return self.length - self.buffers[0].end

    @property
    def length(self) -> int:
        keys = self.buffers[0]
        return super().get_seq_length() if keys.memory is None else keys.end - keys.start

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        caller, self.next_caller = self.next_caller, Caller.UNKNOWN
        self.is_fused = caller in (Caller.FUSED, Caller.FUSED_ON_HALVES) and not self.has_overflowed
        dtype = torch.float16 if caller is Caller.FUSED_ON_HALVES and not self.has_overflowed else None
        keys, values = self.buffers
        if cursor := self.cursor:
            self.cursor = cursor._replace(length_before=cursor.length_after)
            store((keys.memory, values.memory), (key_states, value_states), cursor.slots)
            return keys.memory.to(dtype or key_states.dtype), values.memory.to(dtype or value_states.dtype)
        is_traced = torch.is_grad_enabled() or torch.compiler.is_compiling()  # Autograd may have saved the memory.
        if is_traced or key_states.dim() != 4 or (caller is Caller.UNKNOWN and not _is_stock_update()):
            found = super().update(key_states, value_states, *args, **kwargs)
            return found[0].to(key_states.dtype), found[1].to(value_states.dtype)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        count, targets, results = key_states.shape[2], [], []
        for buffer, states in ((keys, key_states), (values, value_states)):
            buffer.reserve(count, states, dtype or states.dtype, self._least_capacity())
            targets.append(buffer.memory[:, :, buffer.end : buffer.end + count])
            results.append(buffer.memory[:, :, self.first_visible(buffer) : buffer.end + count])
        try:
            store(targets, (key_states, value_states), None)
        except OverflowError:
            self.has_overflowed, self.next_caller = True, caller
            return self.update(key_states, value_states)
        if caller is Caller.UNKNOWN:
            keys.lent_until = values.lent_until = keys.end + count
        self.advance(count)
        return results[0], results[1]

    def start_in(self, keys: Tensor, values: Tensor, like: Tensor) -> None:
        """Gives an unused layer this zeroed memory. `like` has the dtype and the device of the states to come."""
        self.lazy_initialization(like, like)
        for buffer, memory in zip(self.buffers, (keys, values), strict=True):
            buffer.memory, buffer.assigned = memory, None

    def reserve(self, count: int, moves: bool = False) -> None:
        """Makes room for `count` more tokens in a layer that holds some. With `moves`, always in new memory."""
        for buffer in self.buffers:
            (buffer.move if moves else buffer.reserve)(count, None, None, self._least_capacity())

    def advance(self, count: int) -> None:
        for buffer in self.buffers:
            buffer.end += count

    def take_back(self, count: int) -> None:
        """Forgets the last tokens, whose slots the next ones overwrite. Nobody may hold a view of those."""
        for buffer in self.buffers:
            buffer.end -= count
            buffer.lent_until = min(buffer.lent_until, buffer.end)

    def get_seq_length(self) -> Any:
        return self.cursor.length_before if self.cursor else self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if self.cursor:
            return self.buffers[0].memory.shape[2], self.first_position
        return super().get_mask_sizes(query_length)

    def reorder_cache(self, beam_idx: Any) -> None:
        if any(each.memory is None or each.lent_until or len(each.memory) != len(beam_idx) for each in self.buffers):
            return super().reorder_cache(beam_idx)
        for buffer in self.buffers:
            held: Any = buffer.get()
            held.copy_(held.index_select(0, beam_idx.to(held.device)))
        return None

    def crop(self, *args: Any, **kwargs: Any) -> None:
        lent = [buffer.lent_until for buffer in self.buffers]
        super().crop(*args, **kwargs)  # which reads the keys and values, and keeps none
        for buffer, until in zip(self.buffers, lent, strict=True):
            buffer.lent_until = until

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name not in OWN_ATTRIBUTES}
        for name, held in zip(("keys", "values"), map(Buffer.get, self.buffers), strict=True):
            state[name] = held if held is None else held.clone()
        return type(self).__bases__[-1], (state["sliding_window"],) if self.is_sliding else (), state

    def _least_capacity(self) -> int:
        return 0

    def first_visible(self, buffer: Buffer) -> int:
        return buffer.start


class BufferedWindowLayer(BufferedLayer, DynamicSlidingWindowLayer):
    """A sliding-window layer that drops old tokens only when its memory is full, so that the others seldom move."""

    @property
    def length(self) -> int:
        return self.cumulative_length

    def advance(self, count: int) -> None:
        super().advance(count)
        self.cumulative_length += count
        for buffer in () if self.record_past or self.keeps_past else self.buffers:
            buffer.start = self.first_visible(buffer)
            if count > 1 and buffer.memory.shape[2] > capacity_for(2 * self.sliding_window):
                buffer.move(0, None, None, self._least_capacity())  # Most of a long prompt is out of sight.

    def take_back(self, count: int) -> None:
        super().take_back(count)
        self.cumulative_length, self.keeps_past = self.cumulative_length - count, False
        for buffer in self.buffers:
            buffer.start = self.first_visible(buffer)

    def crop(self, *args: Any, **kwargs: Any) -> None:
        super().crop(*args, **kwargs)
        self.cumulative_length = int(self.cumulative_length)  # transformers 5.17 crops by a tensor

    def _least_capacity(self) -> int:
        return 2 * self.sliding_window if self.cumulative_length >= self.sliding_window else 0

    def first_visible(self, buffer: Buffer) -> int:
        return max(buffer.start, buffer.end - self.sliding_window + 1)


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return not torch.compiler.is_compiling() and a.dtype == b.dtype and a.untyped_storage() is b.untyped_storage()


def _buffered_kind(stock: Any) -> type:
    """Makes the buffered subclass of a layer that also has other states, which only its own `reorder_cache` moves."""
    ours = BufferedWindowLayer if issubclass(stock, DynamicSlidingWindowLayer) else BufferedLayer
    return type(f"Buffered{stock.__name__}", (ours, stock), {"reorder_cache": stock.reorder_cache})


_BUFFERED: dict[type, type] = {DynamicLayer: BufferedLayer, DynamicSlidingWindowLayer: BufferedWindowLayer}
_BUFFERED |= {kind: _buffered_kind(kind) for kind in COMPRESSED_LAYERS + CONVOLVING_LAYERS}
