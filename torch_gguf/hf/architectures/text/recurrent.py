"""Mamba and Mamba-2."""

from dataclasses import replace

from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.keys import Fixed, Idle, Implied, Key, LayerCount, Quotient, Revealed
from torch_gguf.hf.architectures.table import Architecture, Layout, Table, in_layers, stored_as
from torch_gguf.hf.architectures.transforms import DEPTHWISE_KERNEL, NEGATIVE_EXPONENTIAL, Recoded
from torch_gguf.internals.of_transformers import was_quantized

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


_MIXER: Table = {"in_proj": "ssm_in", "conv1d": stored_as("ssm_conv1d", DEPTHWISE_KERNEL), "out_proj": "ssm_out"}


def _backbone(mixer: Table) -> dict[str, str | Layout]:
    layer = {"norm": "attn_norm"} | {f"mixer.{name}": entry for name, entry in mixer.items()}
    outer = {"backbone.embeddings": "token_embd", "backbone.norm_f": "output_norm", "lm_head": "output"}
    return {**outer, **in_layers(layer, "backbone.layers")}


_MAMBA = (*_STATE_SPACE, Key("ssm.time_step_rank", "time_step_rank"))

MAMBA_MIXER: Table = {
    **_MIXER,
    "x_proj": "ssm_x",
    "dt_proj": "ssm_dt",
    "A_log": stored_as("ssm_a", NEGATIVE_EXPONENTIAL),
    "D": "ssm_d",
}

MAMBA = Architecture(
    "mamba",
    "MambaForCausalLM",
    (*_MAMBA, Implied("ssm.dt_b_c_rms", False)),
    _backbone(MAMBA_MIXER),
    bypassed=lambda config: ("ssm_dt",),
)

FALCON_MAMBA = replace(
    MAMBA,
    model_class="FalconMambaForCausalLM",
    settings=(*_MAMBA, Implied("ssm.dt_b_c_rms", True), Fixed(mixer_rms_eps=1e-6)),
    applies=lambda file: file.get("ssm.dt_b_c_rms", bool, False),
    bypassed=lambda config: () if was_quantized(config) else ("ssm_dt",),
)

# As hybrids name them.
MAMBA2_SIZES = (
    Key("ssm.conv_kernel", "mamba_d_conv"),
    Key("ssm.state_size", "mamba_d_state"),
    Key("ssm.group_count", "mamba_n_groups"),
    Key("ssm.time_step_rank", "mamba_n_heads"),
    Quotient("ssm.inner_size", "mamba_d_head", "mamba_n_heads"),
    Revealed(mamba_conv_bias="blk.{}.ssm_conv1d.bias"),
)
_COLUMN = Recoded(lambda stored: stored.flatten(), lambda weight, c: weight.view(-1, 1))


def mamba2_mixer(groups: str = "n_groups") -> Table:
    """Returns the table of a Mamba-2 mixer. `groups` names the config's attribute for the number of groups."""
    by_group = Recoded(lambda stored: stored.flatten(), lambda weight, c: weight.view(getattr(c, groups), -1))
    return {
        **_MIXER,
        "dt_bias": "ssm_dt.bias",
        "A_log": stored_as("ssm_a", _COLUMN, NEGATIVE_EXPONENTIAL),
        "D": stored_as("ssm_d", _COLUMN),
        "norm": stored_as("ssm_norm", by_group),
    }


MAMBA2 = Architecture(
    "mamba2",
    "Mamba2ForCausalLM",
    (
        *_STATE_SPACE,
        Key("ssm.time_step_rank", "num_heads"),
        Key("ssm.group_count", "n_groups", default=1),
        Quotient("ssm.inner_size", "head_dim", "num_heads"),
    ),
    _backbone(mamba2_mixer()),
)


# Older versions of the class normalize all the groups as one.
GROUPED_MAMBA2 = replace(MAMBA2, applies=lambda file: file.get("ssm.group_count", int, 1) > 1, since="5.23")

ARCHITECTURES = (FALCON_MAMBA, MAMBA, GROUPED_MAMBA2, MAMBA2)
