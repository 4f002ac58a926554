"""Baidu's ERNIE 4.5, with and without experts."""

from torch_gguf.hf.architectures import common, routing
from torch_gguf.hf.architectures.common import decoder
from torch_gguf.hf.architectures.keys import Fixed, Key, Revealed
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.architectures.text import llama

_SETTINGS = (*llama.SETTINGS, Revealed(use_bias="blk.{}.attn_q.bias"))

ERNIE = Architecture("ernie4_5", "Ernie4_5ForCausalLM", _SETTINGS, decoder())

ERNIE_MOE = Architecture(
    "ernie4_5-moe",
    "Ernie4_5_MoeForCausalLM",
    (
        *_SETTINGS,
        *common.expert_counts("moe_num_experts", "moe_k"),
        routing.EXPERT_WIDTH,
        routing.SharedExperts("moe_num_shared_experts"),
        routing.ALWAYS_NORMALIZED,
        Key(routing.DENSE_COUNT, "moe_layer_start_index", default=0),
        Key("interleave_moe_layer_step", "moe_layer_interval"),
        Fixed(moe_layer_end_index=lambda c: c.num_hidden_layers - 1),
    ),
    decoder(routing.MIXTURE, {"mlp.gate.moe_statics.e_score_correction_bias": "exp_probs_b.bias"}),
)

ARCHITECTURES = (ERNIE, ERNIE_MOE)
