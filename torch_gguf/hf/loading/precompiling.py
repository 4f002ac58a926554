"""Lists the costly GPU kernels that a file's first generation needs, so that they compile while its weights load.

Those are the matmuls and attention. The list is a guess from the tensors' names: a kernel that it misses compiles at
its first launch.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends import Layer, selection
from torch_gguf.hf.loading.describing import Description
from torch_gguf.hf.loading.dtype import gpus_in
from torch_gguf.hf.loading.request import LoadRequest
from torch_gguf.tensor import GGUFTensor

_PROMPT = 64  # tokens, as in a padded first chat message. Far shorter and far longer ones take other kernels.
_CACHED = 256  # keys
_SHARING = "attn_q", "attn_k", "attn_v"
_GATED = "ffn_gate", "ffn_up"
_ACTIVATIONS = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}

Call = Callable[[], Any]


def compiling_kernels(description: Description, request: LoadRequest) -> contextlib.AbstractContextManager[None]:
    """A context for `build`, in which Triton compiles a packed GPU model's kernels. Other models get an empty one."""
    gpus = gpus_in(request.device_map)
    if not gpus or request.dequantize or request.precision != "fast":
        return contextlib.nullcontext()
    device = torch.device(gpus[0])
    if not selection.runs_triton(device, description.dtype):
        return contextlib.nullcontext()
    from torch_gguf.backends.triton.precompiling import compiling  # which imports Triton

    index = torch.cuda.current_device() if device.index is None else device.index
    return compiling(list(first_calls(description)), index)


def first_calls(description: Description) -> Iterator[Call]:
    """Calls of the Triton back end on meta tensors, those of a decoding step first."""
    from torch_gguf.backends import triton as backend

    config, new = description.config.get_text_config(), partial(torch.empty, dtype=description.dtype, device="meta")

    def inputs(layer: Layer, *leading: int) -> Tensor:
        return new(*leading, layer[2].columns(layer[0].shape[-1]))

    def multiplied(stem: str, layer: Layer, tokens: int) -> Call:
        if layer[0].dim() == 2:
            return partial(backend.linear, inputs(layer, 1, tokens), *layer, True)
        slots = getattr(config, "num_experts_per_tok", None) or 1
        x = inputs(layer, tokens, slots if "down" in stem else 1)
        return partial(backend.experts, x, layer[0], _ids(tokens, slots), layer[2], True)

    blocks = _distinct_blocks(description)
    outer = blocks.pop(None, {})
    if embedding := outer.get("token_embd"):
        yield partial(backend.gather, embedding[0], _ids(1), embedding[2], description.dtype)
    if head := outer.get("output", embedding):
        yield multiplied("output", head, 1)
    activation = _ACTIVATIONS.get(getattr(config, "hidden_act", None) or getattr(config, "hidden_activation", ""))
    for layers in map(dict, blocks.values()):
        if layers.keys() >= set(_SHARING):
            shared = [layers.pop(stem) for stem in _SHARING]
            yield partial(backend.linears, inputs(shared[0], 1, 1), shared, True)
        if activation and layers.keys() >= set(_GATED):
            gate, up = map(layers.pop, _GATED)
            yield partial(backend.gated_linear, inputs(gate, 1, 1), gate, up, activation)
        yield from (multiplied(stem, layer, 1) for stem, layer in layers.items())
    yield from _attention_calls(description, config)
    for layers in blocks.values():
        yield from (multiplied(stem, layer, _PROMPT) for stem, layer in layers.items())


def _ids(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int64, device="meta")


def _distinct_blocks(description: Description) -> dict[Any, dict[str, Layer]]:
    """The packed matrices of one block of each kind, by their stems. Those outside the blocks are under None."""
    by_block: dict[str | None, dict[str, Layer]] = {}
    for name, weight in description.tensors.items():
        found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.weight", name)
        if found and isinstance(weight, GGUFTensor) and weight.format.block_size > 1:
            has_bias = name.removesuffix("weight") + "bias" in description.tensors
            bias = torch.empty(weight.shape[-2], dtype=description.dtype, device="meta") if has_bias else None
            blocks = torch.empty(weight.blocks.shape, dtype=torch.uint8, device="meta")
            by_block.setdefault(found[1], {})[found[2]] = blocks, bias, weight.format
    return {
        index and tuple((stem, blocks.shape, format) for stem, (blocks, _, format) in layers.items()): layers
        for index, layers in by_block.items()
    }


def _attention_calls(description: Description, config: Any) -> Iterator[Call]:
    """Lists the attention of a replayed step and of a prompt, if it is of the plain kind."""
    is_plain = "blk.0.attn_sinks.weight" not in description.tensors and not getattr(config, "attn_logit_softcapping", 0)
    heads, key_heads = (getattr(config, f"num_{kind}_heads", None) for kind in ("attention", "key_value"))
    keys = description.tensors.get("blk.0.attn_k.weight")
    if not (is_plain and keys is not None and isinstance(heads, int) and isinstance(key_heads, int)):
        return
    attention, dtype, size = selection.layer_kernels("triton").attention, description.dtype, len(keys) // key_heads
    cached = torch.float16 if dtype == torch.float32 else dtype
    cache = torch.empty(1, key_heads, _CACHED, size, dtype=cached, device="meta")
    query, mask = cache.new_empty(1, heads, 1, size, dtype=dtype), cache.new_empty(1, 1, 1, _CACHED, dtype=torch.bool)
    yield partial(attention, query, cache, cache, mask, None, 1.0, 0.0, False)
    query, cache = query.new_empty(1, heads, _PROMPT, size), cache[:, :, :_PROMPT]
    yield partial(attention, query, cache, cache, None, None, 1.0, 0.0, True)
