"""Moonshot's Kimi Linear: a delta network in most layers, and latent attention without RoPE in the rest."""

from dataclasses import dataclass

from torch_gguf.hf.architectures import common, heads, routing
from torch_gguf.hf.architectures.heads import FULL, RECURRENT
from torch_gguf.hf.architectures.keys import Draft, Fixed, Key
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, Layout, Table, in_layers, stored_as
from torch_gguf.hf.architectures.text import deepseek
from torch_gguf.hf.architectures.transforms import NEGATIVE_EXPONENTIAL, Config, Cut


@dataclass(frozen=True)
class DeltaOrLatent(deepseek.LatentHeads):
    """The layer types: a delta network where the file has no key-value head, and this `kind` elsewhere."""

    kind: str

    def read(self, file: Contents, config: Config) -> None:
        counts = file.per_layer(heads.KV_HEADS, config.num_hidden_layers)
        config.layer_types = [self.kind if count else RECURRENT for count in counts]
        file.skip("attention.value_length")  # llama.cpp caches no values, and Kimi's converter writes any size.
        super().read(file, config)

    def write(self, config: Config, file: Draft) -> None:
        super().write(config, file)
        file.keys[heads.KV_HEADS] = [int(kind != RECURRENT) for kind in config.layer_types]
        file.keys["attention.value_length"] = config.kv_lora_rank
        file.keys["rope.dimension_count"] = config.qk_rope_head_dim

    def _latent(self, config: Config) -> dict[str, int]:
        return {"key_length": super()._latent(config)["key_length"]}


DELTA_SIZES = (
    Key("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Key("kda.head_dim", "linear_head_dim"),
    Fixed(linear_num_heads=lambda c: c.num_attention_heads),
)
_THIRDS = Cut(lambda c: [c.linear_num_heads * c.linear_head_dim] * 3)
DELTA_ATTENTION: Table = {
    "self_attn.conv1d": Layout(tuple(f"ssm_conv1d_{part}" for part in "qkv"), cut=_THIRDS),
    "self_attn.forget_gate.dt_bias": "ssm_dt.bias",
    "self_attn.forget_gate.A_log": stored_as("ssm_a", NEGATIVE_EXPONENTIAL),
    "self_attn.forget_gate.f_a_proj": "ssm_f_a",
    "self_attn.forget_gate.f_b_proj": "ssm_f_b",
    "self_attn.b_proj": "ssm_beta",
    "self_attn.g_a_proj": "ssm_g_a",
    "self_attn.g_b_proj": "ssm_g_b",
    "self_attn.o_norm": "ssm_norm",
}

KIMI_LINEAR = Architecture(
    "kimi-linear",
    "KimiLinearForCausalLM",
    (
        *common.TRUNK,
        *common.SWIGLU,
        *deepseek.LATENT_RANKS,
        DeltaOrLatent(FULL),
        *DELTA_SIZES,
        *common.expert_counts("num_local_experts"),
        *common.normalized_routing(True),
        *routing.expert_groups(),
        routing.EXPERT_WIDTH,
        routing.MlpKinds(),
        routing.SharedExperts("n_shared_experts"),
        routing.BY_SIGMOID,
        routing.routed_scale(),
        Fixed(attention_bias=False),
    ),
    {**deepseek.DEEPSEEK_V2.modules, **in_layers(DELTA_ATTENTION)},
    spare=deepseek.DEEPSEEK_V2.spare,
    unadapted=(
        *deepseek.DEEPSEEK_V2.unadapted,
        *(f"attn_{part}" for part in ("k", "v", "output")),
        *(f"ssm_{part}" for part in ("f_a", "f_b", "g_a", "g_b", "beta")),
    ),
)

ARCHITECTURES = (KIMI_LINEAR,)
