"""Arcee's AFM, and its Trinity models, which have experts."""

from dataclasses import replace

from torch_gguf.hf.architectures import common, routing
from torch_gguf.hf.architectures.common import decoder
from torch_gguf.hf.architectures.keys import Fixed, Key
from torch_gguf.hf.architectures.rotary import Rope
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.architectures.text import llama

AFM = replace(
    llama.LLAMA,
    name="arcee",
    model_class="ArceeForCausalLM",
    settings=(
        *common.DENSE_DECODER,
        common.MLP_BIAS,
        Rope(),
        Fixed(hidden_act="relu2"),
    ),
)

TRINITY = Architecture(
    "afmoe",
    "AfmoeForCausalLM",
    (
        *llama.SETTINGS,
        common.ATTENTION_BIAS,
        *common.windows(4),
        *common.expert_counts("num_experts"),
        Key(routing.DENSE_COUNT, "num_dense_layers", default=0),
        routing.EXPERT_WIDTH,
        routing.SharedExperts("num_shared_experts"),
        *routing.sigmoid_router(routing.ALWAYS_NORMALIZED, "route_scale"),
        Fixed(mup_enabled=True),
    ),
    decoder(
        routing.MIXTURE,
        common.POST_ATTENTION_NORM,
        {
            "self_attn.gate_proj": "attn_gate",
            "pre_mlp_layernorm": "ffn_norm",
            "post_mlp_layernorm": "post_ffw_norm",
            "mlp.router.gate": "ffn_gate_inp",
            "mlp.expert_bias": "exp_probs_b.bias",
        },
    ),
)

ARCHITECTURES = (AFM, TRINITY)
