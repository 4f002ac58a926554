"""The memory that a model will take on the CPU, from a preview of its load."""

from typing import Any

import torch
from torch import Tensor

from torch_gguf.hf.loading.parameters import plan
from torch_gguf.hf.loading.previewing import Preview
from torch_gguf.tensor import GGUFTensor

_CACHED_BYTES = 2  # Keys and values are held in 16 bits.


def weight_bytes(preview: Preview) -> int:
    """The bytes of a model's weights: packed ones as they are, and the others in the model's dtype.

    A rotated head counts with its embedding.
    """
    description, state = preview
    tied = "lm_head." if description.rotation.is_tied else ()
    return sum(_bytes_in(description.dtype, each) for name, each in state.items() if not name.startswith(tied))


def cache_bytes(preview: Preview, tokens: int) -> int:
    """The bytes of one sequence's KV cache. Recurrent states, which do not grow, are left out."""
    description = preview.description
    config = description.config.get_text_config()
    tensors = plan(description.architecture, description.config, description.tensors).wanted
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    total = 0
    for layer in range(config.num_hidden_layers):
        kind = kinds[layer] if kinds else "sliding_attention" if window else "full_attention"
        if kind != "linear_attention":
            kept = min(tokens, window) if kind == "sliding_attention" and window else tokens
            total += kept * _cached_values(tensors, f"blk.{layer}.", config) * _CACHED_BYTES
    return total


def _bytes_in(dtype: torch.dtype, tensor: Tensor) -> int:
    is_cast = tensor.is_floating_point() and not isinstance(tensor, GGUFTensor)
    return tensor.numel() * dtype.itemsize if is_cast else tensor.nbytes


def _cached_values(tensors: dict[str, Tensor], prefix: str, config: Any) -> int:
    """The values that one layer caches for each token. One that shares another's keys has no projection for them."""
    latent, keys, values, fused = (
        len(tensors.get(f"{prefix}attn_{stem}.weight", ())) for stem in ("kv_a_mqa", "k", "v", "qkv")
    )
    if not fused:
        return latent or keys + (values or keys)
    heads = config.num_attention_heads
    shared = getattr(config, "num_key_value_heads", None) or getattr(config, "num_kv_heads", None) or heads
    return fused * 2 * shared // (heads + 2 * shared)
