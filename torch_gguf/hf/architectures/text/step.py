"""StepFun's Step 3.5 and 3.7 Flash, whose layers with a window have more heads."""

from dataclasses import replace

import torch

from torch_gguf.hf.architectures import common, heads, routing
from torch_gguf.hf.architectures.common import decoder
from torch_gguf.hf.architectures.heads import FULL, SLIDING
from torch_gguf.hf.architectures.keys import Draft, Fixed, Idle, Key, LayerCount, PerLayer, Revealed
from torch_gguf.hf.architectures.rope import ROPE_TENSORS, read_rope, write_rope
from torch_gguf.hf.architectures.rotary import RopeByLayerType, head_size
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.architectures.transforms import Config

_SHARES = {FULL: 0.5, SLIDING: 1.0}  # of a head, which RoPE rotates


class _HeadsByLayerType:
    def read(self, file: Contents, config: Config) -> None:
        full, sliding = heads.by_layer_type(file, heads.QUERY_HEADS, config)
        config.num_attention_heads, config.num_sliding_attention_heads = full or sliding, sliding or full
        config.num_key_value_heads = file.positive(heads.KV_HEADS, int)
        if full % config.num_key_value_heads or sliding % config.num_key_value_heads:
            raise file.error(heads.KV_HEADS, f"does not divide the {full} and {sliding} heads of the layers")

    def write(self, config: Config, file: Draft) -> None:
        layers = [config.per_layer_config[layer] for layer in range(config.num_hidden_layers)]
        file.keys[heads.QUERY_HEADS] = [layer.num_attention_heads for layer in layers]
        file.keys[heads.KV_HEADS] = config.num_key_value_heads


class _HalfRotated:
    """Step's RoPE, which covers half of each head in layers without a window.

    No key says so, and a file pads the frequencies' divisors to a whole head.
    """

    def read(self, file: Contents, config: Config) -> None:
        file.require("rope.dimension_count", config.head_dim)
        divisors = {name: each.flatten()[: config.head_dim // 4] for name, each in file.take(ROPE_TENSORS).items()}
        full = read_rope(file, divisors, config.head_dim // 2, config.max_position_embeddings)
        by_type = RopeByLayerType(local_theta=10000.0).read_own(file, full)
        config.rope_parameters = {
            kind: by_type[kind] | {"partial_rotary_factor": share} for kind, share in _SHARES.items()
        }

    def write(self, config: Config, file: Draft) -> None:
        by_type = config.rope_parameters
        if any(by_type[kind].get("partial_rotary_factor", 1) != _SHARES[kind] for kind in config.layer_types):
            raise ValueError(f"a step35 file always means these values of partial_rotary_factor: {_SHARES}")
        full = RopeByLayerType().write_own(by_type, file)
        keys, divisors = write_rope(full, config.head_dim // 2, config.max_position_embeddings)
        file.keys.update(keys)
        file.tensors.update({name: torch.cat([each, torch.ones_like(each)]) for name, each in divisors.items()})


STEP35 = Architecture(
    "step35",
    "Step3p7ForConditionalGeneration",  # There is no class with a head for text alone.
    (
        LayerCount(),
        common.CONTEXT,
        common.WIDTH,
        *common.SWIGLU,
        *common.windows(4, shift=0),
        _HeadsByLayerType(),
        Key("attention.key_length", "head_dim"),
        common.SAME_VALUE_SIZE,
        _HalfRotated(),
        *common.expert_counts("n_routed_experts"),
        routing.EXPERT_WIDTH,
        replace(routing.SHARED_WIDTH, attribute="share_expert_dim"),
        routing.MlpKinds(dense_first=False),
        Idle("moe_every_n_layers"),
        *routing.sigmoid_router(routing.ALWAYS_NORMALIZED, "moe_router_scaling_factor"),
        PerLayer("swiglu_clamp_exp", "swiglu_limits"),
        PerLayer("swiglu_clamp_shexp", "swiglu_limits_shared"),
        Revealed(pad_token_id=lambda file, c: 1),  # for a file without one, since the class takes no None
        Fixed(query_pre_attn_scalar=head_size, attention_bias=False, mlp_bias=False, gating=True),
    ),
    common.beside_towers(common.with_shifted_norms(decoder(routing.MIXTURE, {"self_attn.g_proj": "attn_gate"}))),
    other_configs={
        "vision_config": {"num_hidden_layers": 0, "hidden_size": 32, "num_attention_heads": 1, "image_size": 14}
    },
    adjust=common.text_alone("vision_model", "multi_modal_projector"),
)

ARCHITECTURES = (STEP35,)
