"""Families that differ from Llama in a few details, and keep Q and K in transformers' order."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.common import (
    ATTENTION_BIAS,
    DECODER,
    FEED_FORWARD,
    RMS_EPSILON,
    SILU,
    WINDOW,
    decoder,
    layer_norm_epsilon,
    sliding_layers,
)
from torch_gguf.hf.architectures.keys import Fixed, Idle, Implied, Key, Revealed
from torch_gguf.hf.architectures.rotary import Rope, RopeByLayerType, head_size
from torch_gguf.hf.architectures.table import Architecture, in_layers, only_from_files, stored_as
from torch_gguf.hf.architectures.text import llama
from torch_gguf.hf.architectures.transforms import PLUS_ONE, Config, Reordered

_DENSE = (*DECODER, FEED_FORWARD)
_QK_NORM, _QKV_BIAS = "blk.{}.attn_q_norm.weight", "blk.{}.attn_q.bias"

CHATGLM = Architecture(
    "chatglm",
    "GlmForCausalLM",
    (*DECODER, *common.SWIGLU, ATTENTION_BIAS, Rope(partial=True)),
    decoder({"mlp.gate_up_proj": "ffn_up"}),
)

GLM4 = Architecture(
    "glm4",
    "Glm4ForCausalLM",
    CHATGLM.settings,
    decoder(
        {
            "post_self_attn_layernorm": "post_attention_norm",
            "mlp.gate_up_proj": "ffn_up",
            "post_mlp_layernorm": "post_ffw_norm",
        }
    ),
    overflows_float16=True,
)


def _pairs_apart(rows: Tensor, config: Config) -> Tensor:
    """Reorders each head's rotary rows from interleaved pairs to two halves."""
    heads = rows.view(-1, head_size(config))
    rotated = int(heads.shape[1] * config.rope_parameters["partial_rotary_factor"])
    return torch.cat([heads[:, :rotated:2], heads[:, 1:rotated:2], heads[:, rotated:]], 1)


# ggml's RoPE for images takes the halves of a head, so the converter reorders GLM-4.1V's rows.
GLM4_FOR_IMAGES = replace(
    GLM4,
    modules={
        **GLM4.modules,
        **in_layers({f"self_attn.{part}_proj": stored_as(f"attn_{part}", Reordered(_pairs_apart)) for part in "qk"}),
    },
    applies=lambda file: all(file.list_of("rope.dimension_sections", int, [0])[:2]),
    suits=only_from_files,
)

SEED_OSS = Architecture(
    "seed_oss",
    "SeedOssForCausalLM",
    (*llama.SETTINGS, ATTENTION_BIAS, common.MLP_BIAS, Revealed(attention_out_bias="blk.{}.attn_output.bias")),
    decoder(common.POST_ATTENTION_NORM),
)

NEMOTRON = Architecture(
    "nemotron",
    "NemotronForCausalLM",
    (
        *_DENSE,
        ATTENTION_BIAS,
        common.MLP_BIAS,
        Rope(partial=True),
        layer_norm_epsilon("norm_eps"),
        Fixed(hidden_act="relu2"),
    ),
    decoder(
        {
            "input_layernorm": stored_as("attn_norm", PLUS_ONE),
            "post_attention_layernorm": stored_as("ffn_norm", PLUS_ONE),
        }
    )
    | {"model.norm": stored_as("output_norm", PLUS_ONE)},
)

OLMO2 = Architecture(
    "olmo2",
    "Olmo2ForCausalLM",
    (*llama.SETTINGS, ATTENTION_BIAS),
    decoder(common.POST_ATTENTION_NORM, {"post_feedforward_layernorm": "post_ffw_norm"}),
)

OLMO3 = replace(
    OLMO2,
    model_class="Olmo3ForCausalLM",
    settings=(*_DENSE, RMS_EPSILON, SILU, ATTENTION_BIAS, RopeByLayerType(), WINDOW, sliding_layers(4)),
    applies=lambda file: bool(file.optional(WINDOW.name, int)),
)

OLMOE = Architecture(
    "olmoe",
    "OlmoeForCausalLM",
    (
        *OLMO2.settings,
        *common.expert_counts("num_experts"),
        Key("attention.clamp_kqv", "clip_qkv", float, None),
        *common.normalized_routing(False),
    ),
    decoder(),
)

STABLELM = Architecture(
    "stablelm",
    "StableLmForCausalLM",
    (
        *common.TRUNK,
        common.KV_HEADS,
        *common.EVEN_HEAD_SIZE,
        FEED_FORWARD,
        SILU,
        Rope(partial=True),
        layer_norm_epsilon("layer_norm_eps"),
        # The converter writes True where the checkpoint is silent, which is wrong for the 3B models.
        Idle("use_parallel_residual", lambda c: c.use_parallel_residual),
        Revealed(
            use_parallel_residual=lambda file, c: not file.has("blk.{}.ffn_norm.weight"),
            use_qkv_bias=_QKV_BIAS,
            qk_layernorm=_QK_NORM,
        ),
    ),
    decoder({"self_attn.q_layernorm.norms": "attn_q_norm", "self_attn.k_layernorm.norms": "attn_k_norm"}),
)

STARCODER2 = Architecture(
    "starcoder2",
    "Starcoder2ForCausalLM",
    (
        *_DENSE,
        Rope(),
        layer_norm_epsilon("norm_epsilon"),
        replace(WINDOW, default=4096),  # which every StarCoder2 has, and the converter leaves out
        common.WINDOW_AS_CONTEXT,
        Revealed(use_bias=_QKV_BIAS),
        Fixed(hidden_act="gelu_pytorch_tanh"),
    ),
    decoder({"mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}),
)

JAIS2 = Architecture(
    "jais2",
    "Jais2ForCausalLM",
    (*_DENSE, Rope(), ATTENTION_BIAS, common.MLP_BIAS, layer_norm_epsilon("layer_norm_eps"), Fixed(hidden_act="relu2")),
    decoder(),
    overflows_float16=True,
)

EUROBERT = Architecture(
    "eurobert",
    "EuroBertModel",
    (*llama.SETTINGS, ATTENTION_BIAS, common.MLP_BIAS, Implied("attention.causal", False)),
    common.headless(decoder()),
)

ARCHITECTURES = (
    CHATGLM,
    GLM4_FOR_IMAGES,
    GLM4,
    SEED_OSS,
    NEMOTRON,
    OLMO3,
    OLMO2,
    OLMOE,
    STABLELM,
    STARCODER2,
    JAIS2,
    EUROBERT,
)
