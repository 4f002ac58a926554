"""Presents transformers' growing cache as tensors of fixed shapes, which a recorded step needs."""

import contextlib
import operator
import sys
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import CacheLayerMixin, DynamicCache, EncoderDecoderCache

from torch_gguf.hf.decoding.recorder import Unrecordable
from torch_gguf.hf.fused.kv_cache import (
    COMPRESSED_LAYERS,
    CONVOLVING_LAYERS,
    OWN_ATTRIBUTES,
    BufferedLayer,
    Cursor,
    as_buffered,
    is_stock_cache,
)
from torch_gguf.hf.fused.stock import code_of

_STATE_METHODS = "update_conv_state", "update_recurrent_state", "update_compressed_states"
_OF_KEYS = {*OWN_ATTRIBUTES, "cumulative_length", "_sliding_window_tensor"}  # attributes that are no state
_UNUSED_LAYER = getattr(cache_utils, "DummyLayer", None)  # as for Gemma 4's shared keys, in newer transformers
_PATCHED = "its cache has been patched"
_END, _MEMORY = operator.attrgetter("end"), operator.attrgetter("memory")


class StaticView:
    """Gives recorded steps fixed memory for a default cache's keys, values and recurrent states.

    For each step, call `prepare`, run or replay the step, and then call `advance`.
    """

    def __init__(self, cache: Any) -> None:
        is_pair = type(cache) is EncoderDecoderCache
        own = cache.self_attention_cache if is_pair else cache
        if type(own) is not DynamicCache or own.offloading:
            raise Unrecordable("it does not use the default cache")
        if not is_stock_cache(own):
            raise Unrecordable(_PATCHED)
        self._references = weakref.ref(cache), weakref.ref(own)  # A loop's view lasts for as long as its cache.
        self.layers: list[BufferedLayer] = []
        self._stateful = [*cache.cross_attention_cache.layers] if is_pair else []
        for layer in own.layers:
            if upgraded := as_buffered(layer):
                self.layers.append(upgraded)
                self._stateful += [upgraded] if isinstance(upgraded, COMPRESSED_LAYERS + CONVOLVING_LAYERS) else []
            elif isinstance(layer, CacheLayerMixin):
                raise Unrecordable(f"its cache has a {type(layer).__name__}")
            else:
                self._stateful.append(layer)
        self.states: list[Tensor] = []

    @property
    def cache(self) -> Any:
        return self._references[0]()

    @property
    def _own(self) -> Any:
        return self._references[1]()

    @property
    def is_compressed(self) -> bool:
        """Whether some layer compresses its keys, so that `cut_mask` cannot cut the model's masks to fit."""
        return any(isinstance(layer, COMPRESSED_LAYERS) for layer in self.layers)

    @property
    def has_slot_biases(self) -> bool:
        """Whether the model passes its modules a bias for each slot of the cache, which `cut_mask` does not cut."""
        return any(isinstance(layer, CONVOLVING_LAYERS) for layer in self.layers)

    @property
    def is_fused(self) -> bool:
        """Whether only our attention kernel read the keys and values in the last step."""
        return not self.is_compressed and all(layer.is_fused for layer in self.layers if layer.length)

    @property
    def is_empty(self) -> bool:
        """Whether the cache is still empty. The first call runs other code than a step, so it is not recorded."""
        if self.layers:
            return not self.layers[0].length
        return not any(all(getattr(layer, "has_previous_state", {0: False}).values()) for layer in self._stateful)

    @property
    def takes_padding(self) -> bool:
        """Whether the cache is unused, and could forget a prompt's last tokens. A recurrent state could not."""
        has_state = any(type(layer) is not _UNUSED_LAYER for layer in self._stateful)
        return bool(self.layers) and not has_state and not any(layer.is_initialized for layer in self.layers)

    def prepare(self, count: int) -> Hashable:
        """Makes room for `count` tokens, and lists the cache's `tensors`. Returns a key for the matching recording."""
        if not self._is_stock():
            raise Unrecordable(_PATCHED)
        if any(getattr(layer, "record_past", False) for layer in self._stateful):
            raise Unrecordable("speculative decoding keeps a growing history of its recurrent states")
        self.filled = [layer for layer in self.layers if layer.length]  # a layer may borrow another's keys
        description, ends = [], dict[int, int]()
        self._reserve(count)
        for layer in self.filled:
            keys = layer.buffers[0]
            group = ends.setdefault(keys.end, len(ends))
            description.append((keys.memory.shape, keys.memory.dtype, layer.first_position, group))
        self._count, self._ends = count, list(ends)
        self._buffers = [buffer for layer in self.filled for buffer in layer.buffers]
        self.keep_states_in_place()
        self._places = self._walk_states()[1]
        self.states = [holder[name] for holder, name in self._places]
        self.tensors: list[Tensor] = [*map(_MEMORY, self._buffers), *self.states]
        self._room = min((buffer.memory.shape[2] - buffer.end for buffer in self._buffers), default=sys.maxsize)
        self._left_at: list[int] = list(map(_END, self._buffers))
        return tuple(description), self.describe_states()

    def _reserve(self, count: int) -> None:
        """Makes room in each layer. Layers of one kind share a mask, so a position gets the same slot in all."""
        kinds = defaultdict(list)
        for layer in self.filled:
            layer.reserve(count)
            kinds[getattr(layer, "sliding_window", None)].append(layer)
        for layers in kinds.values():
            if not _are_aligned(layers):  # One has moved, since a caller holds its keys or they overflowed.
                for layer in layers:
                    layer.reserve(count, moves=True)
                if not _are_aligned(layers):
                    raise Unrecordable("the layers of its cache differ in length")

    def advance(self) -> None:
        """Adds the step's tokens to each layer's length, except in layers that Python has updated itself."""
        self._advance(range(len(self.filled)))
        self._left_at, self._room = list(map(_END, self._buffers)), self._room - self._count

    def _advance(self, indices: Iterable[int]) -> None:
        for index in indices:
            if not self._has_grown(index):
                self.filled[index].advance(self._count)

    def _has_grown(self, index: int) -> bool:
        """Whether a filled layer already holds this step's tokens. One that has moved to new memory does."""
        keys = self._buffers[2 * index]
        return keys.end != self._left_at[2 * index] or keys.memory is not self.tensors[2 * index]

    def prepare_again(self, count: int) -> bool:
        """A quick `prepare`, after tokens were only added or taken back. Returns False if the memory will not do."""
        if not (all(map(operator.is_, map(_MEMORY, self._buffers), self.tensors)) and self.has_same_states()):
            return False
        self._left_at, self._count = list(map(_END, self._buffers)), count
        self._ends = list(dict.fromkeys(self._left_at))
        self._room = min((buffer.memory.shape[2] - buffer.end for buffer in self._buffers), default=sys.maxsize)
        return self.has_room()

    def has_room(self) -> bool:
        """Whether the memory has room for another step of the same width."""
        return self._room >= self._count

    def is_untouched(self) -> bool:
        """Whether nobody has touched the cache since `advance`."""
        return (
            list(map(_END, self._buffers)) == self._left_at
            and all(map(operator.is_, map(_MEMORY, self._buffers), self.tensors))
            and self.has_same_states()
            and self._is_stock()
        )

    def _is_stock(self) -> bool:
        kinds = set(map(type, self._stateful))
        return is_stock_cache(self._own) and all(code_of(kind, *_STATE_METHODS).is_stock for kind in kinds)

    def has_same_states(self) -> bool:
        """Whether the layers still hold the very state tensors that `prepare` listed."""
        return all(holder.get(name) is state for (holder, name), state in zip(self._places, self.states, strict=True))

    def describe_states(self) -> Hashable:
        return self._walk_states()[0]

    def _walk_states(self) -> tuple[Hashable, list[tuple[dict[Any, Any], Any]]]:
        """Describes the layers' states, and lists the dictionary and the key under which each tensor is kept."""
        description, places, holders = [], [], [vars(layer) for layer in self._stateful]
        for holder in holders:
            for name, value in holder.items():
                if name in _OF_KEYS:
                    continue
                if isinstance(value, dict):
                    holders.append(value)
                elif isinstance(value, Tensor):
                    places.append((holder, name))
                    description.append(_geometry(value))
                else:
                    description.append(len(value) if isinstance(value, list) else value)
        return tuple(description), places

    def keep_states_in_place(self) -> None:
        """Copies each state that beam search or a layer has replaced into the old tensor, and puts that back."""
        places = self._walk_states()[1]
        for (holder, name), old in zip(places, self.states, strict=True) if len(places) == len(self.states) else ():
            if (new := holder[name]) is not old and _geometry(new) == _geometry(old):
                holder[name] = old.copy_(new)

    @property
    def mask_width(self) -> int:
        """The width of a mask that covers every slot of the longest layer."""
        return max((layer.first_position + layer.buffers[0].memory.shape[2] for layer in self.filled), default=0)

    def positions(self, count: int) -> Tensor:
        """Returns the length before and after this step, followed by the slots that each group of layers writes."""
        length = self.filled[0].length if self.filled else 0
        return torch.tensor(
            [length, length + count, *(end + i for end in self._ends for i in range(count))], device="cpu"
        )

    @contextlib.contextmanager
    def as_static(self, positions: Tensor) -> Iterator[None]:
        """A context in which the layers act as a static cache, and write at `positions`."""
        slots = dict(zip(self._ends, positions[2:].chunk(len(self._ends) or 1), strict=False))
        for layer in self.layers:  # the empty ones too, or the cache would not count as static
            layer.cursor = Cursor(slots.get(layer.buffers[0].end, positions[:0]), positions[0], positions[1])
        try:
            yield
        finally:
            for layer in self.layers:
                layer.cursor = None

    def written(self) -> list[int]:
        """The indices of the filled layers that the step being recorded has updated so far."""
        cursors = (layer.cursor for layer in self.filled)
        return [index for index, at in enumerate(cursors) if at and at.length_before is at.length_after]

    @contextlib.contextmanager
    def as_dynamic(self, written: Iterable[int]) -> Iterator[None]:
        """A context in which a foreign module sees an ordinary cache, whose `written` layers hold the new tokens."""
        cursors = [(layer, layer.cursor) for layer in self.layers if layer.cursor]
        for layer, _ in cursors:
            layer.cursor = None
        self._advance(written)
        try:
            yield
        finally:
            for layer, cursor in cursors:
                has_grown = layer in self.filled and self._has_grown(self.filled.index(layer))
                layer.cursor = cursor._replace(length_before=cursor.length_after) if has_grown else cursor

    def holds(self, tensor: Tensor) -> bool:
        return any(tensor.untyped_storage() is own.untyped_storage() for own in self.tensors)

    def is_fixed_mask(self, mask: Any) -> bool:
        """Whether a mask has a column for each slot of some layer's memory."""
        is_mask = isinstance(mask, Tensor) and mask.dim() in (2, 4)
        return is_mask and any(mask.shape[-1] == buffer.memory.shape[2] for buffer in self._buffers)

    def layer_for_mask(self, mask: Tensor, indices: Sequence[int | None]) -> int:
        """Finds the filled layer that a mask belongs to, given the `layer_idx` of each part of the module."""
        own = [layer for index, layer in enumerate(self._own.layers) if index in indices]
        is_recurrent = own and not any(layer in self.layers for layer in own)  # and so takes any mask
        for index, layer in enumerate(self.filled):
            if (is_recurrent or layer in own) and layer.buffers[0].memory.shape[2] == mask.shape[-1]:
                return index
        raise Unrecordable("a module with a hook or other code attends to the keys of another layer")

    def cut_mask(self, mask: Tensor, index: int) -> Tensor:
        """Cuts a fixed mask to the keys that a filled layer would return in an eager step."""
        layer = self.filled[index]
        return mask[..., layer.first_visible(layer.buffers[0]) : self._left_at[2 * index] + self._count]


def _are_aligned(layers: list[BufferedLayer]) -> bool:
    return len({(layer.length, each.end, each.memory.shape[2]) for layer in layers for each in layer.buffers}) == 1


def _geometry(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
