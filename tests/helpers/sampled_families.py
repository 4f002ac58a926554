"""The families that get one check in the default run, and are sampled by the others.

Each has the proportions and the constants of a released model, but for short windows and original contexts.
"""

from helpers.models import VOCAB_SIZE
from helpers.shapes import (
    BASE,
    DENSE,
    GROUPED,
    INDEXER,
    LATENT,
    LLAMA3,
    LOCAL_EXPERTS,
    ROUTED,
    SHORT_YARN,
    TIED,
    UNTIED,
    WIDE,
    rope,
    windows,
)

DAMPED_YARN = {**SHORT_YARN, "mscale": 1.0, "mscale_all_dim": 1.0}
DENSE_FIRST = {"mlp_layer_types": ["dense", "sparse"]}
MANY_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
HALF, WHOLE = {"partial_rotary_factor": 0.5}, {"partial_rotary_factor": 1.0}


def ropes(full, **local):
    """RoPE for the layers without a window, and plain RoPE with another base for those with one."""
    sliding = {"rope_type": "default", "rope_theta": 200.0, **local}
    return {"rope_parameters": {"full_attention": full["rope_parameters"], "sliding_attention": sliding}}


def beside_tower(text, **tower):
    tower |= {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
    return {"text_config": text | {"vocab_size": VOCAB_SIZE, "pad_token_id": 1}, "vision_config": tower}


LFM3 = {**WIDE, **ropes(rope("proportional", **HALF)), "num_hidden_layers": 3, "sliding_window": 6}
LFM3["layer_types"] = ["conv", "full_attention", "sliding_attention"]
MUSE = beside_tower({**WIDE, **windows(4, 4), **rope()}, intermediate_size=32)
MUSE |= {"out_hidden_size": 128, "projector_hidden_size": 32}
MISTRAL4 = {**LATENT, **ROUTED, **rope("yarn", **DAMPED_YARN, llama_4_scaling_beta=0.1), "first_k_dense_replace": 0}
GEMMA_EMBEDDING2 = {**DENSE, **windows(3, 3), "head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 32}
ERNIE_MOE = {**DENSE, "moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 32, "intermediate_size": 128}
HUNYUAN = {**WIDE, **rope("dynamic", rope_theta=10000.0, alpha=1000.0, factor=1.0), "max_position_embeddings": 2**15}
HUNYUAN_MOE = {**HUNYUAN, "hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
HUNYUAN_MOE |= {"num_experts": 4, "moe_topk": [2, 2], **TIED}
# Powers of two, so that Q8_0 holds the products exactly.
FALCON_H1 = {**WIDE, "mamba_d_ssm": 96, "mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 16}
FALCON_H1 |= {"mamba_chunk_size": 16, "mamba_rms_norm": True, "mamba_norm_before_gate": False}
FALCON_H1 |= {"embedding_multiplier": 4.0, "lm_head_multiplier": 0.125, "key_multiplier": 0.5}
FALCON_H1 |= {"attention_in_multiplier": 2.0, "attention_out_multiplier": 0.25, "mlp_multipliers": [0.5, 2.0]}
FALCON_H1 |= {"ssm_in_multiplier": 0.5, "ssm_out_multiplier": 2.0, "ssm_multipliers": [2.0, 0.5, 4.0, 1.0, 0.25]}
KIMI = {**LATENT, **MANY_EXPERTS, **DENSE_FIRST, "q_lora_rank": None, "linear_head_dim": 32, "linear_num_heads": 4}
KIMI["layer_types"] = ["linear_attention", "full_attention"]
MINIMAX_M3 = {**WIDE, **LOCAL_EXPERTS, **DENSE_FIRST, **rope(**HALF), "rotary_dim": 16, "intermediate_size": 32}
MINIMAX_M3 |= {"dense_intermediate_size": 96, "shared_intermediate_size": 32, "index_n_heads": 2, "index_head_dim": 32}
MINIMAX_M3 |= {"index_block_size": 4, "index_topk_blocks": 3, "layer_types": ["full_attention", "indexed_attention"]}
STEP = {
    **WIDE,
    **windows(4, 3, 0),
    **ropes(rope(**LLAMA3["rope_parameters"], **HALF), **WHOLE),
    "num_sliding_attention_heads": 6,
}
STEP |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "share_expert_dim": 64}
STEP |= {"mlp_layer_types": ["dense", "sparse", "sparse"], "moe_router_scaling_factor": 3.0}
STEP |= {"swiglu_limits": [0.0, 0.0, 0.5], "swiglu_limits_shared": [0.0, 0.0, 0.75]}
TRINITY = {**WIDE, **windows(4, 4), **MANY_EXPERTS, "num_shared_experts": 1, "route_scale": 2.826, "mup_enabled": True}
COHERE2_MOE = {**WIDE, **windows(2, 3, 0), "first_k_dense_replace": 1, "num_shared_experts": 2, "intermediate_size": 32}
COHERE2_MOE |= {"prefix_dense_intermediate_size": 96, "expert_selection_fn": "sigmoid", "rms_norm_eps": 1e-6}
DEEPSEEK_V32 = {**LATENT, **GROUPED, **INDEXER, **rope("yarn", **DAMPED_YARN), "n_routed_experts": 16}
DOTS1 = {**DENSE, **ROUTED, "num_key_value_heads": 4, "n_shared_experts": 2, "routed_scaling_factor": 2.5}
JAMBA = {**DENSE, "num_hidden_layers": 4, "attn_layer_period": 4, "attn_layer_offset": 2, "num_experts": 4}
LAGUNA = {**WIDE, **windows(4, 2, 0), **MANY_EXPERTS, "num_attention_heads_per_layer": [4, 6]}
LAGUNA |= ropes(rope("yarn", **SHORT_YARN, **HALF, beta_fast=64.0, attention_factor=1.0), **WHOLE)
LAGUNA |= {"shared_expert_intermediate_size": 64, "moe_routed_scaling_factor": 2.5}
THIRD = {"partial_rotary_factor": 0.334}
MIMO = {**WIDE, **windows(6, 2, 0), **ropes(rope(**THIRD), **THIRD), "head_dim": 48, "v_head_dim": 32}
MIMO |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
STRETCHED = {f"{reach}_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0, 13.0, 21.0] for reach in ("short", "long")}
MINICPM3 = {**LATENT, **UNTIED, "v_head_dim": 16}
MINICPM3 |= rope("longrope", rope_theta=10000.0, factor=1.0, original_max_position_embeddings=2**17, **STRETCHED)
INKLING2 = {**BASE, "num_hidden_layers": 3, "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"]}
INKLING2 |= {"num_key_value_heads": 2, "head_dim": 32, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 1}
INKLING2 |= {"swa_head_dim": 32, "sliding_window_size": 6, "rel_extent": 6, "unpadded_vocab_size": VOCAB_SIZE}
INKLING2 |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "route_scale": 2.0}
INKLING2["n_layers_per_attn_res_block"] = 1
GRANITE_SWA = {**DENSE, **windows(4, 2, 0), "attention_multiplier": 0.2, "logits_scaling": 2.0}
WINDOWED_EXPERTS = {**WIDE, **windows(2, 2), **MANY_EXPERTS}

SAMPLED = {
    "lfm3": ("Lfm3ForCausalLM", LFM3),
    "muse_glimmer": ("MuseGlimmerForConditionalGeneration", MUSE),
    "mistral4": ("Mistral4ForCausalLM", MISTRAL4),
    "gemma_embedding2": ("EmbeddingGemma2TextModel", {**GEMMA_EMBEDDING2, "embedding_dim": 96}),
    "ernie": ("Ernie4_5ForCausalLM", WIDE),
    "ernie_moe": ("Ernie4_5_MoeForCausalLM", ERNIE_MOE),
    "hunyuan": ("HunYuanDenseV1ForCausalLM", {**HUNYUAN, **TIED}),
    "hunyuan_moe": ("HunYuanMoEV1ForCausalLM", HUNYUAN_MOE),
    "hy3": ("HYV3ForCausalLM", {**WIDE, **MANY_EXPERTS}),
    "exaone4": ("Exaone4ForCausalLM", {**DENSE, **windows(2, 2), **LLAMA3}),
    "exaone_moe": ("ExaoneMoeForCausalLM", WINDOWED_EXPERTS),
    "falcon_h1": ("FalconH1ForCausalLM", FALCON_H1),
    "apertus": ("ApertusForCausalLM", {**DENSE, **LLAMA3}),
    "kimi_linear": ("KimiLinearForCausalLM", KIMI),
    "minimax_m3": ("MiniMaxM3VLForCausalLM", MINIMAX_M3),
    "step35": ("Step3p7ForConditionalGeneration", beside_tower(STEP, image_size=28)),
    "afm": ("ArceeForCausalLM", {**DENSE, **rope("yarn", **SHORT_YARN)}),
    "trinity": ("AfmoeForCausalLM", TRINITY),
    "cohere2_moe": ("Cohere2MoeForCausalLM", COHERE2_MOE),
    "deepseek_v32": ("DeepseekV32ForCausalLM", DEEPSEEK_V32),
    "dots1": ("Dots1ForCausalLM", {**DOTS1, "norm_topk_prob": True}),
    "jais2": ("Jais2ForCausalLM", {**DENSE, "num_key_value_heads": 4}),
    "jamba": ("JambaForCausalLM", JAMBA),
    "mellum": ("MellumForCausalLM", {**WINDOWED_EXPERTS, **ropes(rope("yarn", **SHORT_YARN))}),
    "laguna": ("LagunaForCausalLM", LAGUNA),
    "mimo2": ("MiMoV2FlashForCausalLM", MIMO),
    "kolibri": ("Kolibri1ForCausalLM", {**WINDOWED_EXPERTS, "shared_expert_intermediate_size": 64}),
    "flint": ("FlintForCausalLM", {**WINDOWED_EXPERTS, "shared_expert_intermediate_size": 64, "mlp_only_layers": [0]}),
    "olmo": ("OlmoForCausalLM", {**DENSE, "clip_qkv": 0.5}),
    "starcoder": ("GPTBigCodeForCausalLM", BASE),
    "chatglm": ("GlmForCausalLM", {**DENSE, "head_dim": 16, "rms_norm_eps": 1e-5}),
    "minicpm3": ("MiniCPM3ForCausalLM", MINICPM3),
    "granite_swa": ("GraniteSWAForCausalLM", GRANITE_SWA),
    "granite_swa_moe": ("GraniteMoeSWAForCausalLM", {**GRANITE_SWA, **LOCAL_EXPERTS, "shared_intermediate_size": 32}),
    "beam": ("BeamForCausalLM", {**WINDOWED_EXPERTS, **DENSE_FIRST, "n_group": 4, "topk_group": 2}),
    "youtu": ("YoutuForCausalLM", LATENT),
    "inkling2": ("Inkling2ForCausalLM", INKLING2),
    "eurobert": ("EuroBertModel", DENSE),
}
