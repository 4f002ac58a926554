"""The decoding steps of one call of `generate`.

`generate` reads the prompt eagerly into its usual growing cache. The first step copies that into static buffers, and
from then on the cache holds views of them. So `generate` builds no masks, the length need not be known in advance, and
the cache remains an ordinary one for whoever reads it.
"""

import operator
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from torch_gguf.hf.generation.program import build_program
from torch_gguf.hf.generation.step import Step

_SMALLEST_CAPACITY = 512
_CACHE_NAMES = ("cache", "past_key_values")  # transformers renamed the argument
_HANDLED = {"input_ids", "attention_mask", "position_ids", "use_cache", "logits_to_keep", "return_dict", *_CACHE_NAMES}


class Generation:
    """Stands in for the model's forward. `idle` passes a step, with its recordings, on to a later generation."""

    step: Step
    borrowed: Tensor  # the step's keys and values

    def __init__(self, model: Any, idle: deque[Step]) -> None:
        self.model, self.idle = model, idle
        self.views: Sequence[Tensor] = ()

    def __call__(self, **inputs: Any) -> Any:
        cache = find_cache(inputs)
        if not (_is_one_plain_token(inputs) and cache and (length := cache.get_seq_length())):
            return self.model(**inputs)
        states = [state for layer in cache.layers for state in (layer.keys, layer.values)]
        if not (self.views and length < self.step.capacity and all(map(operator.is_, states, self.views))):
            self._borrow_step(states[0])
            self.step.load(states, inputs.get("attention_mask"))

        ids, positions = inputs["input_ids"], inputs.get("position_ids")
        logits = self.step(ids, torch.full_like(ids, length) if positions is None else positions, length)
        self.views = self.borrowed[..., : length + 1, :].unbind()
        for layer, keys, values in zip(cache.layers, self.views[0::2], self.views[1::2], strict=True):
            layer.keys, layer.values = keys, values
        return CausalLMOutputWithPast(logits=logits)

    def _borrow_step(self, keys: Tensor) -> None:
        program = build_program(self.model, keys)
        capacity = capacity_for(keys.shape[2])
        try:
            step = self.idle.pop()
        except IndexError:
            step = None
        if not (step and step.capacity >= capacity and step.program.identity == program.identity):
            with torch.inference_mode(False):  # a later generation may run outside it
                step = Step(program, keys, capacity)
        # The caller may keep the cache after `generate` returns. A second storage over the same memory dies with the
        # last view of it, and only then is the step free.
        self.step, self.borrowed = step, torch.from_dlpack(step.states)
        weakref.finalize(self.borrowed.untyped_storage(), self.idle.append, step).atexit = False


def capacity_for(length: int) -> int:
    """More than `length` tokens, in few distinct sizes."""
    return max(_SMALLEST_CAPACITY, 1 << length.bit_length())


def find_cache(arguments: dict[str, Any]) -> Any:
    return next((arguments[name] for name in _CACHE_NAMES if name in arguments), None)


def _is_one_plain_token(inputs: dict[str, Any]) -> bool:
    """False for a chunk of the prompt, and when the caller wants more than logits, such as hidden states."""
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if ids is None or ids.shape[1] != 1 or (mask is not None and mask.dim() != 2):
        return False
    return all(value is None or value is False for name, value in inputs.items() if name not in _HANDLED)
