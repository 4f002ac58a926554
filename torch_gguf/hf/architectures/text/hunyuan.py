"""Tencent's Hunyuan, with and without experts, and Hy3."""

from typing import Any

from torch_gguf.hf.architectures import common, routing
from torch_gguf.hf.architectures.common import decoder
from torch_gguf.hf.architectures.keys import Draft, Implied
from torch_gguf.hf.architectures.rotary import Rope
from torch_gguf.hf.architectures.table import Architecture, stored_as
from torch_gguf.hf.architectures.text import llama


class _StretchedRope(Rope):
    """Writes "dynamic" RoPE with an `alpha` as plain RoPE with the larger base that it amounts to."""

    def write_own(self, parameters: dict[str, Any], file: Draft) -> dict[str, Any]:
        if parameters["rope_type"] != "dynamic" or not parameters.get("alpha"):
            return parameters
        size = file.keys["attention.key_length"]
        return {
            "rope_type": "default",
            "rope_theta": parameters["rope_theta"] * parameters["alpha"] ** (size / (size - 2)),
        }


_SETTINGS = (*common.DECODER, *common.SWIGLU, common.ATTENTION_BIAS, _StretchedRope())
_NORMS = {"self_attn.query_layernorm": "attn_q_norm", "self_attn.key_layernorm": "attn_k_norm"}

HUNYUAN = Architecture("hunyuan-dense", "HunYuanDenseV1ForCausalLM", _SETTINGS, decoder(_NORMS))

HUNYUAN_MOE = Architecture(
    "hunyuan-moe",
    "HunYuanMoEV1ForCausalLM",
    (
        *_SETTINGS,
        *common.expert_counts("num_experts", "moe_topk"),
        Implied(routing.EXPERT_WIDTH.name, lambda c: c.intermediate_size),
        Implied(routing.SHARED_WIDTH.name, lambda c: c.intermediate_size),
        routing.ONE_SHARED_EXPERT,
        routing.ALWAYS_NORMALIZED,
    ),
    decoder(_NORMS, common.gated_mlp("mlp.shared_mlp", "_shexp"), {"mlp.gate.wg": "ffn_gate_inp"}),
)

HY3 = Architecture(
    "hy_v3",
    "HYV3ForCausalLM",
    (
        *llama.LLAMA.settings,
        *common.expert_counts("num_experts"),
        routing.EXPERT_WIDTH,
        routing.MlpKinds(dense_first=False),
        routing.SharedExperts("num_shared_experts"),
        *routing.sigmoid_router(routing.ALWAYS_NORMALIZED, "router_scaling_factor"),
    ),
    decoder(routing.MIXTURE, {"mlp.e_score_correction_bias": stored_as("exp_probs_b") | stored_as("exp_probs_b.bias")}),
)

ARCHITECTURES = (HUNYUAN, HUNYUAN_MOE, HY3)
