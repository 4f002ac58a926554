"""Joins the KV caches of single sequences into a batch, splits them again, and rolls them back.

In a batch all rows end in the same slot, as left-padded prompts do. A layer's *states* are all that it holds besides
keys and values, such as a recurrent layer's matrix. A step overwrites them, so going back takes a copy.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends.allocation import lazy_zeros
from torch_gguf.hf.fused.kv_cache import OWN_ATTRIBUTES, Buffer, BufferedLayer, BufferedWindowLayer, buffered

_COUNTER = "cumulative_length_linear"  # a recurrent layer's length, as a tensor


def make_buffered(cache: Any) -> Any:
    """Makes a default cache's layers append in place, as every function here expects."""
    for index in range(len(cache.layers)):
        buffered(cache, index)
    return cache


def filled_layers(cache: Any) -> list[BufferedLayer]:
    """The layers that hold keys and values."""
    return [layer for layer in cache.layers if isinstance(layer, BufferedLayer) and layer.length]


def has_states(cache: Any) -> bool:
    return any(map(_has_states, cache.layers))


def needs_checkpoints(cache: Any) -> bool:
    """Whether a cache forgets as it grows, through a recurrent state or a sliding window."""
    return has_states(cache) or any(isinstance(layer, BufferedWindowLayer) for layer in cache.layers)


def can_be_cut(cache: Any) -> bool:
    """Whether cutting a cache gives the cache of any prefix: it has no state, and no window has dropped a token."""
    windows = [layer for layer in cache.layers if isinstance(layer, BufferedWindowLayer)]
    return not has_states(cache) and all(layer.length < layer.sliding_window for layer in windows)


def size_of(cache: Any) -> int:
    """A cache's size in bytes, without its spare room."""
    held = (tensor for layer in cache.layers for tensor in (*_tensors(_states(layer)), *_keys_and_values(layer)))
    return sum(tensor.nbytes for tensor in held)


def join(caches: Sequence[Any], capacity: Callable[[int], int]) -> Any:
    """Stacks single rows' caches, the longest first, into one. `capacity` gives its slots for a number of tokens."""
    layers = []
    for parts in zip(*(cache.layers for cache in caches), strict=True):
        layer = _layer_like(parts[0], _map(_concatenated, *map(_states, parts)), ())
        if _keys_and_values(parts[0]):
            layer.buffers = tuple(_padded(rows, capacity) for rows in zip(*map(_keys_and_values, parts), strict=True))
            layer.has_overflowed = any(part.has_overflowed for part in parts)
        layers.append(layer)
    return _cache_like(caches[0], layers)


def take_row(cache: Any, index: int, length: int) -> Any:
    """Returns the cache of one row of a batch. Its keys and values are views, until it grows."""
    layers = []
    for layer in cache.layers:
        states = _map(lambda each: (each[index : index + 1] if each.dim() else each).clone(), _states(layer))
        held = [each[index : index + 1, :, max(each.shape[2] - length, 0) :] for each in _keys_and_values(layer)]
        layers.append(_layer_like(layer, _at_length(states, length) if held or _COUNTER in states else states, held))
    return _cache_like(cache, layers)


def snapshot(cache: Any, whole: bool = True) -> Any:
    """Copies a cache without its spare room.

    Unless `whole`, the copy omits the keys and values that a later snapshot of the same sequence would still hold.
    """
    layers = []
    for layer in cache.layers:
        held = _keys_and_values(layer) if whole or isinstance(layer, BufferedWindowLayer) else ()
        layers.append(_layer_like(layer, _map(Tensor.clone, _states(layer)), [each.clone() for each in held]))
    return _cache_like(cache, layers)


def resume(saved: Any, earlier: Any, length: int) -> Any:
    """Builds a cache of a sequence's first `length` tokens from two snapshots, which stay as they are.

    Args:
        saved: a whole snapshot, of that many tokens or more.
        earlier: one of just that many, or `saved` if that `can_be_cut`.
    """
    layers = []
    for last, layer in zip(saved.layers, earlier.layers, strict=True):
        states = _map(Tensor.clone, _states(layer))
        held = [each[:, :, :length] for each in _keys_and_values(layer) or _keys_and_values(last)]
        layers.append(twin := _layer_like(layer, _at_length(states, length) if held else states, held))
        if held:
            twin.has_overflowed = last.has_overflowed
    return _cache_like(saved, layers)


class Mark:
    """Saves a cache's states before a draft, so that the draft's tokens can be taken back, once."""

    def __init__(self, cache: Any) -> None:
        self._layers = filled_layers(cache)
        self._saved = [(layer, _map(Tensor.clone, _states(layer))) for layer in filter(_has_states, cache.layers)]
        for layer in self._layers:
            layer.keeps_past = True

    def keep(self, wanted: int, added: int) -> int:
        """Rolls back to the first `wanted` of the `added` tokens. Returns how many it kept: those, or none."""
        kept = 0 if self._saved and wanted < added else wanted
        for layer in self._layers:
            layer.take_back(added - kept)
        for layer, states in self._saved if kept < added else ():
            _restore(vars(layer), states)
        return kept


def _has_states(layer: Any) -> bool:
    """Whether a layer holds more than keys and values. The placeholder of one that shares another's keys does not."""
    is_plain = type(layer) in (BufferedLayer, BufferedWindowLayer)
    return not is_plain and any(isinstance(value, Tensor | dict) for value in vars(layer).values())


def _states(layer: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if name not in OWN_ATTRIBUTES}


def _keys_and_values(layer: Any) -> list[Tensor]:
    """A layer's keys and values, or an empty list."""
    found = [buffer.get() for buffer in layer.buffers] if isinstance(layer, BufferedLayer) else []
    return [each for each in found if each is not None and each.dim() == 4]


def _map(function: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    """Applies `function` to the matching tensors of nested dictionaries. Other values are taken from the first."""
    if isinstance(first, dict):
        return {name: _map(function, value, *(other[name] for other in others)) for name, value in first.items()}
    return function(first, *others) if isinstance(first, Tensor) else first


def _tensors(states: dict[Any, Any]) -> Iterator[Tensor]:
    for value in states.values():
        if isinstance(value, dict):
            yield from _tensors(value)
        elif isinstance(value, Tensor):
            yield value


def _restore(states: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """Copies saved states back in place, since a recorded step points at these tensors."""
    for name, value in saved.items():
        if isinstance(value, dict):
            _restore(states[name], value)
        elif isinstance(value, Tensor) and states[name].shape == value.shape:
            states[name].copy_(value)
        else:
            states[name] = value


def _at_length(states: dict[str, Any], length: int) -> dict[str, Any]:
    if _COUNTER in states:
        states[_COUNTER].fill_(length)
    return states | {"cumulative_length": length} if "cumulative_length" in states else states


def _concatenated(*rows: Tensor) -> Tensor:
    return torch.cat(rows) if rows[0].dim() else rows[0].clone()


def _padded(rows: Sequence[Tensor], capacity: Callable[[int], int]) -> Buffer:
    """Stacks the rows' keys or values into one buffer, padded on the left."""
    _, heads, end, size = rows[0].shape
    dtype = functools.reduce(torch.promote_types, (row.dtype for row in rows))
    buffer = Buffer(None)
    buffer.memory, buffer.end = lazy_zeros((len(rows), heads, capacity(end), size), dtype, rows[0].device), end
    for target, row in zip(buffer.memory, rows, strict=True):
        target[:, end - row.shape[2] : end] = row[0]
    return buffer


def _layer_like(layer: Any, states: dict[str, Any], held: Sequence[Tensor]) -> Any:
    twin: Any = object.__new__(type(layer))
    vars(twin).update(states)
    if isinstance(layer, BufferedLayer):
        twin.buffers, twin.has_overflowed = tuple(map(Buffer, held or (None, None))), layer.has_overflowed
    return twin


def _cache_like(cache: Any, layers: list[Any]) -> Any:
    twin = copy.copy(cache)
    twin.layers = layers
    return twin
