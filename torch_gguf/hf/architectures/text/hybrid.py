"""Attention in some layers only: LFM2 has short convolutions in the rest, and Granite 4 and Nemotron-H have Mamba-2."""

from dataclasses import dataclass, replace

from torch_gguf.hf.architectures import common, routing
from torch_gguf.hf.architectures.heads import FULL, RECURRENT, LayersWithoutHeads, one_size
from torch_gguf.hf.architectures.keys import Choice, Draft, Fixed, Idle, Key, Quotient, Revealed
from torch_gguf.hf.architectures.rotary import Rope
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, Layout, Table, in_layers, marked, stored_as
from torch_gguf.hf.architectures.text import llama
from torch_gguf.hf.architectures.text.recurrent import MAMBA2_SIZES, mamba2_mixer
from torch_gguf.hf.architectures.transforms import DEPTHWISE_KERNEL, Config

_WIDTHS = "feed_forward_length"


class _AdjustedFeedForward(Key):
    """The width of the MLP. The class may round the config's width, and a file records the result."""

    def read(self, file: Contents, config: Config) -> None:
        super().read(file, config)
        config.block_auto_adjust_ff_dim = False

    def write(self, config: Config, file: Draft) -> None:
        file.keys[self.name] = len(file.tensors["blk.0.ffn_up.weight"])


CONVOLUTIONS = (
    *common.TRUNK,
    LayersWithoutHeads("conv"),
    *common.FREE_HEAD_SIZE,
    replace(common.RMS_EPSILON, attribute="norm_eps"),
    Key("shortconv.l_cache", "conv_L_cache"),
    Revealed(conv_bias="blk.{}.shortconv.conv.bias"),
)

LFM2 = Architecture(
    "lfm2",
    "Lfm2ForCausalLM",
    (*CONVOLUTIONS, Rope(), _AdjustedFeedForward("feed_forward_length", "intermediate_size")),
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
            "feed_forward.expert_bias": "exp_probs_b.bias",
        },
        common.experts("feed_forward.experts", "feed_forward.gate"),
    )
    | {"model.embedding_norm": "token_embd_norm"},
)

LFM2_MOE = replace(
    LFM2,
    name="lfm2moe",
    model_class="Lfm2MoeForCausalLM",
    settings=(
        *CONVOLUTIONS,
        Rope(),
        common.FEED_FORWARD,
        *common.expert_counts("num_experts"),
        *common.normalized_routing(True),
        routing.EXPERT_WIDTH,
        Key("leading_dense_block_count", "num_dense_layers", default=0),
        routing.routed_scale(),
        routing.BY_SIGMOID,
        Revealed(use_expert_bias="blk.{}.exp_probs_b.bias"),
    ),
)


def _granite(shared: str) -> dict[str, str | Layout]:
    mlp: Table = {
        "shared_mlp.input_linear": Layout((f"ffn_gate{shared}", f"ffn_up{shared}")),
        "shared_mlp.output_linear": f"ffn_down{shared}",
    }
    mixer = {f"mamba.{name}": entry for name, entry in mamba2_mixer("mamba_n_groups").items()}
    return {**llama.GRANITE_MOE.modules, **in_layers({**mlp, **mixer})}


_GRANITE = (
    *common.TRUNK,
    LayersWithoutHeads(RECURRENT),
    *common.EVEN_HEAD_SIZE,
    *llama.GRANITE_SCALES,
    *common.SWIGLU,
    common.ATTENTION_BIAS,
    Rope(),
    Choice("rope.scaling.finetuned", "position_embedding_type", {"rope": True, "nope": False, None: False}),
    *MAMBA2_SIZES,
    Quotient("ssm.inner_size", "mamba_expand", "hidden_size"),
    Revealed(mamba_proj_bias="blk.{}.ssm_in.bias"),
)

GRANITE_HYBRID_MOE = Architecture(
    "granitehybrid",
    "GraniteMoeHybridForCausalLM",
    (
        *_GRANITE,
        *common.expert_counts("num_local_experts"),
        Key("expert_shared_feed_forward_length", "shared_intermediate_size"),
    ),
    _granite("_shexp"),
    applies=lambda file: bool(file.optional("expert_count", int)),
    suits=lambda config: config.num_local_experts > 0 and RECURRENT in config.layer_types,
)

# Without experts, the class's shared expert is the file's MLP.
GRANITE_HYBRID = Architecture(
    "granitehybrid",
    "GraniteMoeHybridForCausalLM",
    (*_GRANITE, Key(_WIDTHS, "shared_intermediate_size"), Fixed(num_local_experts=0)),
    _granite(""),
    suits=lambda config: not config.num_local_experts and RECURRENT in config.layer_types,
)

# llama.cpp aborts on a hybrid that has no Mamba layer.
_WITHOUT_MAMBA = (
    marked(
        GRANITE_HYBRID_MOE,
        "Granite 4",
        name="granitemoe",
        suits=lambda config: config.num_local_experts > 0 and RECURRENT not in config.layer_types,
        stands_for="granitehybrid",
    ),
    marked(
        GRANITE_HYBRID,
        "Granite 4",
        name="granite",
        suits=lambda config: not config.num_local_experts and RECURRENT not in config.layer_types,
        stands_for="granitehybrid",
    ),
)


@dataclass(frozen=True)
class _OneMixerEach(LayersWithoutHeads):
    """Nemotron-H's layer types: attention, Mamba, or an MLP of this `kind` whose width is the `attribute`."""

    attribute: str

    def read(self, file: Contents, config: Config) -> None:
        super().read(file, config)
        widths = file.per_layer(_WIDTHS, config.num_hidden_layers)
        kinds = zip(config.layer_types, widths, strict=True)
        del config.num_hidden_layers, config.layer_types  # The class takes only the list, under another name.
        config.layers_block_type = [kind if width or kind == FULL else RECURRENT for kind, width in kinds]
        setattr(config, self.attribute, one_size(file, _WIDTHS, widths) or 1)

    def write(self, config: Config, file: Draft) -> None:
        if set(config.layer_types) - {FULL, RECURRENT, self.kind}:
            raise ValueError("a file cannot express Nemotron-H's layers with and without experts in one model")
        super().write(config, file)
        file.keys[_WIDTHS] = [getattr(config, self.attribute) * (kind == self.kind) for kind in config.layer_types]


_NEMOTRON = (
    *common.FREE_HEAD_SIZE,
    common.EitherEpsilon("layer_norm_epsilon"),
    Key("ssm.conv_kernel", "conv_kernel"),
    Key("ssm.state_size", "ssm_state_size"),
    Key("ssm.group_count", "n_groups"),
    Key("ssm.time_step_rank", "mamba_num_heads"),
    Quotient("ssm.inner_size", "mamba_head_dim", "mamba_num_heads"),
    Revealed(use_conv_bias="blk.{}.ssm_conv1d.bias", use_bias="blk.{}.ssm_in.bias", mlp_bias="blk.{}.ffn_up.bias"),
    Fixed(mlp_hidden_act="relu2", mamba_hidden_act="silu", sliding_window=None),
    Idle("rope.scaling.finetuned", False),
)
_MIXERS: Table = {
    **mamba2_mixer(),
    **{f"{part}_proj": f"attn_{part}" for part in "qkv"},
    "o_proj": "attn_output",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "gate": "ffn_gate_inp",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    "experts.up_proj": "ffn_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "shared_experts.up_proj": "ffn_up_shexp",
    "shared_experts.down_proj": "ffn_down_shexp",
    "fc1_latent_proj": "ffn_latent_down",
    "fc2_latent_proj": "ffn_latent_up",
}

NEMOTRON_H = Architecture(
    "nemotron_h",
    "NemotronHForCausalLM",
    (*common.TRUNK, _OneMixerEach("mlp", "intermediate_size"), *_NEMOTRON),
    {"model.embeddings": "token_embd", "model.norm_f": "output_norm", "lm_head": "output"}
    | in_layers({"norm": "attn_norm"} | {f"mixer.{name}": entry for name, entry in _MIXERS.items()}),
    suits=lambda config: "moe" not in config.layer_types,
    since="5.25",  # Older versions of the class put a floor under the time step.
)

NEMOTRON_H_MOE = replace(
    NEMOTRON_H,
    name="nemotron_h_moe",
    settings=(
        *common.TRUNK,
        _OneMixerEach("moe", "moe_intermediate_size"),
        *_NEMOTRON,
        *common.expert_counts("n_routed_experts"),
        routing.EXPERT_WIDTH,
        Key("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
        Key("expert_shared_count", "n_shared_experts", default=1),
        *routing.sigmoid_router(routing.MAYBE_NORMALIZED),
        Key("expert_group_count", "n_group", default=1),
        Key("expert_group_used_count", "topk_group", default=1),
        Key("moe_latent_size", "moe_latent_size", default=None),
    ),
    suits=lambda config: "moe" in config.layer_types,
    unadapted=("ffn_latent_down", "ffn_latent_up"),
)

ARCHITECTURES = (LFM2, LFM2_MOE, GRANITE_HYBRID_MOE, GRANITE_HYBRID, *_WITHOUT_MAMBA, NEMOTRON_H, NEMOTRON_H_MOE)
