"""Falcon-H1, which runs attention and Mamba-2 side by side in every layer."""

from typing import Any

from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.common import decoder
from torch_gguf.hf.architectures.keys import Fixed, Revealed, Setting
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, Table, with_transform
from torch_gguf.hf.architectures.text import llama, recurrent
from torch_gguf.hf.architectures.transforms import Config, scaled

_MULTIPLIERS = ("embedding", "lm_head", "key", "attention_in", "attention_out", "ssm_in", "ssm_out")


class _FoldedMultipliers(Setting):
    """Sets the class's constant multipliers to one, since a file has them folded into its matrices."""

    def read(self, file: Contents, config: Config) -> None:
        for name in _MULTIPLIERS:
            setattr(config, f"{name}_multiplier", 1.0)
        config.mlp_multipliers, config.ssm_multipliers = [1.0] * 2, [1.0] * 5


def _scaled_weights(c: Config) -> Table:
    """Returns the table that folds the config's multipliers into the weights. A loaded model has none."""
    states = c.mamba_n_groups * c.mamba_d_state
    runs = zip(
        [c.mamba_n_heads * c.mamba_d_head] * 2 + [states] * 2 + [c.mamba_n_heads], c.ssm_multipliers, strict=True
    )
    by_row = [[c.ssm_in_multiplier * factor] for rows, factor in runs for _ in range(rows)]
    layer: dict[str, Any] = {
        "self_attn.q_proj": c.attention_in_multiplier,
        "self_attn.k_proj": c.attention_in_multiplier * c.key_multiplier,
        "self_attn.v_proj": c.attention_in_multiplier,
        "self_attn.o_proj": c.attention_out_multiplier,
        "mamba.in_proj": by_row if by_row.count([1]) < len(by_row) else 1,
        "mamba.out_proj": c.ssm_out_multiplier,
        "feed_forward.gate_proj": c.mlp_multipliers[0],
        "feed_forward.down_proj": c.mlp_multipliers[1],
    }
    factors = {f"model.layers.{{}}.{name}": factor for name, factor in layer.items()}
    factors["model.embed_tokens"] = c.embedding_multiplier
    if c.tie_word_embeddings:  # The head then has the embedding's multiplier, which the norm before it corrects.
        factors["model.final_layernorm"] = c.lm_head_multiplier / c.embedding_multiplier
    factors["lm_head"] = c.embedding_multiplier if c.tie_word_embeddings else c.lm_head_multiplier
    return {name: with_transform(_NAMES[name], scaled(factor)) for name, factor in factors.items() if factor != 1}


_NAMES = decoder(
    common.gated_mlp("feed_forward"),
    {f"mamba.{name}": entry for name, entry in recurrent.mamba2_mixer("mamba_n_groups").items()},
    {"pre_ff_layernorm.weight": "ffn_norm"},  # with no suffix
) | {"model.final_layernorm": "output_norm"}

FALCON_H1 = Architecture(
    "falcon-h1",
    "FalconH1ForCausalLM",
    (
        *llama.SETTINGS,
        *recurrent.MAMBA2_SIZES,
        _FoldedMultipliers(),
        Revealed(mamba_d_ssm=lambda file, c: c.mamba_n_heads * c.mamba_d_head, mamba_rms_norm="blk.{}.ssm_norm.weight"),
        Fixed(mamba_norm_before_gate=lambda c: not c.mamba_rms_norm and getattr(c, "mamba_norm_before_gate", False)),
        Fixed(attention_bias=False, mlp_bias=False, mamba_proj_bias=False, projectors_bias=False),
    ),
    _NAMES,
    modules_by_config=_scaled_weights,
    folds_multipliers=True,
    since="5.23",  # Older versions of the class decode to other logits than they give a prompt.
)

ARCHITECTURES = (FALCON_H1,)
