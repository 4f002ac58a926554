"""Checkpoints as their authors publish them, which is what llama.cpp's converter expects.

transformers no longer writes some of their settings, and saves some tensors under other names.
"""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from helpers.aliases import ALIASES, OWN_CONFIGS, full_tokenizer, original, save_checkpoint
from helpers.sampled_families import SAMPLED
from helpers.shapes import LLAMA3, YARN, windows

NOMIC = {"n_positions": 8192, "n_inner": 96, "activation_function": "swiglu", "rotary_emb_fraction": 1.0}
NOMIC |= dict.fromkeys(["causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"], False)
NOMIC |= {"rotary_emb_interleaved": False, "rotary_emb_scale_base": None}
DELTA = {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4}
KIMI = {"linear_attn_config": {**DELTA, "full_attn_layers": [2], "kda_layers": [1]}, "first_k_dense_replace": 1}
SPARSE = {"sparse_num_index_heads": 2, "sparse_index_dim": 32, "sparse_topk_blocks": 3, "sparse_block_size": 4}
SPARSE |= {"sparse_local_block": 1, "sparse_attention_freq": [0, 1]}
MINIMAX_M3 = {"sparse_attention_config": SPARSE, "moe_layer_freq": [0, 1], "n_shared_experts": 1}
MINIMAX_M3 |= {"scoring_func": "sigmoid", "architectures": ["MiniMaxM3SparseForCausalLM"]}
MIMO = {"swa_head_dim": 48, "swa_num_attention_heads": 4, "swa_v_head_dim": 32, "swa_num_key_value_heads": 4}
MIMO |= {"topk_method": "noaux_tc", "hybrid_layer_pattern": [0, 1], "partial_rotary_factor": 0.334}
MIMO |= {"rope_theta": 3000.0, "swa_rope_theta": 200.0}
SARVAM = {"num_experts": 8, "num_shared_experts": 1, "score_function": "sigmoid"}
STEP = {"partial_rotary_factors": [0.5, 1.0, 1.0], "rope_theta": [3000.0, 200.0, 200.0], "moe_layers_enum": "1,2"}
STEP |= {"num_attention_heads": 4, "num_attention_groups": 2, "attention_other_setting": {"num_attention_heads": 6}}
STEP |= {"moe_num_experts": 8, "moe_top_k": 3, "norm_expert_weight": True, "rope_scaling": LLAMA3["rope_parameters"]}

# What config.json has besides.
CONVERTED = {
    **{name: {} for name in (*ALIASES, *SAMPLED)},
    **{name: {} for name in ("ministral3", "seed_oss", "llama4", "gemma3n", "lfm2_moe", "nemotron_h_moe")},
    "gemma_embedding": {"sliding_window": 6},
    "modern_bert": {"global_attn_every_n_layers": 3},
    "modern_bert_classifier": {"global_attn_every_n_layers": 3},
    "granite_hybrid": {"layer_types": ["mamba", "attention"]},
    "granite_hybrid_moe": {"layer_types": ["mamba", "attention"]},
    "nemotron_h": {"hybrid_override_pattern": "M-*"},
    "nomic_bert": NOMIC,
    "glm_dsa": {},
    "glm5_next": {},
    "deepseek_v4": {"compress_ratios": [0, 4, 128], "num_hash_layers": 1, "qk_rope_head_dim": 64},
    "qwen4_exp": {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2},
    "inkling2_loop": {
        "loop_config": {"core_start": 1, "core_end": 3, "num_passes": 3, "gate_rank": 64, "is_varloop": False}
    },
    "Qwen3-Reranker": {},
    "bert_classifier": {},
    "mistral4": {"architectures": ["Mistral3ForConditionalGeneration"]},
    "gemma_embedding2": {"architectures": ["EmbeddingGemma2Model"]},
    "hunyuan_moe": {"moe_intermediate_size": [96, 96], "num_shared_expert": [1, 1]},
    "kimi_linear": KIMI | {"moe_router_activation_func": "sigmoid"},
    "minimax_m3": MINIMAX_M3,
    **{name: {"scoring_func": "sigmoid"} for name in ("deepseek_v32", "dots1", "exaone_moe")},
    "trinity": {"route_norm": True},
    "mimo2": MIMO,
    "exaone3": {"architectures": ["ExaoneForCausalLM"], "activation_function": "silu"},
    "sarvam_moe": {"architectures": ["SarvamMoEForCausalLM"], **SARVAM},
    "flint": {"no_rope_layer_indices": [1], "router_expert_bias": False, "router_score_func": "sigmoid"},
    "eurobert": {"classifier_pooling": "mean"},
}
# What llama.cpp takes for granted.
CHANGES = {"gemma_embedding": {"layer_types": None, "num_hidden_layers": 6}, "exaone4": windows(4, 64)}
# Patterns in the tensors' names, and what the published ones have there.
RENAMED = {
    "deepseek_v4": {
        "embed_tokens": "embed",
        r"hc_head\.hc_": "hc_head_",
        r"attn\.norm": "attn.kv_norm",
        r"model\.": "",
    },
    "kimi_linear": {r"block_sparse_moe(?=\.\w+_proj)": "mlp"},
}


def as_published(name, folder):
    """Writes a family's checkpoint, and returns its model."""
    model = original("qwen3" if name == "Qwen3-Reranker" else name, **CHANGES.get(name, {}))
    for key, weight in model.named_parameters() if name == "deepseek_v4" else ():
        if ".experts." in key:
            weight.sign_().div_(8)  # which MXFP4 holds
    save_checkpoint(folder, _with_towers(model) if name == "minimax_m3" else model, full_tokenizer())
    settings = json.loads((folder / "config.json").read_text())
    settings = (settings["text_config"] if name == "minimax_m3" else settings) | CONVERTED[name]
    (folder / "config.json").write_text(json.dumps(settings))
    if _edit_settings(name, settings):
        (folder / "published.json").write_text(json.dumps(settings))
    if name == "nomic_bert":
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"type": "WordPiece"}}))
    weights = _weights(name, model.state_dict() if name == "mistral4" else load_file(folder / "model.safetensors"))
    save_file({key: each.contiguous().clone() for key, each in weights.items()}, folder / "model.safetensors")
    return model


def _with_towers(model):
    """transformers knows the published names only in the class for images."""
    tower = {"num_hidden_layers": 0, "hidden_size": 48, "num_attention_heads": 2}
    config = transformers.MiniMaxM3VLConfig(text_config=model.config, vision_config=tower, projector_hidden_size=32)
    whole = transformers.MiniMaxM3SparseForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = model.model, model.lm_head
    return whole


def _edit_settings(name, settings):
    """Returns whether the converter must get the settings as they are, and not through transformers."""
    if name == "nemotron_h":  # The converter takes any config that has a router's keys for one with experts.
        del settings["num_experts_per_tok"], settings["n_routed_experts"]
    if name == "glm5_next":
        settings["text_config"] |= {"linear_attn_config": DELTA | {"gate_lower_bound": -5.0}, "mla_use_nope": True}
    if name == "deepseek_v4":
        settings |= {"rope_scaling": {"rope_type": "yarn", **YARN}}
        del settings["rope_parameters"]
    if name == "mimo2":
        del settings["rope_parameters"]
    if name == "step35":
        settings["text_config"] |= STEP
        del settings["text_config"]["rope_parameters"]
    return name in (
        "nemotron_h",
        "glm5_next",
        "deepseek_v4",
        "qwen4_exp",
        "step35",
        "minimax_m3",
        "mimo2",
        *OWN_CONFIGS,
    )


def _weights(name, weights):
    for old, new in RENAMED.get(name, {}).items():
        weights = {re.sub(old, new, key): each for key, each in weights.items()}
    for key in [key for key in weights if ".ffn.experts." in key] if name == "deepseek_v4" else ():
        codes = torch.where(weights[key] < 0, 10, 2 * weights[key].sign()).to(torch.uint8)  # 1 and -1
        weights[key] = codes[:, ::2] | codes[:, 1::2] << 4
        weights[key.replace(".weight", ".scale")] = torch.full_like(codes[:, ::32], 127 - 3)
    if name == "qwen3_vl_moe":
        return {key: each.mT if ".experts." in key else each for key, each in weights.items()}
    return weights
