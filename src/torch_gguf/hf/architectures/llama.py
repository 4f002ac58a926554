"""Llama, and the families that differ from it in a few details."""

from dataclasses import replace

from torch_gguf.hf.architectures.table import Architecture, Key
from torch_gguf.hf.architectures.transforms import InterleavedHeads
from torch_gguf.hf.settings import Settings

_KEYS = (
    Key("block_count", "num_hidden_layers"),
    Key("context_length", "max_position_embeddings"),
    Key("embedding_length", "hidden_size"),
    Key("feed_forward_length", "intermediate_size"),
    Key("attention.head_count", "num_attention_heads"),
    Key("attention.head_count_kv", "num_key_value_heads", default=lambda c: c["num_attention_heads"]),
    Key("attention.key_length", "head_dim", default=lambda c: c["hidden_size"] // c["num_attention_heads"]),
    Key("attention.value_length", "head_dim", default=lambda c: c["head_dim"]),
    Key("rope.dimension_count", "head_dim", default=lambda c: c["head_dim"]),
    Key("attention.layer_norm_rms_epsilon", "rms_norm_eps", float),
)

_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
    "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
    "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
    "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
    "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
    "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
    "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
    "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
    "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
    "model.norm": "output_norm",
    "lm_head": "output",
}

_ATTENTION_BIAS = {"attention_bias": "blk.0.attn_q.bias"}

LLAMA = Architecture(
    "llama",
    "LlamaForCausalLM",
    _KEYS,
    _MODULES,
    transforms={
        "blk.{}.attn_q": InterleavedHeads("num_attention_heads"),
        "blk.{}.attn_k": InterleavedHeads("num_key_value_heads"),
    },
    fused={"blk.{}.attn_qkv": ("blk.{}.attn_q", "blk.{}.attn_k", "blk.{}.attn_v")},
    flags={**_ATTENTION_BIAS, "mlp_bias": "blk.0.ffn_up.bias"},
    fixed={"hidden_act": "silu"},
)


def _beyond_llama_class(settings: Settings) -> bool:
    uneven_heads = settings.positive("embedding_length", int) % settings.positive("attention.head_count", int)
    return bool(uneven_heads or settings.optional("attention.sliding_window", int))


# Mistral models are `llama` files. Most of them are Llamas in every respect, and load as such.
MISTRAL = replace(
    LLAMA,
    model_class="MistralForCausalLM",
    keys=(*_KEYS, Key("attention.sliding_window", "sliding_window", default=lambda c: None)),
    flags={},
    applies=_beyond_llama_class,
)

QWEN2 = replace(
    LLAMA,
    name="qwen2",
    model_class="Qwen2ForCausalLM",
    transforms={},
    flags={},
    fixed={**LLAMA.fixed, "use_sliding_window": False},
)

QWEN3 = replace(
    QWEN2,
    name="qwen3",
    model_class="Qwen3ForCausalLM",
    modules={
        **_MODULES,
        "model.layers.{}.self_attn.q_norm": "blk.{}.attn_q_norm",
        "model.layers.{}.self_attn.k_norm": "blk.{}.attn_k_norm",
    },
    flags=_ATTENTION_BIAS,
)
