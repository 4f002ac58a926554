"""Parts of the tiny models' configs."""


def rope(kind="default", **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 3000.0, **parameters}}


BASE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DENSE = {**BASE, "intermediate_size": 96, "num_key_value_heads": 2, "max_position_embeddings": 2**17}
WIDE = {**DENSE, "head_dim": 32}
YARN = {"factor": 32.0, "original_max_position_embeddings": 4096}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
GROUPED = {**ROUTED, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
LATENT = {**DENSE, "num_key_value_heads": 4, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 64}
LATENT |= {"v_head_dim": 24, "q_lora_rank": 32}
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
SHORT_YARN = {"factor": 4.0, "original_max_position_embeddings": 16}  # so that a few tokens reach past it
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=16)
INDEXER = {"index_topk": 8, "index_head_dim": 64, "index_n_heads": 16}


def windows(period, layers, shift=1):
    kinds = ["sliding_attention" if (layer + shift) % period else "full_attention" for layer in range(layers)]
    return {"num_hidden_layers": layers, "layer_types": kinds, "sliding_window": 6}
