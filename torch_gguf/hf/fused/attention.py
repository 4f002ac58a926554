"""Runs an attention module's own `forward` on the fused RoPE and attention, with a 16-bit KV cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from torch_gguf.backends.modes import is_autocast
from torch_gguf.hf.fused import past
from torch_gguf.hf.fused.hooks import is_hooked
from torch_gguf.hf.fused.kv_cache import Caller, buffered, find_cache
from torch_gguf.hf.fused.latent import Unexpanded, absorbing, is_latent
from torch_gguf.hf.fused.layer import with_adapters
from torch_gguf.hf.fused.rebinding import globals_used, rebind
from torch_gguf.hf.fused.rotation import fused_rotation
from torch_gguf.hf.fused.stock import Code
from torch_gguf.internals.of_torch import own_children
from torch_gguf.internals.of_transformers import attention_of
from torch_gguf.nn.shared_input import SharedInput
from torch_gguf.ops.layers import fits_kernels, runner

_SHARING = ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa")
# Modules with one of these hand what the cache returns straight to attention. Latent attention projects it first.
_PLAIN_KEYS = ("k_proj", "qkv_proj", "query_key_value", "c_attn")


def fused_forward(stock: Any, code: Code) -> Any:
    used = globals_used(stock.forward)
    if "ALL_ATTENTION_FUNCTIONS" not in used:
        return None
    replacements = {"ALL_ATTENTION_FUNCTIONS": _Functions()}
    if rotation := used.get("apply_rotary_pos_emb"):
        replacements["apply_rotary_pos_emb"] = fused_rotation(rotation)
    fused, has_latents = rebind(stock.forward, replacements), is_latent(stock)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        if x is None or not fits_kernels(x) or is_autocast(x) or not code.is_unchanged():
            return stock.forward(self, *args, **kwargs)
        if torch.compiler.is_compiling():
            return fused(self, *args, **kwargs)
        cache = find_cache(kwargs)
        twin = absorbing(self, x) if has_latents and cache is not None else None
        if not torch.is_grad_enabled() and (layer := buffered(cache, getattr(self, "layer_idx", None))):
            layer.next_caller = _as_caller(self, x, kwargs, absorbs=twin is not None)
        twin = with_adapters(self, x) if twin is None else twin
        with SharedInput(map(own_children(twin).get, _SHARING)):
            return fused(twin, *args, **kwargs)

    return forward


def _as_caller(module: Any, x: Tensor, options: dict[str, Any], absorbs: bool) -> Caller:
    """Says who will read the keys and values that the cache returns in this call, which decides their dtype."""
    if not _is_replaceable(module, options):
        return Caller.UNKNOWN
    if own_children(module).keys().isdisjoint(_PLAIN_KEYS) or "relative_position_bias" in own_children(module):
        return Caller.FUSED if absorbs else Caller.INDIRECT
    return Caller.FUSED_ON_HALVES if x.dtype == torch.float32 else Caller.FUSED


class _Functions:
    """Replaces transformers' registry of attention functions, so that a lookup finds the fused one."""

    def get_interface(self, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        return partial(_attend, ALL_ATTENTION_FUNCTIONS.get_interface(name, default))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return partial(_attend, ALL_ATTENTION_FUNCTIONS[name])


def _is_replaceable(module: Any, options: dict[str, Any]) -> bool:
    """Whether our kernel may replace the module's attention function.

    Eager attention is replaced only where it is the default for lack of another, and nobody reads its weights.
    """
    config = module.config
    if attention_of(config) == "sdpa":
        return ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward
    is_default = hasattr(module, "sinks") or getattr(module, "attn_logit_softcapping", None)
    is_read = options.get("output_attentions", config.output_attentions) or is_hooked(module)
    return attention_of(config) == "eager" and bool(is_default) and not is_read


def _is_causal(module: Any, options: dict[str, Any]) -> bool:
    """Whether this attention is causal when it has no mask."""
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    return bool(is_causal) and attention_of(module.config) == "sdpa"


def _attend(
    stock: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """An attention function for transformers: our kernel where it applies, and otherwise `stock`."""
    mask, latents = attention_mask, key.latents if type(key) is type(value) is Unexpanded else None
    if not latents:
        key, value = (each.expanded() if type(each) is Unexpanded else each for each in (key, value))
    if not torch.compiler.is_compiling() and (earlier := past.current.past):
        if not _is_replaceable(module, options) or (mask is None and not _is_causal(module, options)):
            raise past.NeedsWhole
        key, value, mask = earlier.attention(key, value, mask)
    bias = options.get("position_bias")  # T5's, which a decoding step adds to its mask
    is_usual = not options.get("dropout") and (bias is None or (query.shape[2] == 1 and not torch.is_grad_enabled()))
    fits = mask is None or (isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[-1] == key.shape[2])
    if not (is_usual and fits and (latents or key.dtype == value.dtype) and _is_replaceable(module, options)):
        return stock(module, query, key.to(query.dtype), value.to(query.dtype), mask, **options)
    if bias is not None:
        mask = bias if mask is None else bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    causal = mask is None and query.shape[2] > 1 and _is_causal(module, options)
    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    sinks, softcap = options.get("s_aux"), options.get("softcap") or 0.0
    inputs = latents.absorb(query) if latents else (query, key, value)
    out = runner(*inputs, mask, sinks).attention(*inputs, mask, sinks, scale, softcap, causal)
    return latents.project(out) if latents else out, None
