"""The Swiss AI Initiative's Apertus, whose MLP has a learned activation and no gate."""

from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.common import decoder
from torch_gguf.hf.architectures.keys import Fixed
from torch_gguf.hf.architectures.rotary import Rope
from torch_gguf.hf.architectures.table import Architecture

_XIELU = ("alpha_p", "alpha_n", "beta", "eps")

APERTUS = Architecture(
    "apertus",
    "ApertusForCausalLM",
    (
        *common.DENSE_DECODER,
        Rope(),
        Fixed(hidden_act="xielu"),
    ),
    decoder(
        {"attention_layernorm": "attn_norm", "feedforward_layernorm": "ffn_norm"},
        {f"mlp.act_fn.{name}": f"xielu_{name}" for name in _XIELU},
    ),
    listed={f"blk.{{}}.xielu_{name}": f"xielu.{name}" for name in _XIELU},
)

ARCHITECTURES = (APERTUS,)
