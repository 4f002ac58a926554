"""Qwen 2 and 3, and the hybrids with gated delta networks: Qwen3-Next and Qwen3.5."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_gguf.hf.architectures import common, routing
from torch_gguf.hf.architectures.classifier import WITH_ZERO_ROW, Labels, OneLabel, has_classifier
from torch_gguf.hf.architectures.common import ATTENTION_BIAS, decoder
from torch_gguf.hf.architectures.keys import Draft, Fixed, Idle, Key, LayerPattern, Quotient, Revealed
from torch_gguf.hf.architectures.rotary import Rope
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, Layout, Table, marked, only_from_files, stored_as
from torch_gguf.hf.architectures.text import llama
from torch_gguf.hf.architectures.transforms import (
    DEPTHWISE_KERNEL,
    NEGATIVE_EXPONENTIAL,
    PLUS_ONE,
    Config,
    Cut,
    Reordered,
    ungrouped,
)

_SETTINGS = (*llama.SETTINGS, Fixed(use_sliding_window=False))

QWEN2 = Architecture("qwen2", "Qwen2ForCausalLM", _SETTINGS, decoder())
QWEN3 = Architecture("qwen3", "Qwen3ForCausalLM", (*_SETTINGS, ATTENTION_BIAS), decoder())


_EXPERTS = (
    *common.expert_counts("num_experts"),
    Key(
        "expert_feed_forward_length",
        "moe_intermediate_size",
        int,
        lambda c: c.intermediate_size // c.num_experts_per_tok,
    ),
    Fixed(decoder_sparse_step=1, mlp_only_layers=None),
)
_SHARED_WIDTH = Key(
    "expert_shared_feed_forward_length", "shared_expert_intermediate_size", int, lambda c: c.intermediate_size
)
_SHARED_EXPERT = {**common.gated_mlp("mlp.shared_expert", "_shexp"), "mlp.shared_expert_gate": "ffn_gate_inp_shexp"}

QWEN2_MOE = Architecture(
    "qwen2moe",
    "Qwen2MoeForCausalLM",
    (
        *_SETTINGS,
        *_EXPERTS,
        _SHARED_WIDTH,
        *common.normalized_routing(False),
        Revealed(qkv_bias="blk.{}.attn_q.bias"),
    ),
    decoder(_SHARED_EXPERT),
)

QWEN3_MOE = Architecture(
    "qwen3moe", "Qwen3MoeForCausalLM", (*QWEN3.settings, *_EXPERTS, *common.normalized_routing(True)), decoder()
)

QWEN3_RERANKER = replace(
    QWEN3,
    model_class="Qwen3ForSequenceClassification",
    settings=(*QWEN3.settings, Labels()),
    modules={**QWEN3.modules, "score": "cls.output"},
    applies=has_classifier,
    suits=lambda config: config.num_labels > 1,
    spare=("output.weight",),
)

QWEN3_SCORER = marked(
    QWEN3_RERANKER,
    "one label",
    settings=(*QWEN3.settings, OneLabel()),
    modules={**QWEN3.modules, "score": stored_as("cls.output", WITH_ZERO_ROW)},
    suits=lambda config: config.num_labels == 1,
    stands_for="qwen3",
)


def _text_side(name: str, architecture: Architecture) -> Architecture:
    """Lets the file of a vision-language model load as the text model, which multimodal RoPE equals on text."""
    return replace(architecture, name=name, suits=only_from_files)


_TEXT_SIDES = (
    _text_side("qwen2vl", QWEN2),
    _text_side("qwen3vl", QWEN3_RERANKER),
    _text_side("qwen3vl", QWEN3),
    _text_side("qwen3vlmoe", QWEN3_MOE),
)

_HYBRID = (
    *common.DECODER,
    common.RMS_EPSILON,
    common.SILU,
    ATTENTION_BIAS,
    LayerPattern("attention.recurrent_layers", 4, usual="linear_attention", period_name="full_attention_interval"),
    Key("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Key("ssm.state_size", "linear_key_head_dim"),
    Key("ssm.group_count", "linear_num_key_heads"),
    Key("ssm.time_step_rank", "linear_num_value_heads"),
    Quotient("ssm.inner_size", "linear_value_head_dim", "linear_num_value_heads"),
)


def _hybrid(delta_network: Table) -> dict[str, str | Layout]:
    norms = {
        "input_layernorm": "attn_norm",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        **common.POST_ATTENTION_NORM,
    }
    return decoder(
        _SHARED_EXPERT,
        {module: stored_as(stem, PLUS_ONE) for module, stem in norms.items()},
        {f"linear_attn.{name}": entry for name, entry in {"norm": "ssm_norm", **delta_network}.items()},
    ) | {"model.norm": stored_as("output_norm", PLUS_ONE)}


def _key_rows(config: Config) -> int:
    return config.linear_num_key_heads * config.linear_key_head_dim


def _value_rows(config: Config) -> int:
    return config.linear_num_value_heads * config.linear_value_head_dim


def _ungrouped_projections(rows: Tensor, config: Config) -> Tensor:
    """Reorders the rows of a fused input projection. transformers keeps each key head's Q, K, V and gate together."""
    groups = config.linear_num_key_heads
    return ungrouped(rows, groups, [config.linear_key_head_dim] * 2 + [_value_rows(config) // groups] * 2)


QWEN3_NEXT = Architecture(
    "qwen3next",
    "Qwen3NextForCausalLM",
    (
        *_HYBRID,
        Rope(partial=True),
        common.FEED_FORWARD,
        *_EXPERTS,
        _SHARED_WIDTH,
        *common.normalized_routing(True),
    ),
    _hybrid(
        {
            "in_proj_qkvz": Layout(
                ("attn_qkv", "attn_gate"),
                (Reordered(_ungrouped_projections),),
                Cut(lambda c: (2 * _key_rows(c) + _value_rows(c), _value_rows(c))),
                otherwise=stored_as("ssm_in"),
            ),
            "in_proj_ba": "ssm_ba",
            "conv1d": stored_as("ssm_conv1d", DEPTHWISE_KERNEL),
            "dt_bias": "ssm_dt.bias",
            "A_log": stored_as("ssm_a", NEGATIVE_EXPONENTIAL),
            "out_proj": "ssm_out",
        }
    ),
    overflows_float16=True,
)


class _MultimodalRope(Rope):
    """Multimodal RoPE, in which sections of each head encode an image's time, height and width."""

    def read_own(self, file: Contents, parameters: dict[str, Any]) -> dict[str, Any]:
        sections = file.list_of("rope.dimension_sections", int, [])[:3]
        return parameters | ({"mrope_section": sections, "mrope_interleaved": True} if sections else {})

    def write_own(self, parameters: dict[str, Any], file: Draft) -> dict[str, Any]:
        file.keys["rope.dimension_sections"] = [*parameters.get("mrope_section", (11, 11, 10)), 0]
        return parameters


def _tiled(rows: Tensor, config: Config) -> Tensor:
    """Reorders the value heads of linear attention.

    transformers groups the value heads by their key head. The file goes round the key heads, as ggml broadcasts.
    """
    heads = rows.view(config.linear_num_key_heads, -1, len(rows) // config.linear_num_value_heads)
    return heads.transpose(0, 1).flatten()


_VALUE_HEADS = Reordered(_tiled)
_AFTER_Q_AND_K = Reordered(lambda rows, c: torch.cat([rows[: 2 * _key_rows(c)], _tiled(rows[2 * _key_rows(c) :], c)]))
_QWEN35 = (*_HYBRID, _MultimodalRope(partial=True))

QWEN35 = Architecture(
    "qwen35",
    "Qwen3_5ForCausalLM",
    (*_QWEN35, common.FEED_FORWARD),
    _hybrid(
        {
            "in_proj_qkv": stored_as("attn_qkv", _AFTER_Q_AND_K),
            "in_proj_z": stored_as("attn_gate", _VALUE_HEADS),
            "in_proj_a": stored_as("ssm_alpha", _VALUE_HEADS),
            "in_proj_b": stored_as("ssm_beta", _VALUE_HEADS),
            "conv1d": stored_as("ssm_conv1d", _AFTER_Q_AND_K, DEPTHWISE_KERNEL),
            "dt_bias": stored_as("ssm_dt.bias", _VALUE_HEADS),
            "A_log": stored_as("ssm_a", _VALUE_HEADS, NEGATIVE_EXPONENTIAL),
            "out_proj": stored_as("ssm_out", Reordered(_tiled, dim=1)),
        }
    ),
    overflows_float16=True,
)

QWEN35_MOE = replace(
    QWEN35,
    name="qwen35moe",
    model_class="Qwen3_5MoeForCausalLM",
    settings=(
        *_QWEN35,
        *common.expert_counts("num_experts"),
        routing.EXPERT_WIDTH,
        routing.SHARED_WIDTH,
        Idle("feed_forward_length"),
    ),
)

ARCHITECTURES = (
    QWEN2,
    QWEN2_MOE,
    QWEN3_SCORER,
    QWEN3_RERANKER,
    QWEN3,
    QWEN3_MOE,
    *_TEXT_SIDES,
    QWEN3_NEXT,
    QWEN35,
    QWEN35_MOE,
)
