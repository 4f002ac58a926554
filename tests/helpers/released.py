"""Tiny models with the proportions and the options of released ones.

Sizes that differ in a released model differ here, and those that llama.cpp hard-codes are the released ones. Only
windows and RoPE's original contexts are far shorter, so that a few tokens reach past them.
"""

from helpers.aliases import ALIASES, original
from helpers.families import FAMILIES, GLM5_NEXT, rope
from helpers.models import VOCAB_SIZE
from helpers.shapes import LLAMA3, SHORT_YARN, TIED, UNTIED, windows
from helpers.tuning import tuned

GROUPS_OF_3 = {"hidden_size": 96, "num_attention_heads": 6, "intermediate_size": 224}
NO_GROUPS = {"num_key_value_heads": 4}
LONGROPE = rope("longrope", short_factor=[1.0] * 6, long_factor=[1.0, 1.5, 2.0, 4.0, 8.0, 16.0])
LONGROPE["rope_parameters"]["partial_rotary_factor"] = 0.75
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3}
ROUTED = {"n_routed_experts": 16, "num_experts_per_tok": 3}


DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "num_hidden_layers": 4}
DELTA["layer_types"] = ["linear_attention"] * 3 + ["full_attention"]
GEMMA3N = {**windows(5, 25), "num_kv_shared_layers": 5, "hidden_size_per_layer_input": 256, "laurel_rank": 64}
GEMMA3N |= {"activation_sparsity_pattern": [0.95] * 10 + [0.0] * 15, "vocab_size_per_layer_input": VOCAB_SIZE - 32}
GEMMA3N["intermediate_size"] = 2048  # llama.cpp's cutoff has Bessel's correction.
GEMMA4_E2B = {**windows(5, 10), "num_kv_shared_layers": 5, "use_double_wide_mlp": True, "num_key_value_heads": 1}
GEMMA4_E2B |= {"hidden_size_per_layer_input": 32, "enable_moe_block": False, "attention_k_eq_v": False}
GEMMA4_E2B |= dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size", "num_global_key_value_heads"))
GRANITE_4 = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "shared_intermediate_size": 160}
GRANITE_4 |= {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, **TIED}

# By a released model's name: its family, and what differs from that family's tiny model. The families that are not
# named here have their released proportions already.
_DIFFERENT = {
    "Llama-3.2": ("llama", {**GROUPS_OF_3, "head_dim": 16, **LLAMA3, **TIED}),
    "Mistral-7B-v0.1": ("mistral", {"head_dim": 16, "num_key_value_heads": 1}),
    "Ministral-8B": ("ministral", windows(4, 4) | {"layer_types": ["full_attention"] + ["sliding_attention"] * 3}),
    "SmolLM3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], **TIED}),
    "Command-R7B": ("cohere2", windows(4, 4)),
    "Command-R-Plus": ("cohere", {"num_hidden_layers": 64, "use_qk_norm": True}),
    "Command-R": ("cohere", {}),
    "OLMo-3": ("olmo3", windows(4, 4)),
    "OLMoE": ("olmoe", {**NO_GROUPS, **EXPERTS, "intermediate_size": 32, "clip_qkv": None}),
    "Qwen2.5": ("qwen2", {**GROUPS_OF_3, **rope("yarn", **SHORT_YARN), **TIED}),
    "Qwen3-Next": ("qwen3_next", {**DELTA, **EXPERTS}),
    "Qwen3.5": ("qwen3_5", {**DELTA, **TIED}),
    "Qwen3.5-MoE": ("qwen3_5_moe", {**DELTA, **EXPERTS}),
    "Qwen4": ("qwen4_exp", {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "ple_embed_dim": 64}),
    "Qwen3-Reranker": ("qwen3_reranker", {"id2label": {0: "yes", 1: "no"}}),
    "Qwen3-Reranker-seq-cls": ("qwen3_reranker", {"id2label": {0: "LABEL_0"}}),
    "Gemma-3": ("gemma3", {**windows(6, 6), "num_key_value_heads": 1}),
    "EmbeddingGemma": ("gemma_embedding", {**windows(6, 6), "num_key_value_heads": 1}),
    "Gemma-3n": ("gemma3n", GEMMA3N),
    "Gemma-4-E2B": ("gemma4", GEMMA4_E2B),
    "Gemma-4-26B": ("gemma4", {**windows(6, 6), "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}),
    "Phi-4": ("phi3", {**rope(), **UNTIED}),
    "Phi-4-mini": ("phi3", {**LONGROPE, "original_max_position_embeddings": 16}),
    "DeepSeek-V2-Lite": ("deepseek_v2", {"n_group": 1, "topk_group": 1, "topk_method": "greedy"}),
    "DeepSeek-V3": ("deepseek_v3", ROUTED),
    "GLM-4.5": ("glm4_moe", {**ROUTED, "n_shared_experts": 1, "norm_topk_prob": True, "use_qk_norm": True}),
    "GLM-5-Next": ("glm5_next", {"text_config": GLM5_NEXT | ROUTED}),
    "LFM2": ("lfm2", {"conv_bias": False}),
    "Mamba": ("mamba", {"use_bias": False, "time_step_rank": 4}),
    "Granite-4.0-Micro": ("granite_hybrid", GRANITE_4),
    "Granite-4.0-H-Micro": ("granite_hybrid", {"shared_intermediate_size": 160, **TIED}),
    "DeepSeek-V4": ("deepseek_v4", {"head_dim": 256, "index_head_dim": 128}),
    "Inkling-2-Loop": ("inkling2_loop", {"unpadded_vocab_size": VOCAB_SIZE - 8}),
    "EXAONE-4.0-1.2B": ("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 2, **TIED}),
    "EXAONE-4.0-32B": ("exaone4", windows(4, 64)),
    "Falcon-H1-34B": ("falcon_h1", {}),
    "Falcon-H1-Tiny": ("falcon_h1", {"mamba_rms_norm": False, "mamba_n_groups": 1, **TIED}),
    "Jamba-Mini": ("jamba", {}),
    "Jamba-Reasoning-3B": ("jamba", {"num_experts": 1, "num_experts_per_tok": 1, "num_key_value_heads": 1, **TIED}),
    "T5": ("t5", {"feed_forward_proj": "relu", "num_decoder_layers": 2}),
}
_COVERED = {family for family, _ in _DIFFERENT.values()}
RELEASED = _DIFFERENT | {family: (family, {}) for family in FAMILIES | ALIASES if family not in _COVERED}


def released_model(name, **changes):
    family, settings = RELEASED[name]
    model = original(family, **settings | changes)
    # These do not scale attention's scores. Sharp ones would magnify any rounding.
    if family in ("gemma3n", "gemma4", "gemma_embedding2"):
        for layer in model.base_model.layers:
            layer.self_attn.q_norm.weight.mul_(0.2)
    return model


def all_linear(model, *left_out):
    """The model with a LoRA on every linear layer that PEFT can adapt."""
    # PEFT itself refuses the first in Mamba's layers, and breaks Llama 4's router.
    beyond_peft = {"mamba": "out_proj", "nemotron_h": "out_proj", "falcon_h1": "out_proj", "llama4": "router"}
    left_out += tuple(module for kind, module in beyond_peft.items() if kind in model.config.model_type)
    return tuned(model, exclude_modules=list(left_out) or None)
