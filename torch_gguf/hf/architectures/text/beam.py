"""Beam, which has RoPE in the layers with a window, and queries that grow with the position in the rest."""

from typing import Any

from torch_gguf.hf.architectures import common, routing
from torch_gguf.hf.architectures.heads import FULL, SLIDING
from torch_gguf.hf.architectures.keys import Draft, Implied, Key
from torch_gguf.hf.architectures.rotary import Rope
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture


class _RopeInWindows(Rope):
    def read_own(self, file: Contents, parameters: dict[str, Any]) -> dict[str, Any]:
        return {SLIDING: super().read_own(file, parameters), FULL: None}

    def write_own(self, parameters: dict[str, Any], file: Draft) -> dict[str, Any]:
        if parameters.get(FULL):
            raise ValueError("a beam file cannot express RoPE in the layers without a window")
        return parameters[SLIDING]


BEAM = Architecture(
    "beam",
    "BeamForCausalLM",
    (
        *common.DECODER,
        *common.SWIGLU,
        common.ATTENTION_BIAS,
        *common.windows(6),
        _RopeInWindows(),
        Implied("attention.temperature_scale", 0.1),
        Implied("attention.temperature_length", 2048),
        Key("final_logit_softcapping", "final_logit_softcapping", float, None),
        *common.expert_counts("num_experts"),
        *routing.expert_groups(),
        routing.EXPERT_WIDTH,
        routing.MlpKinds(),
        *routing.sigmoid_router(routing.MAYBE_NORMALIZED),
    ),
    common.decoder(
        routing.MIXTURE,
        common.SANDWICH_NORMS,
        {"self_attn.gate_proj": "attn_gate", "self_attn.gate_bias": "attn_gate.bias"},
    ),
    since="5.27",
)

ARCHITECTURES = (BEAM,)
