"""Families that took DeepSeek's latent attention but not its router: Mistral Small 4, Youtu and MiniCPM3."""

from dataclasses import replace
from typing import Any

from torch_gguf.hf.architectures import common, routing
from torch_gguf.hf.architectures.keys import Draft, Fixed, Idle, Implied
from torch_gguf.hf.architectures.rotary import Rope
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, in_layers, only_from_files
from torch_gguf.hf.architectures.text import deepseek
from torch_gguf.hf.architectures.transforms import Config

_GROWTH, _PERIOD = "attention.temperature_scale", "attention.temperature_length"


class _RopeWithGrowingQueries(deepseek.RopeThatScalesScores):
    """Adds Llama 4's attention temperature, which grows each time that the original context has passed."""

    _BETA, _ORIGINAL = "llama_4_scaling_beta", "original_max_position_embeddings"

    def read_own(self, file: Contents, parameters: dict[str, Any]) -> dict[str, Any]:
        period = parameters.get(self._ORIGINAL) or file.positive(_PERIOD, int, file.get("context_length", int))
        file.require(_PERIOD, period)
        beta = file.get(_GROWTH, float, 0.1)  # the released model's, which llama.cpp's converter leaves out
        return super().read_own(file, parameters) | {self._BETA: beta, self._ORIGINAL: period}

    def write_own(self, parameters: dict[str, Any], file: Draft) -> dict[str, Any]:
        file.keys.update({_GROWTH: float(parameters[self._BETA]), _PERIOD: parameters[self._ORIGINAL]})
        # The class measures the rotated part against the whole head, and a file gives its size.
        return super().write_own(parameters, file) | {"partial_rotary_factor": 1}


MISTRAL4 = replace(
    deepseek.DEEPSEEK_V2,
    name="mistral4",
    model_class="Mistral4ForCausalLM",
    settings=(
        *deepseek.UNROTATED,
        _RopeWithGrowingQueries(size=lambda c: c.qk_rope_head_dim),
        *deepseek.ROUTING,
        routing.MAYBE_NORMALIZED,
        Implied(routing.GATING, routing.SOFTMAX),
        Fixed(rope_interleave=True),
    ),
    overflows_float16=True,
)

# From Mistral's own format, the converter writes such a model under DeepSeek's name.
MISTRAL4_AS_DEEPSEEK = replace(
    MISTRAL4,
    name="deepseek2",
    applies=lambda file: _GROWTH in file and not deepseek.DEEPSEEK_V3.applies(file),
    suits=only_from_files,
)


YOUTU = replace(
    deepseek.DEEPSEEK_V2,
    model_class="YoutuForCausalLM",
    settings=(
        *deepseek.UNROTATED,
        deepseek.RopeThatScalesScores(size=lambda c: c.qk_rope_head_dim),
        Fixed(rope_interleave=True),
        # llama.cpp wants these even without experts.
        Idle(routing.DENSE_COUNT, lambda c: c.num_hidden_layers),
        Idle(routing.EXPERT_WIDTH.name, lambda c: c.intermediate_size),
        Idle("expert_shared_count", 0),
    ),
    applies=lambda file: not file.optional("expert_count", int) and not file.has("blk.{}.ffn_gate_inp.weight"),
)


class _WholeHeads:
    """The sizes of latent attention, in a file that describes it as plain attention."""

    def read(self, file: Contents, config: Config) -> None:
        config.qk_rope_head_dim = file.positive("rope.dimension_count", int)
        config.qk_nope_head_dim = file.positive("attention.key_length", int) - config.qk_rope_head_dim
        config.v_head_dim = file.positive(
            "attention.value_length", int, config.hidden_size // config.num_attention_heads
        )

    def write(self, config: Config, file: Draft) -> None:
        file.keys["attention.key_length"] = config.qk_nope_head_dim + config.qk_rope_head_dim
        file.keys["attention.value_length"] = config.v_head_dim


MINICPM3 = Architecture(
    "minicpm3",
    "MiniCPM3ForCausalLM",
    (
        *common.TRUNK,
        common.KV_HEADS,
        *common.SWIGLU,
        *deepseek.LATENT_RANKS,
        _WholeHeads(),
        Rope(size=lambda c: c.qk_rope_head_dim),
        Fixed(scale_emb=12, scale_depth=1.4, dim_model_base=256, attention_bias=False, mlp_bias=False),
    ),
    {**deepseek.DEEPSEEK_V2.modules, **in_layers({"self_attn.kv_b_proj": "attn_kv_b"})},
    unadapted=("attn_q_a", "attn_q_b", "attn_kv_a_mqa", "attn_kv_b"),
)

ARCHITECTURES = (MISTRAL4_AS_DEEPSEEK, MISTRAL4, YOUTU, MINICPM3)
