"""Mamba and Mamba-2, and LFM2, which mixes short convolutions with attention."""

from dataclasses import replace

from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.keys import Draft, Fixed, Idle, Implied, Key, LayerCount, Quotient, Revealed
from torch_gguf.hf.architectures.rotary import Rope
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, Layout, Table, in_layers, stored_as
from torch_gguf.hf.architectures.transforms import DEPTHWISE_KERNEL, NEGATIVE_EXPONENTIAL, Config, Recoded

_STATE_SPACE = (
    LayerCount(),
    common.WIDTH,
    common.SILU,
    replace(common.RMS_EPSILON, attribute="layer_norm_epsilon"),
    Key("ssm.conv_kernel", "conv_kernel"),
    Key("ssm.state_size", "state_size"),
    Quotient("ssm.inner_size", "expand", "hidden_size"),
    Revealed(use_bias="blk.{}.ssm_in.bias", use_conv_bias="blk.{}.ssm_conv1d.bias"),
    Idle("context_length", 2**20),
    Idle("feed_forward_length", 0),
    Idle("attention.head_count", 0),
)


def _backbone(mixer: Table) -> dict[str, str | Layout]:
    shared: Table = {"in_proj": "ssm_in", "conv1d": stored_as("ssm_conv1d", DEPTHWISE_KERNEL), "out_proj": "ssm_out"}
    layer = {"norm": "attn_norm"} | {f"mixer.{name}": entry for name, entry in {**shared, **mixer}.items()}
    outer = {"backbone.embeddings": "token_embd", "backbone.norm_f": "output_norm", "lm_head": "output"}
    return {**outer, **in_layers(layer, "backbone.layers")}


_MAMBA = (*_STATE_SPACE, Key("ssm.time_step_rank", "time_step_rank"))

MAMBA = Architecture(
    "mamba",
    "MambaForCausalLM",
    (*_MAMBA, Implied("ssm.dt_b_c_rms", False)),
    _backbone(
        {"x_proj": "ssm_x", "dt_proj": "ssm_dt", "A_log": stored_as("ssm_a", NEGATIVE_EXPONENTIAL), "D": "ssm_d"}
    ),
)

FALCON_MAMBA = replace(
    MAMBA,
    model_class="FalconMambaForCausalLM",
    settings=(*_MAMBA, Implied("ssm.dt_b_c_rms", True), Fixed(mixer_rms_eps=1e-6)),
    applies=lambda file: file.get("ssm.dt_b_c_rms", bool, False),
)

_COLUMN = Recoded(lambda stored: stored.flatten(), lambda weight, c: weight.view(-1, 1))
_BY_GROUP = Recoded(lambda stored: stored.flatten(), lambda weight, c: weight.view(c.n_groups, -1))

MAMBA2 = Architecture(
    "mamba2",
    "Mamba2ForCausalLM",
    (
        *_STATE_SPACE,
        Key("ssm.time_step_rank", "num_heads"),
        Key("ssm.group_count", "n_groups", default=1),
        Quotient("ssm.inner_size", "head_dim", "num_heads"),
    ),
    _backbone(
        {
            "dt_bias": "ssm_dt.bias",
            "A_log": stored_as("ssm_a", _COLUMN, NEGATIVE_EXPONENTIAL),
            "D": stored_as("ssm_d", _COLUMN),
            "norm": stored_as("ssm_norm", _BY_GROUP),
        }
    ),
)


# Older versions of the class normalize all the groups as one.
GROUPED_MAMBA2 = replace(MAMBA2, applies=lambda file: file.get("ssm.group_count", int, 1) > 1, since="5.23")


class _ConvolutionLayers:
    """Which layers are convolutions. A layer with no key-value heads is a convolution."""

    _KEY = "attention.head_count_kv"

    def read(self, file: Contents, config: Config) -> None:
        heads = file.per_layer(self._KEY, config.num_hidden_layers, config.num_attention_heads)
        if len(set(heads) - {0}) > 1 or min(heads) < 0:
            raise file.error(self._KEY, "differs between attention layers, which transformers cannot express")
        config.layer_types = ["full_attention" if count else "conv" for count in heads]
        config.num_key_value_heads = max(heads) or config.num_attention_heads

    def write(self, config: Config, file: Draft) -> None:
        file.keys[self._KEY] = [0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types]


class _AdjustedFeedForward(Key):
    """The width of the MLP. The class may round the config's width, and a file records the result."""

    def read(self, file: Contents, config: Config) -> None:
        super().read(file, config)
        config.block_auto_adjust_ff_dim = False

    def write(self, config: Config, file: Draft) -> None:
        file.keys[self.name] = len(file.tensors["blk.0.ffn_up.weight"])


LFM2 = Architecture(
    "lfm2",
    "Lfm2ForCausalLM",
    (
        *common.TRUNK,
        _ConvolutionLayers(),
        *common.FREE_HEAD_SIZE,
        _AdjustedFeedForward("feed_forward_length", "intermediate_size"),
        replace(common.RMS_EPSILON, attribute="norm_eps"),
        Rope(),
        Key("shortconv.l_cache", "conv_L_cache"),
        Revealed(conv_bias="blk.{}.shortconv.conv.bias"),
    ),
    common.decoder(
        {
            "operator_norm": "attn_norm",
            "self_attn.q_layernorm": "attn_q_norm",
            "self_attn.k_layernorm": "attn_k_norm",
            "self_attn.out_proj": "attn_output",
            "conv.in_proj": "shortconv.in_proj",
            "conv.conv": stored_as("shortconv.conv", DEPTHWISE_KERNEL),
            "conv.out_proj": "shortconv.out_proj",
            "ffn_norm": "ffn_norm",
            "feed_forward.w1": "ffn_gate",
            "feed_forward.w3": "ffn_up",
            "feed_forward.w2": "ffn_down",
        }
    )
    | {"model.embedding_norm": stored_as("token_embd_norm") | stored_as("output_norm")},
)

ARCHITECTURES = (FALCON_MAMBA, MAMBA, GROUPED_MAMBA2, MAMBA2, LFM2)
