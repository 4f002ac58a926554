"""Our files, rewritten as Ollama's converter would have written them."""

import torch

import torch_gguf as tg

TOWER = {"v.blk.0.attn_q.weight": torch.ones(8, 8), "mm.0.weight": torch.ones(8, 8), "a.conv.weight": torch.ones(8)}


def rewritten(path, keys=(), names=(), architecture=None, extra=()):
    """`keys` go without their prefix, and None removes one. `names` are replacements within the tensors' names."""
    metadata, tensors = tg.GGUFFile(path).metadata, tg.load_file(path) | dict(extra)
    old = metadata["general.architecture"]
    new = architecture or old
    metadata = {key.replace(f"{old}.", f"{new}.", 1): value for key, value in metadata.items()}
    metadata |= {f"{new}.{key}": value for key, value in dict(keys).items()} | {"general.architecture": new}
    for before, after in dict(names).items():
        tensors = {name.replace(before, after): tensor for name, tensor in tensors.items()}
    tg.save_file(tensors, out := path.with_name("other.gguf"), {k: v for k, v in metadata.items() if v is not None})
    return out


def absent(*keys):
    return dict.fromkeys(keys)


def gemma_rope(local, scaling):
    return {"rope_parameters": {"sliding_attention": {"rope_type": "default", "rope_theta": local}, **scaling}}


LINEAR_8 = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}}
UNSCALED = {"full_attention": {"rope_type": "default", "rope_theta": 3000.0}}
BASES = absent("rope.freq_base", "rope.freq_base_swa")
QWEN35 = {"attention.recurrent_layers": None, "attention.head_count_kv": [0, 2], "image_token_id": 7}
QWEN35 |= {"ssm.v_head_reordered": True, "mrope_sections": [2, 1, 1], "rope.mrope_interleaved": True}

# The family, the changes to its model, and the arguments of `rewritten`.
OLLAMA = {
    "llama from `ollama create`": ("llama", {}, {"attention.head_dim": 32, "rope.dimension_count": 64 // 4}),
    "gemma3:4b": (
        "gemma3",
        {"rms_norm_eps": 1e-6, **gemma_rope(1e4, LINEAR_8)},
        BASES | absent("attention.layer_norm_rms_epsilon", "rope.scaling.type", "rope.scaling.factor"),
    ),
    "gemma3:1b": (
        "gemma3",
        {"max_position_embeddings": 2**15, **gemma_rope(500.0, UNSCALED)},
        BASES | {"rope.global.freq_base": 3000.0, "rope.local.freq_base": 500.0, "final_logit_softcapping": 30.0},
    ),
    "gemma4": ("gemma4", {}, {"audio.block_count": 3}, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}),
    "gemma3n": (
        "gemma3n",
        {},
        absent("attention.key_length", "attention.value_length") | {"head_dim": 32, "altup.lr_multiplier": 1.0},
    ),
    "gpt-oss": (
        "gpt_oss",
        {},
        absent("expert_feed_forward_length", "rope.scaling.type"),
        {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"},
        "gptoss",
    ),
    "qwen3.5": ("qwen3_5", {}, QWEN35, {"ssm_dt.bias": "ssm_dt"}),
    "qwen3.5 with experts": ("qwen3_5_moe", {}, QWEN35 | {"norm_top_k_prob": True}, {"ssm_dt.bias": "ssm_dt"}),
    "qwen2.5vl": ("qwen2", {}, {"rope.mrope_section": [2, 3, 3]}, {}, "qwen25vl"),
    "qwen3-vl": ("qwen3", {"num_hidden_layers": 3}, {"vision.deepstack_visual_indexes": [0, 1]}, {}, "qwen3vl"),
    "qwen3-vl with experts": ("qwen3_moe", {}, {"norm_top_k_prob": True}, {}, "qwen3vlmoe"),
    "olmo-3": ("olmo3", {}, {}, {}, "olmo3"),
    "lfm2": ("lfm2", {}, {"feed_forward_length": 12288}, {"token_embd_norm": "output_norm"}),
    "ministral-3": (
        "ministral3",
        {},
        absent("rope.scaling.yarn_log_multiplier", "attention.temperature_scale")
        | {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0, "rope.scaling_beta": 0.3},
    ),
    "glm-4.7-flash": (
        "glm4_moe_lite",
        {},
        {f"attention.{key}": value for key, value in [("key_length", 80), ("value_length", 24), ("head_count_kv", 4)]}
        | {"attention.key_length_mla": 48, "attention.value_length_mla": 32},
        {},
        "glm4moelite",
    ),
    "nemotron3": (
        "nemotron_h_moe",
        {},
        {"moe_latent_size": None},
        {"latent_down": "latent_in", "latent_up": "latent_out"},
        "nemotron_h_omni",
    ),
}


def as_blob(path, name):
    keys, *others = OLLAMA[name][2:]
    return rewritten(path, keys | {"vision.block_count": 2}, *others, extra=TOWER)


def as_embedding_blob(path):
    """Also gives its two layers after pooling."""
    layers = {"dense.0.weight": torch.randn(96, 64), "dense.1.weight": torch.randn(64, 96)}
    return rewritten(path, {"pooling_type": 1}, {"output_norm": "norm"}, "gemma3", layers), *layers.values()
