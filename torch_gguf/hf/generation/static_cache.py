"""A growing cache, seen for one step as tensors of fixed shapes."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache, EncoderDecoderCache

from torch_gguf.hf.generation.recording import Unrecordable
from torch_gguf.hf.kv_cache import BufferedLayer, Cursor, buffered


class StaticView:
    """The keys and values of a default cache, and its other states, such as those of recurrent layers."""

    def __init__(self, cache: Any) -> None:
        is_pair = type(cache) is EncoderDecoderCache
        self.cache, own = cache, cache.self_attention_cache if is_pair else cache
        if type(own) is not DynamicCache or own.offloading:
            raise Unrecordable("it does not use the default cache")
        self.layers: list[BufferedLayer] = []
        self._others = [*cache.cross_attention_cache.layers] if is_pair else []
        for index, layer in enumerate(own.layers):
            if upgraded := buffered(own, index):
                self.layers.append(upgraded)
            elif isinstance(layer, CacheLayerMixin):
                raise Unrecordable(f"its cache has a {type(layer).__name__}")
            else:
                self._others.append(layer)
        self.states: list[Tensor] = []

    @property
    def is_empty(self) -> bool:
        """Whether the model has yet to fill the cache, which takes other code than a step."""
        if self.layers:
            return not self.layers[0].length
        return not any(all(getattr(layer, "has_previous_state", {0: False}).values()) for layer in self._others)

    def prepare(self, count: int) -> tuple[Hashable, list[Tensor]]:
        """Makes room for `count` tokens. Returns all that a recording depends on, and the tensors that it may use."""
        if any(getattr(layer, "record_past", False) for layer in self._others):
            raise Unrecordable("speculative decoding keeps a growing history of its recurrent states")
        self.filled = [layer for layer in self.layers if layer.length]  # a layer may borrow another's keys
        description, tensors, ends = [], list[Tensor](), dict[int, int]()
        for layer in self.filled:
            layer.reserve(count)
            keys, values = layer.buffers
            tensors += keys.memory, values.memory
            group = ends.setdefault(keys.end, len(ends))
            description.append((keys.memory.shape, keys.memory.dtype, layer.first_position, group))
        self._ends = list(ends)
        others, places = self.others()
        states = [holder[name] for holder, name in places]
        if len(states) == len(self.states):
            self._keep_in_place(places, states)
        self.states = [holder[name] for holder, name in places]
        return (tuple(description), others), tensors + self.states

    def others(self) -> tuple[Hashable, list[tuple[dict[Any, Any], Any]]]:
        """A description of the layers that hold no growing keys, and where each of their tensors is kept."""
        description, places, holders = [], [], [vars(layer) for layer in self._others]
        for holder in holders:
            for name, value in holder.items():
                if isinstance(value, dict):
                    holders.append(value)
                elif isinstance(value, Tensor):
                    places.append((holder, name))
                    description.append(_geometry(value))
                else:
                    description.append(len(value) if isinstance(value, list) else value)
        return tuple(description), places

    def _keep_in_place(self, places: list[tuple[dict[Any, Any], Any]], states: list[Tensor]) -> None:
        """Beam search gives a layer new tensors for each token. Their values go to the old ones instead."""
        for (holder, name), new, old in zip(places, states, self.states, strict=True):
            if new is not old and _geometry(new) == _geometry(old):
                holder[name] = old.copy_(new)

    @property
    def mask_width(self) -> int:
        """How many positions the memory of the longest layer reaches."""
        return max((layer.first_position + layer.buffers[0].memory.shape[2] for layer in self.filled), default=0)

    def positions(self, count: int) -> Tensor:
        """The length before and after this step, and then the slots that each group of layers writes."""
        length = self.filled[0].length if self.filled else 0
        return torch.tensor(
            [length, length + count, *(end + i for end in self._ends for i in range(count))], device="cpu"
        )

    @contextlib.contextmanager
    def fixed(self, positions: Tensor) -> Iterator[None]:
        """Meanwhile the layers act as a static cache that is at `positions`."""
        slots = dict(zip(self._ends, positions[2:].chunk(len(self._ends) or 1), strict=False))
        for layer in self.layers:  # the empty ones too, or the cache would not count as static
            layer.cursor = Cursor(slots.get(layer.buffers[0].end, positions[:0]), positions[0], positions[1])
        try:
            yield
        finally:
            for layer in self.layers:
                layer.cursor = None

    def advance(self, count: int) -> None:
        for layer in self.filled:
            layer.advance(count)

    @contextlib.contextmanager
    def undone(self) -> Iterator[Callable[[], None]]:
        """Whatever a step does to the cache meanwhile is taken back. Gives the function that does so."""
        rewind = self.checkpoint()
        try:
            yield rewind
        finally:
            rewind()

    def checkpoint(self) -> Callable[[], None]:
        """A function that puts the states back as they are now. Keys and values are undone by not advancing."""
        places = self.others()[1]
        saved = [(holder, name, holder[name], holder[name].clone()) for holder, name in places]

        def rewind() -> None:
            for holder, name, tensor, values in saved:
                holder[name] = tensor.copy_(values)

        return rewind


def _geometry(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
