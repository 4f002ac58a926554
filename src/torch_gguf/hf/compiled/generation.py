"""The decoding steps of one call of `generate`.

`generate` reads the prompt eagerly into its usual growing cache. The first step copies that into static buffers, and
from then on the cache holds views of them. So `generate` builds no masks, the length need not be known in advance, and
the cache remains an ordinary one for whoever reads it.
"""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from torch_gguf.hf.compiled.cuda_graphs import GraphedStep
from torch_gguf.hf.compiled.program import build_program
from torch_gguf.hf.compiled.step import Step

_SMALLEST_CAPACITY = 512
_CACHE_NAMES = ("cache", "past_key_values")  # transformers renamed the argument
_HANDLED = {"input_ids", "attention_mask", "position_ids", "use_cache", "logits_to_keep", "return_dict", *_CACHE_NAMES}


class Generation:
    """Stands in for the model's forward. `idle` passes a step's CUDA graphs on from one generation to the next."""

    def __init__(self, model: Any, idle: list[GraphedStep]) -> None:
        self.model, self.idle = model, idle
        self.step: Step | None = None
        self.cache: Any = None
        self.views: Sequence[Tensor] = ()

    def __call__(self, **inputs: Any) -> Any:
        cache = find_cache(inputs)
        if not (_is_one_plain_token(inputs) and cache and (length := cache.get_seq_length())):
            return self.model(**inputs)
        states = [state for layer in cache.layers for state in (layer.keys, layer.values)]
        if not (self.step and length < self.step.capacity and all(map(operator.is_, states, self.views))):
            self.step, self.cache = self._take_step(states[0]), cache
            self.step.load(states, inputs.get("attention_mask"))

        ids, positions = inputs["input_ids"], inputs.get("position_ids")
        logits = self.step(ids, torch.full_like(ids, length) if positions is None else positions, length + 1)
        self.views = self.step.states[..., : length + 1, :].unbind()
        for layer, keys, values in zip(cache.layers, self.views[0::2], self.views[1::2], strict=True):
            layer.keys, layer.values = keys, values
        return CausalLMOutputWithPast(logits=logits)

    def __del__(self) -> None:
        """`generate` drops this object as it returns, which is the only sign that the buffers are free."""
        if isinstance(self.step, GraphedStep):
            for layer in self.cache.layers:  # the caller may keep the cache
                layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
            self.idle[:] = [self.step]

    def _take_step(self, keys: Tensor) -> Step:
        program = build_program(self.model, keys)
        capacity = max(_SMALLEST_CAPACITY, 1 << keys.shape[2].bit_length())
        if not keys.is_cuda:
            return Step(program, keys, capacity)
        with contextlib.suppress(IndexError):  # popping is what keeps two threads from sharing a step
            if (step := self.idle.pop()).program.identity == program.identity and step.capacity >= capacity:
                return step
        return GraphedStep(program, keys, capacity)


def find_cache(arguments: dict[str, Any]) -> Any:
    return next((arguments[name] for name in _CACHE_NAMES if name in arguments), None)


def _is_one_plain_token(inputs: dict[str, Any]) -> bool:
    """False for a chunk of the prompt, and when the caller wants more than logits, such as hidden states."""
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if ids is None or ids.shape[1] != 1 or (mask is not None and mask.dim() != 2):
        return False
    return all(value is None or value is False for name, value in inputs.items() if name not in _HANDLED)
