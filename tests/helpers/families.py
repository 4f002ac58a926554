"""A tiny model of every class that the loader uses, mostly with options that the reference data lacks."""

import copy

import pytest
import torch
import transformers
from packaging.version import Version

from helpers.models import VOCAB_SIZE, randomized, saved_once
from helpers.sampled_families import INKLING2, SAMPLED
from helpers.shapes import BASE, DENSE, EXPERTS, GROUPED, INDEXER, LATENT, LOCAL_EXPERTS, WIDE, YARN, rope
from torch_gguf.hf.architectures import ARCHITECTURES

DELTA = {**WIDE, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16}
DELTA |= {"linear_value_head_dim": 48, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA_MOE = {**DELTA, **EXPERTS, "shared_expert_intermediate_size": 64}
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = {**WIDE, **WINDOW, "global_head_dim": 64, "vocab_size_per_layer_input": VOCAB_SIZE}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": WINDOW["layer_types"] * 2, "num_kv_shared_layers": 2}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
T5 = {"d_model": 64, "d_kv": 8, "d_ff": 96, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
LABELS = {"id2label": {0: "yes", 1: "no", 2: "maybe"}}
MODERN_BERT = {**BASE, "intermediate_size": 96, "local_attention": 6, "cls_token_id": None, "sep_token_id": None}
MINISTRAL3 = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
GEMMA3N = {**WIDE, **WINDOW, "num_hidden_layers": 4, "layer_types": WINDOW["layer_types"] * 2, "laurel_rank": 32}
GEMMA3N |= {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB_SIZE}
GEMMA3N |= {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]}
GRANITE_HYBRID = {**DENSE, "layer_types": ["mamba", "attention"], "shared_intermediate_size": 96, "logits_scaling": 2.0}
GRANITE_HYBRID |= {"mamba_n_heads": 2, "mamba_d_state": 16, "mamba_chunk_size": 16, "attention_multiplier": 0.2}
NEMOTRON_H = {name: value for name, value in WIDE.items() if name != "num_hidden_layers"} | {"chunk_size": 16}
NEMOTRON_H |= {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16}
TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
GLM5_NEXT = {**LATENT, **GROUPED, **INDEXER, "qk_rope_head_dim": 0, "index_kpool": 4, "vocab_size": VOCAB_SIZE}
GLM5_NEXT |= {"layer_types": ["linear_attention", "indexed_attention"], "mlp_layer_types": ["dense", "sparse"]}
GLM5_NEXT |= {"linear_head_dim": 32, "linear_num_heads": 4, "pad_token_id": None, "swiglu_limit": 0.7}
DEEPSEEK_V4 = {**BASE, **INDEXER, "num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1}
DEEPSEEK_V4 |= {"head_dim": 128, "qk_rope_head_dim": 64, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32}
DEEPSEEK_V4 |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "swiglu_limit": 0.7}
DEEPSEEK_V4 |= {"sliding_window": 6, "max_position_embeddings": 2**17, "rope_scaling": {"rope_type": "yarn", **YARN}}
QWEN4_EXP = {**DELTA_MOE, **rope(mrope_section=[2, 1, 1], partial_rotary_factor=0.25), "hc_lowrank": 32, "seed": 7}
QWEN4_EXP |= {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 8}
QWEN4_EXP |= {"indexer_compress_ratio": 4, "output_gate_type": "sigmoid", "ple_layer_ids": [1], "ple_embed_dim": 128}
QWEN4_EXP |= {"heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 2, "eos_token_id": 1}
INKLING2_LOOP = {**INKLING2, "loop_layer_index_start": 1, "loop_layer_index_end": 3}

FAMILIES = {
    "llama": ("LlamaForCausalLM", {**WIDE, **rope("yarn", **YARN)}),
    "mistral": ("MistralForCausalLM", {**WIDE, "sliding_window": 6}),
    "mixtral": ("MixtralForCausalLM", {**WIDE, **LOCAL_EXPERTS}),
    "smollm3": ("SmolLM3ForCausalLM", {**DENSE, "no_rope_layers": [0, 1]}),
    "granite": ("GraniteForCausalLM", {**DENSE, "logits_scaling": 3.0, "attention_multiplier": 0.1, "mlp_bias": True}),
    "granite_moe": ("GraniteMoeForCausalLM", {**DENSE, **LOCAL_EXPERTS, "residual_multiplier": 0.5}),
    "granite_shared": ("GraniteMoeSharedForCausalLM", {**DENSE, **LOCAL_EXPERTS, "shared_intermediate_size": 32}),
    "cohere": ("CohereForCausalLM", DENSE),
    "cohere2": ("Cohere2ForCausalLM", {**DENSE, **WINDOW}),
    "glm4": ("Glm4ForCausalLM", {**WIDE, "attention_bias": False}),
    "nemotron": ("NemotronForCausalLM", {**WIDE, "attention_bias": True, "mlp_bias": True}),
    "olmo2": ("Olmo2ForCausalLM", DENSE),
    "olmo3": ("Olmo3ForCausalLM", {**DENSE, **WINDOW}),
    "olmoe": ("OlmoeForCausalLM", {**DENSE, "num_experts": 4, "num_experts_per_tok": 2, "clip_qkv": 0.5}),
    "stablelm": ("StableLmForCausalLM", {**DENSE, "qk_layernorm": True, "use_parallel_residual": True}),
    "starcoder2": ("Starcoder2ForCausalLM", {**DENSE, "sliding_window": 4096}),
    "qwen2": ("Qwen2ForCausalLM", DENSE),
    "qwen2_moe": ("Qwen2MoeForCausalLM", {**DENSE, **EXPERTS, "shared_expert_intermediate_size": 64}),
    "qwen3": ("Qwen3ForCausalLM", WIDE),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {**WIDE, **EXPERTS, "norm_topk_prob": True}),
    "qwen3_next": ("Qwen3NextForCausalLM", DELTA_MOE),
    "qwen3_5": ("Qwen3_5ForCausalLM", {**DELTA, **rope("yarn", **YARN, mrope_section=[2, 1, 1])}),
    "qwen3_5_moe": ("Qwen3_5MoeForCausalLM", {**DELTA_MOE, **rope(mrope_section=[2, 1, 1])}),
    "gemma": ("GemmaForCausalLM", {**WIDE, "num_key_value_heads": 1}),
    "gemma2": ("Gemma2ForCausalLM", {**WIDE, "query_pre_attn_scalar": 32}),
    "gemma3": ("Gemma3ForCausalLM", {**WIDE, **WINDOW, "query_pre_attn_scalar": 32}),
    "gemma4": (
        "Gemma4ForCausalLM",
        {**GEMMA4, **GEMMA4_MOE, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "phi2": ("PhiForCausalLM", DENSE),
    "phi3": ("Phi3ForCausalLM", {**DENSE, **rope(partial_rotary_factor=0.75), "tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {**BASE, "n_inner": 96}),
    "gpt_neox": ("GPTNeoXForCausalLM", {**BASE, "intermediate_size": 96, "use_parallel_residual": False}),
    "bloom": ("BloomForCausalLM", BASE),
    "falcon": (
        "FalconForCausalLM",
        {**BASE, "new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1},
    ),
    "gpt_oss": ("GptOssForCausalLM", {**WIDE, **LOCAL_EXPERTS, **WINDOW}),
    "deepseek_v2": (
        "DeepseekV2ForCausalLM",
        {**LATENT, **GROUPED, **rope("yarn", **YARN, mscale=0.707, mscale_all_dim=0.707)}
        | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    ),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        {**LATENT, **GROUPED, **rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0)},
    ),
    "glm4_moe": ("Glm4MoeForCausalLM", {**WIDE, **GROUPED, "n_shared_experts": 0, "norm_topk_prob": False}),
    "minimax_m2": ("MiniMaxM2ForCausalLM", {**WIDE, **LOCAL_EXPERTS}),
    "lfm2": ("Lfm2ForCausalLM", {**DENSE, "layer_types": ["conv", "full_attention"], "conv_bias": True}),
    "mamba": ("MambaForCausalLM", {"hidden_size": 64, "num_hidden_layers": 2, "time_step_rank": 64, "use_bias": True}),
    "falcon_mamba": ("FalconMambaForCausalLM", {"hidden_size": 64, "num_hidden_layers": 2}),
    "mamba2": (
        "Mamba2ForCausalLM",
        {"hidden_size": 64, "num_hidden_layers": 2, "num_heads": 2, "n_groups": 1, "state_size": 16, "chunk_size": 16},
    ),
    "bert": ("BertModel", {**BASE, "intermediate_size": 96, "type_vocab_size": 1}),
    "bert_classifier": ("BertForSequenceClassification", {**BASE, "intermediate_size": 96, **LABELS}),
    "nomic_bert": ("NomicBertModel", {**BASE, "pad_token_id": 0, "intermediate_size": 96}),
    "modern_bert": ("ModernBertModel", {**MODERN_BERT, "hidden_activation": "silu"}),
    "modern_bert_classifier": ("ModernBertForSequenceClassification", {**MODERN_BERT, **LABELS}),
    "gemma_embedding": (
        "Gemma3TextModel",
        {**WIDE, **WINDOW, "query_pre_attn_scalar": 32, "use_bidirectional_attention": True},
    ),
    "qwen3_reranker": ("Qwen3ForSequenceClassification", {**WIDE, **LABELS, "pad_token_id": 0}),
    "ministral": ("MinistralForCausalLM", {**WIDE, **WINDOW}),
    "ministral3": (
        "Ministral3ForCausalLM",
        {**WIDE, **rope("yarn", factor=8.0, original_max_position_embeddings=8, **MINISTRAL3)},
    ),
    "seed_oss": ("SeedOssForCausalLM", WIDE),
    "llama4": (
        "Llama4ForCausalLM",
        {**WIDE, **LOCAL_EXPERTS, "num_hidden_layers": 4, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 64},
    ),
    "gemma3n": ("Gemma3nForCausalLM", GEMMA3N),
    "lfm2_moe": (
        "Lfm2MoeForCausalLM",
        {**DENSE, **EXPERTS, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    ),
    "granite_hybrid": (
        "GraniteMoeHybridForCausalLM",
        {**GRANITE_HYBRID, "num_local_experts": 0, "num_experts_per_tok": 0},
    ),
    "granite_hybrid_moe": ("GraniteMoeHybridForCausalLM", {**GRANITE_HYBRID, **LOCAL_EXPERTS}),
    "nemotron_h": ("NemotronHForCausalLM", {**NEMOTRON_H, "hybrid_override_pattern": "M-*"}),
    "nemotron_h_moe": (
        "NemotronHForCausalLM",
        {**NEMOTRON_H, "hybrid_override_pattern": "ME*", "n_routed_experts": 4, "moe_intermediate_size": 32}
        | {"moe_shared_expert_intermediate_size": 64, "moe_latent_size": 32, "routed_scaling_factor": 2.5},
    ),
    "glm_dsa": (
        "GlmMoeDsaForCausalLM",
        {**LATENT, **GROUPED, **INDEXER, "num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"]},
    ),
    "glm5_next": ("Glm5NextForConditionalGeneration", {"text_config": GLM5_NEXT, "vision_config": TOWER}),
    "deepseek_v4": ("DeepseekV4ForCausalLM", DEEPSEEK_V4),
    "qwen4_exp": ("Qwen4ExpForCausalLM", QWEN4_EXP),
    "inkling2_loop": ("Inkling2LoopForCausalLM", INKLING2_LOOP),
    "t5": ("T5ForConditionalGeneration", {**T5, "feed_forward_proj": "gated-gelu", "num_decoder_layers": 1}),
    "t5_encoder": ("T5EncoderModel", T5),
    "umt5": ("UMT5ForConditionalGeneration", T5),
    "umt5_encoder": ("UMT5EncoderModel", T5),
    **SAMPLED,
}


def sampled(names, sample=None):
    """Families as a test's parameters. Outside the `sample` they are exhaustive, and by default those of `SAMPLED`."""
    left_out = SAMPLED if sample is None else set(names) - set(sample)
    return [pytest.param(name, marks=pytest.mark.exhaustive if name in left_out else ()) for name in names]


def require_transformers(version):
    if Version(transformers.__version__).release < Version(version).release:
        pytest.skip(f"this family needs transformers {version}")


def family_model(name, **changes):
    class_name, settings = FAMILIES[name]
    architecture = [each for each in ARCHITECTURES if each.model_class == class_name][-1]
    require_transformers(architecture.since)
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    tokens = {"vocab_size": VOCAB_SIZE, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    config = model_class.config_class(**copy.deepcopy(tokens | settings | changes), attn_implementation="eager")
    return randomized(model_class(config, **architecture.arguments))


def family_file(folder, name, **changes):
    return saved_once(folder / f"{name}.gguf", family_model, name, **changes)


@torch.no_grad()
def output(model, ids, **inputs):
    """The logits, or an encoder's last hidden state."""
    if model.can_generate() and model.config.is_encoder_decoder:
        inputs.setdefault("decoder_input_ids", ids.flip(1))
    return model(input_ids=ids, **inputs)[0]
