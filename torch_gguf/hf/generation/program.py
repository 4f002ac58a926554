"""Keeps a model's compiled stages, and compiles more when the model or the batch size has changed."""

import copy
import threading
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_gguf.hf.generation.stages import ATTENTION, Embed, Head, Layer
from torch_gguf.hf.generation.step import Program
from torch_gguf.hf.generation.tracing import Function, bind, compile_module, fingerprint

# Inductor tunes its loops for these sizes, and the result is right for any.
_TYPICAL_LENGTH, _TYPICAL_CAPACITY = 512, 1024

_functions: dict[Hashable, Function] = {}  # they hold no weights, so models share them
_compiling = threading.Lock()


def build_program(model: Any, keys: Tensor) -> Program:
    """For the model as it is now, and a batch whose first layer has the keys `keys`."""
    batch, heads, _, head_dim = keys.shape
    config = copy.deepcopy(model.config)
    config._attn_implementation, config._experts_implementation = ATTENTION, "batched_mm"  # for dense experts
    rotated = 2 * len(model.base_model.rotary_emb.inv_freq)
    dtype, autocast = model.dtype, torch.is_autocast_enabled(keys.device.type)
    context = (
        batch,
        heads,
        head_dim,
        rotated,
        config.hidden_size,
        keys.dtype,
        dtype,
        autocast,
        torch.get_num_threads(),
    )

    def compiled(stage: nn.Module, varying: dict[int, int], *inputs: Tensor) -> partial:
        key = context, fingerprint(stage)
        with _compiling:
            if key not in _functions:
                examples = [torch.empty_like(tensor, device=keys.device) for tensor in inputs]
                _functions[key] = compile_module(stage, examples, varying, {id(model.config): config})
        return bind(_functions[key], stage)

    def example(shape: Sequence[int], dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    ids, slot = example([batch, 1], torch.long), example([1], torch.long)
    unpadded, bias = example([_TYPICAL_LENGTH, batch], torch.bool), example([batch, _TYPICAL_LENGTH], torch.float32)
    hidden, angles = example([batch, 1, config.hidden_size]), example([batch, 1, rotated])
    state = example([batch, heads, _TYPICAL_CAPACITY, head_dim], keys.dtype)
    return Program(
        compiled(Embed(model), {3: 0}, ids, ids, slot, unpadded),
        [
            compiled(Layer(layer), {3: 1, 5: 2, 6: 2}, hidden, angles, angles, bias, slot, state, state)
            for layer in model.base_model.layers
        ],
        compiled(Head(model), {}, hidden),
    )
