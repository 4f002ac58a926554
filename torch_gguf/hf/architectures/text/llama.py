"""Llama, and the families whose files reorder the rows of Q and K as its files do."""

from dataclasses import replace
from typing import Any

import torch

from torch_gguf.hf.architectures import common, routing
from torch_gguf.hf.architectures.common import ATTENTION_BIAS, MLP_BIAS, OPTIONAL_WINDOW, decoder, expert_counts
from torch_gguf.hf.architectures.keys import Draft, Fixed, Idle, Implied, Key, LayerPattern, Setting
from torch_gguf.hf.architectures.rotary import Rope, head_size
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, Layout, marked, only_from_files, stored_as
from torch_gguf.hf.architectures.transforms import Config, Reordered

_UNROTATED = (*common.DECODER, *common.SWIGLU)
SETTINGS = (*_UNROTATED, Rope())

# The file keeps each pair of rows that RoPE rotates side by side; transformers keeps them half a head apart.
_PAIRED = Reordered(lambda rows, c: rows.view(-1, 2, head_size(c) // 2).mT)
PAIRED_ATTENTION = {"self_attn.q_proj": stored_as("attn_q", _PAIRED), "self_attn.k_proj": stored_as("attn_k", _PAIRED)}

LLAMA = Architecture("llama", "LlamaForCausalLM", (*SETTINGS, ATTENTION_BIAS, MLP_BIAS), decoder(PAIRED_ATTENTION))


def _beyond_llama_class(file: Contents) -> bool:
    uneven_heads = file.positive("embedding_length", int) % file.positive("attention.head_count", int)
    return bool(uneven_heads or file.optional("attention.sliding_window", int))


def _needs_windows(config: Config) -> bool:
    """Whether llama.cpp has to apply the windows, which it never does in a `llama` file.

    Where all layers have one, the file may end the context there instead, and keep the name that other tools know.
    """
    if kinds := getattr(config, "layer_types", None):
        return common.window_hides(config) and "sliding_attention" in kinds
    return common.window_hides(config) and config.sliding_window < common.SHORTEST_CONTEXT


# Mistral models are `llama` files. Most of them are Llamas in every respect, and load as such.
MISTRAL = replace(
    LLAMA,
    model_class="MistralForCausalLM",
    settings=(*SETTINGS, OPTIONAL_WINDOW, common.WINDOW_AS_CONTEXT),
    applies=_beyond_llama_class,
)

MINISTRAL = replace(
    LLAMA,
    model_class="MinistralForCausalLM",
    settings=(*SETTINGS, *common.windows(0)),
    applies=lambda file: common.WINDOW.name in file and "attention.sliding_window_pattern" in file,
)


class _Mistral3Rope(Rope):
    """Mistral 3's RoPE: YaRN whose attention factor may be cancelled, and Llama 4's attention temperature."""

    _DAMPING, _GROWTH = "rope.scaling.yarn_log_multiplier", "attention.temperature_scale"

    def read_own(self, file: Contents, parameters: dict[str, Any]) -> dict[str, Any]:
        if (damping := file.get(self._DAMPING, float, 0.0)) and parameters["rope_type"] == "yarn":
            parameters |= {"mscale": 1.0, "mscale_all_dim": damping}
        if self._GROWTH in file:
            parameters["llama_4_scaling_beta"] = file.get(self._GROWTH, float)
            parameters["original_max_position_embeddings"] = file.positive("rope.scaling.original_context_length", int)
        return super().read_own(file, parameters)

    def write_own(self, parameters: dict[str, Any], file: Draft) -> dict[str, Any]:
        if "llama_4_scaling_beta" in parameters:
            file.keys[self._GROWTH] = float(parameters["llama_4_scaling_beta"])
            file.keys["rope.scaling.original_context_length"] = parameters["original_max_position_embeddings"]
        if parameters.get("mscale") != 1 or not parameters.get("mscale_all_dim"):
            return parameters
        file.keys[self._DAMPING] = float(parameters["mscale_all_dim"])
        return parameters | {"mscale_all_dim": None}


MINISTRAL3 = replace(
    LLAMA,
    name="mistral3",
    model_class="Ministral3ForCausalLM",
    settings=(*_UNROTATED, _Mistral3Rope(), OPTIONAL_WINDOW, common.WINDOW_AS_CONTEXT),
    applies=lambda file: "attention.temperature_scale" in file,
)
MISTRAL3 = replace(MINISTRAL3, model_class=MISTRAL.model_class, applies=LLAMA.applies, suits=only_from_files)

_EXPERTS = (
    *expert_counts("num_local_experts"),
    Implied("expert_feed_forward_length", lambda c: c.intermediate_size),
    routing.ALWAYS_NORMALIZED,
)

MIXTRAL = replace(
    LLAMA,
    model_class="MixtralForCausalLM",
    settings=(*MISTRAL.settings, *_EXPERTS),
    applies=lambda file: bool(file.optional("expert_count", int)),
)

_SINKS = "blk.{}.attn_sinks.weight"


class _PlainWindows:
    """Turns off what `granite_swa` has besides a Llama's layers and their windows: a scale, and attention sinks."""

    def read(self, file: Contents, config: Config) -> None:
        file.require("logit_scale", 1.0)
        file.skip("attention.sliding_window_pattern")

    def write(self, config: Config, file: Draft) -> None:
        file.keys["logit_scale"] = 1.0
        file.keys.setdefault("attention.sliding_window_pattern", [True] * config.num_hidden_layers)
        for layer in range(config.num_hidden_layers):  # A sink of this score takes no attention.
            file.tensors[_SINKS.format(layer)] = torch.full((config.num_attention_heads,), -1e9)


_WITH_WINDOWS = tuple(
    marked(
        each,
        each.model_class,
        name="granite_swa",
        settings=(*each.settings, _PlainWindows()),
        suits=_needs_windows,
        stands_for="llama",
        spare=(_SINKS,),
    )
    for each in (MIXTRAL, MINISTRAL, MISTRAL)
)

SMOLLM3 = replace(
    LLAMA,
    name="smollm3",
    model_class="SmolLM3ForCausalLM",
    settings=(
        *LLAMA.settings,
        LayerPattern("attention.rope_pattern", 4, usual=1, unusual=0, attribute="no_rope_layers"),
        Fixed(use_sliding_window=False),
    ),
)

GRANITE_SCALES = (
    Key("attention.scale", "attention_multiplier", float, lambda c: head_size(c) ** -0.5),
    Key("embedding_scale", "embedding_multiplier", float, 1.0),
    Key("residual_scale", "residual_multiplier", float, 1.0),
    Key("logit_scale", "logits_scaling", float, 1.0),
)
_GRANITE: tuple[Setting, ...] = (
    *SETTINGS,
    ATTENTION_BIAS,
    *GRANITE_SCALES,
    Implied("rope.scaling.finetuned", True),  # Granite's switch for RoPE
    # Granite 4's converter writes these even for the models that have no Mamba layer.
    *(Idle(f"ssm.{name}") for name in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")),
)
_SHARED_WIDTH = "expert_shared_feed_forward_length"

GRANITE = replace(
    LLAMA, name="granite", model_class="GraniteForCausalLM", settings=(*_GRANITE, MLP_BIAS, Idle(_SHARED_WIDTH))
)

GRANITE_MOE = Architecture(
    "granitemoe",
    "GraniteMoeForCausalLM",
    (*_GRANITE, *_EXPERTS),
    decoder(
        PAIRED_ATTENTION,
        common.experts("block_sparse_moe.experts", "block_sparse_moe.router"),
        {
            "shared_mlp.input_linear": Layout(("ffn_gate_shexp", "ffn_up_shexp")),
            "shared_mlp.output_linear": "ffn_down_shexp",
        },
    ),
)

GRANITE_MOE_SHARED = replace(
    GRANITE_MOE,
    model_class="GraniteMoeSharedForCausalLM",
    settings=(*GRANITE_MOE.settings, Key(_SHARED_WIDTH, "shared_intermediate_size")),
    applies=lambda file: file.has("blk.{}.ffn_up_shexp.weight"),
)

OLMO = replace(
    LLAMA,
    name="olmo",
    model_class="OlmoForCausalLM",
    settings=(
        *common.DECODER,
        common.FEED_FORWARD,
        common.SILU,
        Rope(),
        ATTENTION_BIAS,
        Implied("attention.layer_norm_epsilon", 1e-5),
        Key("attention.clamp_kqv", "clip_qkv", float, None),
    ),
)

ARCHITECTURES = (
    MIXTRAL,
    MINISTRAL,
    MISTRAL,
    LLAMA,
    *_WITH_WINDOWS,
    MINISTRAL3,
    MISTRAL3,
    SMOLLM3,
    GRANITE,
    GRANITE_MOE_SHARED,
    GRANITE_MOE,
    OLMO,
)
