"""Replays the steps of a hand-written decoding loop, which calls the model with one token and a cache.

The base model gets a subclass that differs only in its `forward`. The head, and whatever wraps it, run as they are.
A plain call must give the same bits whichever way it runs, which only the CPU kernels promise.
"""

import functools
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin

from torch_gguf.hf.decoding.generation import (
    Generation,
    is_loop_replay_off,
    why_device_unsupported,
    without_loop_replay,
)
from torch_gguf.hf.decoding.recordings import IdleRecordings, Recordings
from torch_gguf.hf.fused.kv_cache import find_cache
from torch_gguf.internals.of_torch import without_dispatch_modes, without_torch_functions
from torch_gguf.ops import dispatch
from torch_gguf.pickling import restore

_EAGER_CALLS = 2  # on each cache, since a recording would not repay a shorter loop
_MOST_LOOPS = 4  # that are followed at a time; each holds a step's temporaries


def replay_plain_calls(model: Any) -> None:
    base = model.base_model
    if base is not model and not model.config.is_encoder_decoder:
        stock: Any = type(base)
        base.__class__ = _replaying_class(stock)


def replays_plain_calls(model: Any) -> bool:
    """Whether a loop over the model's `forward` would be replayed here."""
    base = model.base_model
    return (
        hasattr(base, "_loops") and base.device.type == "cpu" and not (is_loop_replay_off.get() or dispatch.is_needed())
    )


@functools.cache
def _replaying_class(stock: Any) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _is_a_step(self, args, kwargs):
            return stock.forward(self, *args, **kwargs)
        with without_loop_replay():
            if not self._loops:
                vars(self)["_loops"] = _Loops()
            return self._loops.step(self, kwargs | {"input_ids": args[0]} if args else kwargs)

    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    # transformers finds a model's source, and the outputs that it can collect, by its class's module.
    members = {"__module__": stock.__module__, "forward": forward, "__reduce_ex__": _reduce, "_stock_class": stock}
    return type(stock.__name__, (stock,), members | {"_loops": None})


def _is_a_step(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call adds one token to a default cache, without gradients, and so may be replayed."""
    if is_loop_replay_off.get() or torch.is_grad_enabled() or len(args) > 1:
        return False
    ids, cache, mask = args[0] if args else kwargs.get("input_ids"), find_cache(kwargs), kwargs.get("attention_mask")
    if type(cache) is not DynamicCache or type(ids) is not Tensor or ids.shape[1:] != (1,) or not len(ids):
        return False
    if mask is not None and not (type(mask) is Tensor and mask.shape == (len(ids), _length(cache) + 1)):
        return False
    return bool(kwargs.get("return_dict", base.config.return_dict)) and not dispatch.is_needed(ids)


def _length(cache: Any) -> int:
    """How many earlier tokens a mask covers. Recurrent layers alone take none."""
    return cache.get_seq_length() if any(isinstance(layer, CacheLayerMixin) for layer in cache.layers) else 0


class _Loop:
    """Counts the calls on one cache, and holds their recordings. It does not keep the cache alive."""

    def __init__(self, base: Any, cache: "weakref.ref[Any]") -> None:
        self.base, self.cache, self.calls = base, cache, 0
        self.replayed: tuple[Generation, Recordings] | None = None


class _Loops:
    """Follows a model's latest decoding loops. A loop is taken out while it runs, so threads need no lock."""

    def __init__(self) -> None:
        self._by_cache: dict[int, _Loop] = {}
        self._idle = IdleRecordings(same_bits=True)

    def step(self, base: Any, arguments: dict[str, Any]) -> Any:
        key = id(cache := find_cache(arguments))
        loop = self._by_cache.pop(key, None)
        if loop is None or loop.base is not base:
            loop = _Loop(base, weakref.ref(cache, functools.partial(self._end, key)))
        try:
            loop.calls += 1
            if loop.calls == _EAGER_CALLS + 1 and base.device.type == "cpu" and not why_device_unsupported(base):
                recordings = self._idle.borrow()
                loop.replayed = Generation(base, recordings, warns=False), recordings
            return loop.replayed[0](**arguments) if loop.replayed else base._stock_class.forward(base, **arguments)
        finally:
            self._by_cache[key] = loop
            for oldest in list(self._by_cache)[:-_MOST_LOOPS]:
                self._end(oldest)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # A copy of the model starts with none.

    def _end(self, key: int, dead_cache: Any = None) -> None:
        if (loop := self._by_cache.pop(key, None)) and loop.replayed:
            # The garbage collector may call this in the middle of a recording.
            with without_dispatch_modes(), without_torch_functions():
                self._idle.give_back(loop.replayed[1])


def _reduce(base: Any, protocol: int) -> tuple[Any, ...]:
    return restore, ("replaying", base._stock_class), base.__getstate__()


def _blank(stock: type) -> Any:
    """Makes the empty base model that unpickling then fills."""
    return object.__new__(_replaying_class(stock))
