"""Phi-2, and Phi-3, whose files also hold Phi-4."""

from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.common import FEED_FORWARD, decoder
from torch_gguf.hf.architectures.keys import Fixed, Key
from torch_gguf.hf.architectures.rotary import Rope, head_size
from torch_gguf.hf.architectures.table import Architecture, Layout, stored_as
from torch_gguf.hf.architectures.transforms import Config, Cut

_SETTINGS = (*common.DECODER, FEED_FORWARD, Rope(partial=True))

PHI2 = Architecture(
    "phi2",
    "PhiForCausalLM",
    (*_SETTINGS, common.layer_norm_epsilon("layer_norm_eps"), Fixed(hidden_act="gelu_new", qk_layernorm=False)),
    decoder({"self_attn.dense": "attn_output", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"})
    | {"model.final_layernorm": "output_norm"},
)


def _projection_rows(config: Config) -> list[int]:
    heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
    return [count * head_size(config) for count in heads]


PHI3 = Architecture(
    "phi3",
    "Phi3ForCausalLM",
    (
        *_SETTINGS,
        common.RMS_EPSILON,
        common.SILU,
        common.OPTIONAL_WINDOW,
        common.WINDOW_AS_CONTEXT,
        Key(
            "rope.scaling.original_context_length",
            "original_max_position_embeddings",
            default=lambda c: c.max_position_embeddings,
        ),
    ),
    decoder(
        {
            "self_attn.qkv_proj": stored_as("attn_qkv")
            | Layout(("attn_q", "attn_k", "attn_v"), cut=Cut(_projection_rows)),
            "mlp.gate_up_proj": "ffn_up",
        }
    ),
)

ARCHITECTURES = (PHI2, PHI3)
