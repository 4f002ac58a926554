"""Gemma 1 to 4."""

from collections.abc import Callable
from dataclasses import replace

from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.common import (
    ATTENTION_BIAS,
    SANDWICH_NORMS,
    decoder,
    sliding_layers,
    with_shifted_norms,
)
from torch_gguf.hf.architectures.heads import FULL, SLIDING
from torch_gguf.hf.architectures.keys import Draft, Fixed, Key, Revealed
from torch_gguf.hf.architectures.rotary import ProportionalRope, Rope, RopeByLayerType, head_size
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, in_layers
from torch_gguf.hf.architectures.transforms import Config


def _query_scalar(layers_of_27b: int) -> Callable[[Config], int]:
    """Makes the rule for `query_pre_attn_scalar`, whose square root divides the attention scores.

    No key records it, and only the 27B models depart from the head size. llama.cpp too knows them by their depth.
    """
    return lambda c: c.hidden_size // c.num_attention_heads if c.num_hidden_layers == layers_of_27b else head_size(c)


GELU = Fixed(hidden_activation="gelu_pytorch_tanh")
_FINAL_CAP = Key("final_logit_softcapping", "final_logit_softcapping", float, None)

GEMMA = Architecture(
    "gemma",
    "GemmaForCausalLM",
    (*common.DENSE_DECODER, Rope(), Fixed(hidden_act="gelu_pytorch_tanh")),
    with_shifted_norms(decoder()),
)

GEMMA2 = Architecture(
    "gemma2",
    "Gemma2ForCausalLM",
    (
        *common.DENSE_DECODER,
        GELU,
        Rope(),
        replace(common.WINDOW, default=4096),
        sliding_layers(2),
        Key("attn_logit_softcapping", "attn_logit_softcapping", float, 50.0),
        replace(_FINAL_CAP, default=30.0),
        Fixed(query_pre_attn_scalar=_query_scalar(46)),
    ),
    with_shifted_norms(decoder(SANDWICH_NORMS)),
    overflows_float16=True,
)

_NO_WINDOW = 2**31 - 1  # the class needs a size even if no layer has a window

GEMMA3 = replace(
    GEMMA2,
    name="gemma3",
    model_class="Gemma3ForCausalLM",
    settings=(
        *common.DENSE_DECODER,
        GELU,
        RopeByLayerType(local_theta=10000.0),
        replace(common.WINDOW, default=_NO_WINDOW),
        sliding_layers(lambda c: 1 if c.sliding_window == _NO_WINDOW else 6),
        _FINAL_CAP,
        Fixed(query_pre_attn_scalar=_query_scalar(62), attn_logit_softcapping=None),
    ),
    suits=lambda config: not config.use_bidirectional_attention,
)


_SUFFIXES = {SLIDING: "_swa", FULL: ""}


class HeadsByLayerType:
    """The attention heads of each kind of layer.

    Gemma 4's layers with a window differ from the others in the number and size of their heads.
    """

    def read(self, file: Contents, config: Config) -> None:
        counts = file.per_layer("attention.head_count_kv", config.num_hidden_layers, config.num_attention_heads)
        heads, sizes = {}, {}
        for kind, suffix in _SUFFIXES.items():
            used = {count for count, of in zip(counts, config.layer_types, strict=True) if of == kind} or {counts[0]}
            heads[kind] = min(used)
            if len(used) > 1 or heads[kind] < 1 or config.num_attention_heads % heads[kind]:
                raise file.error("attention.head_count_kv", f"is {sorted(used)} in the {kind} layers")
            sizes[kind] = file.positive(f"attention.key_length{suffix}", int)
            file.require(f"attention.value_length{suffix}", sizes[kind])
            file.require(f"rope.dimension_count{suffix}", sizes[kind])
        config.num_key_value_heads, config.num_global_key_value_heads = heads[SLIDING], heads[FULL]
        config.head_dim, config.global_head_dim = sizes[SLIDING], sizes[FULL]

    def write(self, config: Config, file: Draft) -> None:
        layers = [config.per_layer_config[layer] for layer in range(config.num_hidden_layers)]
        file.keys["attention.head_count_kv"] = [layer.num_key_value_heads for layer in layers]
        sizes = {kind: layer.head_dim for kind, layer in zip(config.layer_types, layers, strict=True)}
        for kind, suffix in _SUFFIXES.items():
            for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
                file.keys[key + suffix] = sizes.get(kind, sizes[FULL])


class _FeedForwardByLayer:
    """The width of each layer's MLP.

    The layers that borrow their keys and values may make up for it with an MLP of twice the width.
    """

    def read(self, file: Contents, config: Config) -> None:
        widths = file.per_layer("feed_forward_length", config.num_hidden_layers)
        config.intermediate_size, config.use_double_wide_mlp = widths[0], widths[-1] != widths[0]
        if widths != self._widths(config) or not 0 < widths[0] < 2**30:
            raise file.error("feed_forward_length", "differs between layers as transformers cannot express")

    def write(self, config: Config, file: Draft) -> None:
        file.keys["feed_forward_length"] = self._widths(config)

    def _widths(self, config: Config) -> list[int]:
        doubled = config.num_hidden_layers - config.num_kv_shared_layers * config.use_double_wide_mlp
        return [config.intermediate_size * (1 + (layer >= doubled)) for layer in range(config.num_hidden_layers)]


def _values_are_keys(file: Contents, config: Config) -> bool:
    own = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
    return FULL in own and not file.has(f"blk.{own.index(FULL)}.attn_v.weight")


PER_LAYER_BLOCK = {
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
PER_LAYER_INPUTS = {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    **in_layers(PER_LAYER_BLOCK),
}
PER_LAYER_VOCABULARY = Revealed(
    vocab_size_per_layer_input=lambda file, c: file.rows("per_layer_token_embd.weight", c.vocab_size)
)
OF_LAYERS_THAT_BORROW = ("blk.{}.attn_k.weight", "blk.{}.attn_v.weight", "blk.{}.attn_k_norm.weight")

GEMMA4 = Architecture(
    "gemma4",
    "Gemma4ForCausalLM",
    (
        *common.TRUNK,
        common.RMS_EPSILON,
        common.WINDOW,
        ATTENTION_BIAS,
        GELU,
        _FINAL_CAP,
        sliding_layers(6),
        Key("attention.shared_kv_layers", "num_kv_shared_layers", default=0),
        Key("embedding_length_per_layer_input", "hidden_size_per_layer_input", default=0),
        Key("expert_count", "num_experts", default=None),
        Key("expert_used_count", "top_k_experts", default=None),
        Key("expert_feed_forward_length", "moe_intermediate_size", default=None),
        HeadsByLayerType(),
        ProportionalRope(),
        _FeedForwardByLayer(),
        PER_LAYER_VOCABULARY,
        Revealed(attention_k_eq_v=_values_are_keys, enable_moe_block="blk.{}.ffn_gate_inp.weight"),
    ),
    decoder(
        SANDWICH_NORMS,
        common.experts("experts", "router.proj"),
        {
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            "post_feedforward_layernorm_1": "post_ffw_norm_1",
            "post_feedforward_layernorm_2": "post_ffw_norm_2",
            "layer_scalar": "layer_output_scale.weight",
        },
    )
    | PER_LAYER_INPUTS,
    spare=OF_LAYERS_THAT_BORROW,
    unadapted=("per_layer_model_proj",),
    overflows_float16=True,
)

ARCHITECTURES = (GEMMA, GEMMA2, GEMMA3, GEMMA4)
