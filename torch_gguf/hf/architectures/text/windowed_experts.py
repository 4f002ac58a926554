"""Mixtures of experts with a window in most layers: Mellum, Laguna, MiMo-V2, Kolibri and Flint."""

from torch_gguf.hf.architectures import common, heads, routing
from torch_gguf.hf.architectures.common import decoder
from torch_gguf.hf.architectures.heads import SLIDING
from torch_gguf.hf.architectures.keys import Draft, Fixed, Idle, Implied, Key, LayerCount, Revealed
from torch_gguf.hf.architectures.rotary import PartialRopeByLayerType, Rope, RopeByLayerType
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.architectures.transforms import Config

MELLUM = Architecture(
    "mellum",
    "MellumForCausalLM",
    (
        *common.DECODER,
        *common.SWIGLU,
        common.ATTENTION_BIAS,
        *common.optional_windows(4),
        RopeByLayerType(),
        *common.expert_counts("num_experts"),
        *common.normalized_routing(True),
        routing.EXPERT_WIDTH,
        routing.MlpKinds(),
    ),
    decoder(),
    overflows_float16=True,
)


class _HeadsByLayer:
    def read(self, file: Contents, config: Config) -> None:
        config.num_attention_heads_per_layer = counts = file.per_layer(heads.QUERY_HEADS, config.num_hidden_layers)
        config.num_attention_heads, config.num_key_value_heads = counts[0], file.positive(heads.KV_HEADS, int)
        if any(not 0 < count < 2**16 or count % config.num_key_value_heads for count in counts):
            raise file.error(
                heads.QUERY_HEADS, f"must hold multiples of the {config.num_key_value_heads} key-value heads"
            )

    def write(self, config: Config, file: Draft) -> None:
        file.keys[heads.QUERY_HEADS] = list(config.num_attention_heads_per_layer)
        file.keys[heads.KV_HEADS] = config.num_key_value_heads


def _laguna_gating(file: Contents, config: Config) -> str:
    return "per-head" if file.rows("blk.0.attn_gate.weight", 0) == config.num_attention_heads else "per-element"


LAGUNA = Architecture(
    "laguna",
    "LagunaForCausalLM",
    (
        LayerCount(),
        common.CONTEXT,
        common.WIDTH,
        _HeadsByLayer(),
        *common.FREE_HEAD_SIZE,
        *common.SWIGLU,
        common.ATTENTION_BIAS,
        *common.optional_windows(4, shift=0),
        PartialRopeByLayerType(),
        *common.expert_counts("num_experts"),
        routing.EXPERT_WIDTH,
        routing.SHARED_WIDTH,
        routing.ONE_SHARED_EXPERT,
        routing.MlpKinds(),
        *routing.sigmoid_router(routing.ALWAYS_NORMALIZED, "moe_routed_scaling_factor"),
        Revealed(gating=_laguna_gating),
        Fixed(moe_router_logit_softcapping=0.0),
    ),
    decoder(routing.MIXTURE, {"self_attn.g_proj": "attn_gate"}),
    overflows_float16=True,
)


class _DoubledInWindows:
    """The number of key-value heads, of which layers with a sliding window have twice as many."""

    def read(self, file: Contents, config: Config) -> None:
        full, sliding = heads.by_layer_type(file, heads.KV_HEADS, config)
        config.num_key_value_heads = count = full or sliding // 2
        if sliding not in (0, 2 * count) or config.num_attention_heads % max(full, sliding):
            raise file.error(
                heads.KV_HEADS, f"is {full}, and {sliding} with a window, which transformers cannot express"
            )

    def write(self, config: Config, file: Draft) -> None:
        file.keys[heads.KV_HEADS] = [
            config.num_key_value_heads * (1 + (kind == SLIDING)) for kind in config.layer_types
        ]


_SINKS = {"self_attn.sinks": "attn_sinks.weight"}

MIMO2 = Architecture(
    "mimo2",
    "MiMoV2FlashForCausalLM",
    (
        *common.TRUNK,
        *common.SWIGLU,
        common.ATTENTION_BIAS,
        *common.windows(6),
        _DoubledInWindows(),
        Key("attention.key_length", "head_dim"),
        Key("attention.value_length", "v_head_dim"),
        Key("attention.value_scale", "attention_value_scale", float, None),
        PartialRopeByLayerType(local_theta=10000.0),
        *common.expert_counts("n_routed_experts"),
        *common.normalized_routing(True),
        *routing.expert_groups(),
        routing.EXPERT_WIDTH,
        routing.MlpKinds(dense_first=False),
        routing.BY_SIGMOID,
        routing.routed_scale(),
    ),
    decoder(routing.MIXTURE, _SINKS),
)

# These two have RoPE only in the layers with a window.
_LOCAL_ROPE = (
    *common.DECODER,
    common.RMS_EPSILON,
    common.SILU,
    *common.windows(0),
    Rope(),
    *common.expert_counts("num_experts"),
    routing.EXPERT_WIDTH,
    routing.SHARED_WIDTH,
    routing.BY_SIGMOID,
    routing.MAYBE_NORMALIZED,
)

KOLIBRI = Architecture(
    "kolibri1",
    "Kolibri1ForCausalLM",
    (*_LOCAL_ROPE, routing.ONE_SHARED_EXPERT, Idle("feed_forward_length", lambda c: c.moe_intermediate_size)),
    decoder(
        routing.MIXTURE, {"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"}
    ),
    since="5.27",
)


class _DenseLayersByNumber:
    def read(self, file: Contents, config: Config) -> None:
        config.mlp_only_layers = list(range(min(file.get(routing.DENSE_COUNT, int, 0), config.num_hidden_layers)))

    def write(self, config: Config, file: Draft) -> None:
        file.keys[routing.DENSE_COUNT] = count = len(config.mlp_only_layers)
        if sorted(config.mlp_only_layers) != list(range(count)):
            raise ValueError("GGUF cannot express a dense layer after one with experts")


FLINT = Architecture(
    "flint",
    "FlintForCausalLM",
    (
        *_LOCAL_ROPE,
        common.FEED_FORWARD,
        common.ATTENTION_BIAS,
        _DenseLayersByNumber(),
        Idle("expert_shared_count", lambda c: c.shared_expert_intermediate_size // c.moe_intermediate_size),
        Implied("attention.rope_pattern", lambda c: [kind == SLIDING for kind in c.layer_types]),
        Fixed(decoder_sparse_step=1),
    ),
    decoder(common.gated_mlp("mlp.shared_expert", "_shexp"), _SINKS),
    overflows_float16=True,
    since="5.27",
)

ARCHITECTURES = (MELLUM, LAGUNA, MIMO2, KOLIBRI, FLINT)
