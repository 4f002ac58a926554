"""Llama, and the families whose files reorder the rows of Q and K as its files do."""

from dataclasses import replace

from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.common import ATTENTION_BIAS, MLP_BIAS, OPTIONAL_WINDOW, decoder, expert_counts
from torch_gguf.hf.architectures.keys import Fixed, Idle, Implied, Key, LayerPattern, Setting
from torch_gguf.hf.architectures.rotary import Rope, head_size
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, Layout, stored_as
from torch_gguf.hf.architectures.transforms import Reordered

SETTINGS = (*common.DECODER, common.FEED_FORWARD, common.RMS_EPSILON, common.SILU, Rope())

# The file keeps each pair of rows that RoPE rotates side by side; transformers keeps them half a head apart.
_PAIRED = Reordered(lambda rows, c: rows.view(-1, 2, head_size(c) // 2).mT)
_ATTENTION = {"self_attn.q_proj": stored_as("attn_q", _PAIRED), "self_attn.k_proj": stored_as("attn_k", _PAIRED)}

LLAMA = Architecture("llama", "LlamaForCausalLM", (*SETTINGS, ATTENTION_BIAS, MLP_BIAS), decoder(_ATTENTION))


def _beyond_llama_class(file: Contents) -> bool:
    uneven_heads = file.positive("embedding_length", int) % file.positive("attention.head_count", int)
    return bool(uneven_heads or file.optional("attention.sliding_window", int))


# Mistral models are `llama` files. Most of them are Llamas in every respect, and load as such.
MISTRAL = replace(
    LLAMA, model_class="MistralForCausalLM", settings=(*SETTINGS, OPTIONAL_WINDOW), applies=_beyond_llama_class
)

_EXPERTS = (
    *expert_counts("num_local_experts"),
    Implied("expert_feed_forward_length", lambda c: c.intermediate_size),
    Implied("expert_weights_norm", True),
)

MIXTRAL = replace(
    LLAMA,
    model_class="MixtralForCausalLM",
    settings=(*MISTRAL.settings, *_EXPERTS),
    applies=lambda file: bool(file.optional("expert_count", int)),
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

_GRANITE: tuple[Setting, ...] = (
    *SETTINGS,
    ATTENTION_BIAS,
    Key("attention.scale", "attention_multiplier", float, lambda c: head_size(c) ** -0.5),
    Key("embedding_scale", "embedding_multiplier", float, 1.0),
    Key("residual_scale", "residual_multiplier", float, 1.0),
    Key("logit_scale", "logits_scaling", float, 1.0),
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
        _ATTENTION,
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

ARCHITECTURES = (MIXTRAL, MISTRAL, LLAMA, SMOLLM3, GRANITE, GRANITE_MOE_SHARED, GRANITE_MOE)
