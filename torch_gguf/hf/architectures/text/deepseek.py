"""DeepSeek V2 and V3, and the families that took V3's router: GLM-4.5, Ling 2.0 and dots.llm1."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_gguf.hf.architectures import common, routing
from torch_gguf.hf.architectures.common import decoder, expert_counts
from torch_gguf.hf.architectures.keys import Draft, Fixed, Idle, Implied, Key, Revealed
from torch_gguf.hf.architectures.rotary import Rope
from torch_gguf.hf.architectures.routing import GATING, MIXTURE, SIGMOID, SOFTMAX
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, Layout, only_from_files, stored_as
from torch_gguf.hf.architectures.transforms import Config, Cut, Reordered, ungrouped

# Older converters left the groups of experts out. By layers and experts: the groups, and those that a token uses.
_UNRECORDED_GROUPS = {(60, 160): (8, 3), (61, 256): (8, 4)}


def _groups(config: Config) -> tuple[int, int]:
    return _UNRECORDED_GROUPS.get((config.num_hidden_layers, config.n_routed_experts), (1, 1))


ROUTING = (
    *expert_counts("n_routed_experts"),
    routing.EXPERT_WIDTH,
    Key("expert_shared_count", "n_shared_experts", default=0),
    Key(routing.DENSE_COUNT, "first_k_dense_replace", default=0),
    routing.routed_scale(),
    *routing.expert_groups(lambda c: _groups(c)[0], lambda c: _groups(c)[1]),
)
SIGMOID_ROUTING = (*ROUTING, routing.BY_SIGMOID, routing.MAYBE_NORMALIZED)


class LatentHeads:
    """The sizes of multi-head latent attention.

    Newer files describe attention as llama.cpp runs it, over one latent head, and add keys for the real heads.
    """

    def read(self, file: Contents, config: Config) -> None:
        config.qk_rope_head_dim = file.get("rope.dimension_count", int)
        config.num_key_value_heads = config.num_attention_heads
        suffix = "_mla" if file.optional("attention.key_length_mla", int) else ""
        config.qk_nope_head_dim = file.positive(f"attention.key_length{suffix}", int) - config.qk_rope_head_dim
        config.v_head_dim = file.positive(f"attention.value_length{suffix}", int)
        for key, value in (self._latent(config) if suffix else {"head_count_kv": config.num_key_value_heads}).items():
            file.require(f"attention.{key}", value)

    def write(self, config: Config, file: Draft) -> None:
        real = {
            "key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "value_length_mla": config.v_head_dim,
        }
        file.keys.update({f"attention.{key}": value for key, value in (self._latent(config) | real).items()})
        file.keys.setdefault("attention.q_lora_rank", 0)  # llama.cpp wants it, except at V2-Lite's depth.

    def _latent(self, config: Config) -> dict[str, int]:
        rank = config.kv_lora_rank
        return {"head_count_kv": 1, "key_length": rank + config.qk_rope_head_dim, "value_length": rank}


class RopeThatScalesScores(Rope):
    """DeepSeek's RoPE.

    This YaRN leaves the rotation's length alone, and scales the scores of the whole head instead.
    """

    _MULTIPLIER = "rope.scaling.yarn_log_multiplier"

    def read_own(self, file: Contents, parameters: dict[str, Any]) -> dict[str, Any]:
        scale = round(10 * file.get(self._MULTIPLIER, float, 0.0), 6)
        is_yarn = parameters["rope_type"] == "yarn"
        return parameters | ({"mscale": scale, "mscale_all_dim": scale} if scale and is_yarn else {})

    def write_own(self, parameters: dict[str, Any], file: Draft) -> dict[str, Any]:
        scale = parameters.get("mscale_all_dim")
        if not scale or parameters.get("mscale") != scale:
            return parameters
        file.keys[self._MULTIPLIER] = scale / 10
        return parameters | {"mscale_all_dim": None}


class _KeysAndValues(Cut):
    """Joins the key and value projections of latent attention, which a file holds apart.

    They are `[heads, rank, key size]` and `[heads, value size, rank]`: the keys are transposed, head by head.
    """

    def runs(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        keys, values = tensors
        return keys.transpose(0, 1).flatten(1).T, values.flatten(0, 1)  # side by side, the heads are still whole blocks

    def restore(self, index: int, shape: torch.Size, run: Tensor) -> Tensor:
        return run.view(shape) if index else run.T.unflatten(1, (shape[0], -1)).transpose(0, 1)

    def to_file(self, tensor: Tensor, config: Config) -> Sequence[Tensor]:
        heads = config.num_attention_heads
        keys, values = tensor.split([heads * config.qk_nope_head_dim, heads * config.v_head_dim])
        return keys.unflatten(0, (heads, -1)).mT, values.unflatten(0, (heads, -1))


LATENT_RANKS = (
    Key("attention.q_lora_rank", "q_lora_rank", default=None),
    Key("attention.kv_lora_rank", "kv_lora_rank"),
)
UNROTATED = (
    *common.TRUNK,
    *common.SWIGLU,
    *LATENT_RANKS,
    LatentHeads(),
    Revealed(attention_bias="blk.{}.attn_output.bias"),
)
_LATENT_ATTENTION = (*UNROTATED, RopeThatScalesScores(size=lambda c: c.qk_rope_head_dim))
_BY_HEAD = Reordered(lambda rows, c: ungrouped(rows, c.num_attention_heads, [c.qk_nope_head_dim, c.v_head_dim]))

DEEPSEEK_V2 = Architecture(
    "deepseek2",
    "DeepseekV2ForCausalLM",
    (
        *_LATENT_ATTENTION,
        *ROUTING,
        Implied(GATING, SOFTMAX),
        Implied("expert_weights_norm", False),
        Revealed(topk_method=lambda file, c: "group_limited_greedy" if c.n_group > 1 else "greedy"),
    ),
    decoder(
        MIXTURE,
        {
            "self_attn.q_a_proj": "attn_q_a",
            "self_attn.q_a_layernorm": "attn_q_a_norm",
            "self_attn.q_b_proj": "attn_q_b",
            "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
            "self_attn.kv_a_layernorm": "attn_kv_a_norm",
            "self_attn.kv_b_proj": Layout(("attn_k_b", "attn_v_b"), (_BY_HEAD,), _KeysAndValues())
            | stored_as("attn_kv_b"),
        },
    ),
    spare=("blk.{}.attn_kv_b.weight",),  # some files hold both forms
    unadapted=("attn_q", "attn_q_a", "attn_q_b", "attn_kv_a_mqa", "attn_kv_b", "attn_k_b", "attn_v_b", "output"),
)

DEEPSEEK_V3 = replace(
    DEEPSEEK_V2,
    model_class="DeepseekV3ForCausalLM",
    settings=(*_LATENT_ATTENTION, *SIGMOID_ROUTING, Fixed(rope_interleave=True)),
    applies=lambda file: file.optional(GATING, int) == SIGMOID or file.has("blk.{}.exp_probs_b.bias"),
)

GLM4_MOE = Architecture(
    "glm4moe",
    "Glm4MoeForCausalLM",
    (
        *common.DECODER,
        *common.SWIGLU,
        Rope(partial=True),
        *SIGMOID_ROUTING,
        common.ATTENTION_BIAS,
        Revealed(use_qk_norm="blk.{}.attn_q_norm.weight"),
    ),
    decoder(MIXTURE, common.POST_ATTENTION_NORM),
    model_type="sarvam_moe",
)

# inclusionAI's Ling 2.0 and Sarvam compute as GLM-4.5 does. Their files fuse Q, K and V.
BAILING_MOE2 = replace(
    GLM4_MOE,
    name="bailingmoe2",
    settings=(*GLM4_MOE.settings, Idle(routing.SHARED_WIDTH.name)),
    modules=decoder(MIXTURE),
    suits=only_from_files,
    model_type=None,
)

DOTS1 = Architecture(
    "dots1",
    "Dots1ForCausalLM",
    (
        *common.DECODER,
        *common.SWIGLU,
        Rope(),
        *SIGMOID_ROUTING,
        common.ATTENTION_BIAS,
        Fixed(layer_types=lambda c: ["full_attention"] * c.num_hidden_layers),
        Revealed(sliding_window=lambda file, c: None),
    ),
    decoder(MIXTURE),
)

ARCHITECTURES = (DEEPSEEK_V3, DEEPSEEK_V2, GLM4_MOE, BAILING_MOE2, DOTS1)
