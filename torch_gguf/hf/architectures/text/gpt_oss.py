"""gpt-oss, whose experts transformers keeps transposed, with their gate and up rows in turn."""

from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.keys import Fixed, Idle, Key
from torch_gguf.hf.architectures.rotary import Rope
from torch_gguf.hf.architectures.table import Architecture, Layout, stored_as
from torch_gguf.hf.architectures.transforms import TRANSPOSED, Cut, Reordered

_IN_TURN = Reordered(lambda rows, c: rows.view(-1, 2).T, dim=1)

GPT_OSS = Architecture(
    "gpt-oss",
    "GptOssForCausalLM",
    (
        *common.DECODER,
        common.RMS_EPSILON,
        common.ATTENTION_BIAS,
        *common.windows(2),
        *common.expert_counts("num_local_experts"),
        Key("expert_feed_forward_length", "intermediate_size"),
        Idle("feed_forward_length", lambda c: c.intermediate_size),
        Rope(yarn={"truncate": False}),
        Fixed(swiglu_limit=7.0, swiglu_alpha=1.702),
    ),
    common.decoder(
        common.POST_ATTENTION_NORM,
        {
            "self_attn.sinks": "attn_sinks.weight",
            "mlp.router": "ffn_gate_inp",
            "mlp.experts.gate_up_proj": Layout(
                ("ffn_gate_exps.weight", "ffn_up_exps.weight"), (_IN_TURN, TRANSPOSED), Cut(dim=1)
            ),
            "mlp.experts.gate_up_proj_bias": Layout(
                ("ffn_gate_exps.bias", "ffn_up_exps.bias"), (_IN_TURN,), Cut(dim=1)
            ),
            "mlp.experts.down_proj": stored_as("ffn_down_exps.weight", TRANSPOSED),
            "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
        },
    ),
    overflows_float16=True,
)

ARCHITECTURES = (GPT_OSS,)
