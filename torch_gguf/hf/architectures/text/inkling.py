"""Inkling 2, which has relative positions instead of RoPE, and its Loop, which runs the middle layers several times."""

from dataclasses import replace

from torch_gguf.hf.architectures import common, routing
from torch_gguf.hf.architectures.heads import by_layer_type
from torch_gguf.hf.architectures.keys import Draft, Fixed, Idle, Implied, Key, LayerCount, LayerPattern, Number
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, Layout, Table, in_layers, stored_as
from torch_gguf.hf.architectures.transforms import DEPTHWISE_KERNEL, UNPACKED, Config, Cut, Padded, Recoded

_SLIDING, _FULL = "hybrid_sliding", "hybrid"
_COUNTS = {"attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads"}
_PREFIXES = {_FULL: "", _SLIDING: "swa_"}


class _HeadsByLayerType:
    def read(self, file: Contents, config: Config) -> None:
        for key, attribute in _COUNTS.items():
            full, sliding = by_layer_type(file, key, config, (_FULL, _SLIDING))
            setattr(config, attribute, full or sliding)
            setattr(config, f"swa_{attribute}", sliding or full)

    def write(self, config: Config, file: Draft) -> None:
        for key, attribute in _COUNTS.items():
            file.keys[key] = [getattr(config, _PREFIXES[kind] + attribute) for kind in config.layer_types]


def _queries_of_each_pass(config: Config) -> Table:
    layers = range(config.loop_layer_index_start, config.loop_layer_index_end)
    names = tuple(f"blk.{layer}.loop_msg_query.weight" for layer in layers)
    return {"model.message_input.query": Layout(names, (UNPACKED,), Cut(lambda c: [1] * len(names)))}


_TRANSPOSED = Recoded(lambda stored: stored.T, lambda weight, c: weight.T)
_LATEST_FIRST = Recoded(lambda stored: stored.T.flip(0), lambda weight, c: weight.flip(0).T)


def _convolved(part: str) -> Table:
    path, stem = f"self_attn.{part}_proj", f"attn_{part}"
    return {
        f"{path}.linear": stem,
        f"{path}.sconv.conv1d": stored_as(f"{stem}_conv", DEPTHWISE_KERNEL),
        f"{path}.sconv.static_weight": stored_as(f"{stem}_conv.weight", _LATEST_FIRST),
        f"{path}.sconv.weight_proj": f"{stem}_conv_proj",
    }


_GATES = {"down_proj": "down", "message_gate_proj": "gain", "forget_gate_proj": "forget"}

INKLING2 = Architecture(
    "inkling2",
    "Inkling2ForCausalLM",
    (
        LayerCount(),
        common.CONTEXT,
        common.WIDTH,
        common.RMS_EPSILON,
        common.SILU,
        LayerPattern("attention.sliding_window_pattern", 6, _SLIDING, _FULL),
        _HeadsByLayerType(),
        Key("attention.key_length", "head_dim"),
        Key("attention.key_length_swa", "swa_head_dim"),
        Implied("attention.value_length", lambda c: c.head_dim),
        Implied("attention.value_length_swa", lambda c: c.swa_head_dim),
        Key("attention.sliding_window", "sliding_window_size"),
        Key("attention.relative_length", "d_rel"),
        Key("attention.relative_extent", "rel_extent"),
        Key("attention.qk_clip", "qk_l2_clip_threshold", float),
        Key("attention.relative_clip", "rel_l2_clip_threshold", float),
        Key("attention.log_scale_floor", "log_scaling_n_floor"),
        Number("attention.log_scale_alpha", "log_scaling_alpha"),
        Key("shortconv.l_cache", "conv_kernel_size"),
        Key("attn_res.block_size", "n_layers_per_attn_res_block"),
        *common.expert_counts("n_routed_experts"),
        routing.EXPERT_WIDTH,
        Key("expert_weights_scale", "route_scale", float),
        Key("activation.situ_beta", "mlp_gate_softcap", float),
        Key("activation.situ_linear_beta", "mlp_up_softcap", float),
        Key("final_logit_softcapping", "final_logit_softcapping", float),
        Key("vocab_size_unpadded", "unpadded_vocab_size"),
        Idle("rope.dimension_count", 0),
        routing.BY_SIGMOID,
        Fixed(scoring_func="sigmoid"),
    ),
    common.decoder(
        _convolved("k"),
        _convolved("v"),
        {f"{part}_input_layernorm": f"attn_{part}_inp_norm" for part in "qkv"},
        {
            "self_attn.q_proj.linear": "attn_q",
            "self_attn.q_proj.norm.scale": stored_as("attn_q_clip.weight", UNPACKED),
            "self_attn.o_proj.linear": "attn_output",
            "self_attn.o_proj.gate_proj": "attn_gate",
            "self_attn.sink_proj": "attn_sink_proj",
            "self_attn.relative_position_bias.linear": "attn_rel",
            "self_attn.relative_position_bias.proj": stored_as("attn_rel_bias.weight", _TRANSPOSED),
            "self_attn.relative_position_bias.norm.scale": stored_as("attn_rel_clip.weight", UNPACKED),
            "post_attention_convolution.conv1d": stored_as("attn_post_conv", DEPTHWISE_KERNEL),
            "post_mlp_convolution.conv1d": stored_as("ffn_post_conv", DEPTHWISE_KERNEL),
            "attention_input.query": stored_as("attn_res_query.weight", UNPACKED),
            "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
            "mlp_input.query": "ffn_res_query.weight",
            "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        },
    )
    | {
        "model.embed_tokens.embed_norm": "token_embd_norm",
        "model.final_input.query": "output_res_query.weight",
        "lm_head": stored_as("output", Padded("unpadded_vocab_size", "vocab_size")),
    },
    unadapted=("token_embd",),  # PEFT adds its update after the embedding's norm, and llama.cpp before.
    since="5.27",
)

INKLING2_LOOP = replace(
    INKLING2,
    name="inkling2_loop",
    model_class="Inkling2LoopForCausalLM",
    settings=(
        *INKLING2.settings,
        Key("loop.start", "loop_layer_index_start"),
        Key("loop.end", "loop_layer_index_end"),
        Key("loop.count", "loop_num_passes"),
        Key("loop.gate_rank", "loop_gate_rank"),
        Idle("loop.varying", lambda c: c.loop_num_passes == 1),  # whether a user may choose another count
    ),
    modules={
        **INKLING2.modules,
        **in_layers(
            {
                f"{part}_message_gate.{name}": f"loop_{part.replace('mlp', 'ffn')}_ctrl_{stem}"
                for part in ("q", "k", "v", "mlp")
                for name, stem in _GATES.items()
            }
        ),
    },
    modules_by_config=_queries_of_each_pass,
)

ARCHITECTURES = (INKLING2, INKLING2_LOOP)
