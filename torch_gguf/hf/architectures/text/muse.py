"""Muse Glimmer, which has gated attention, and RoPE only in the layers with a window."""

import torch

from torch_gguf.checkpoint.matching import refuse_unmatched
from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.common import decoder
from torch_gguf.hf.architectures.heads import SLIDING
from torch_gguf.hf.architectures.keys import Draft, Fixed, Key
from torch_gguf.hf.architectures.rotary import Rope
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.architectures.text import llama
from torch_gguf.hf.architectures.transforms import Config

_QUERY_NORM, _KEY_NORM = "blk.{}.attn_q_norm.weight", "blk.{}.attn_k_norm.weight"


class _ScaleAsNorms:
    """The scale of the queries, which a file holds as the weights of Q and K norms that have none in the class."""

    def read(self, file: Contents, config: Config) -> None:
        found = []
        for pattern in (_QUERY_NORM, _KEY_NORM):
            names = [pattern.format(layer) for layer in range(config.num_hidden_layers)]
            norms = file.take(names)
            refuse_unmatched([name for name in names if name not in norms], [])
            values = torch.cat([norm.float().flatten() for norm in norms.values()])
            if values.unique().numel() != 1 or not values.isfinite().all():
                raise GGUFError(f"the tensors {pattern.format('N')!r} must hold one finite value throughout")
            found.append(values[0].item())
        config.qk_scale_factor = float(f"{found[0] * found[1]:.7g}")  # 3.87 rather than 3.869999885559082

    def write(self, config: Config, file: Draft) -> None:
        for layer in range(config.num_hidden_layers):
            file.tensors[_QUERY_NORM.format(layer)] = torch.full((config.head_dim,), float(config.qk_scale_factor))
            file.tensors[_KEY_NORM.format(layer)] = torch.ones(config.head_dim)


def _bases(config: Config) -> list[float]:
    return [config.rope_parameters["rope_theta"] if kind == SLIDING else 0 for kind in config.layer_types]


_NAMES = decoder(llama.PAIRED_ATTENTION, common.SANDWICH_NORMS, {"self_attn.gate_proj": "attn_gate"})

MUSE_GLIMMER = Architecture(
    "muse-glimmer",
    "MuseGlimmerForConditionalGeneration",  # There is no class with a head for text alone.
    (
        *common.DENSE_DECODER,
        *common.windows(4),
        Rope(),
        _ScaleAsNorms(),
        Key("logit_scale", "output_multiplier", float),
        Key("final_logit_softcapping", "final_logit_softcapping", float),
        Fixed(hidden_activation="silu", post_norm_eps=1e-8, layer_rope_theta=_bases),
    ),
    common.beside_towers(common.with_shifted_norms(_NAMES) | {"model.norm": "output_norm"}),
    other_configs={
        "vision_config": {"num_hidden_layers": 0, "hidden_size": 32, "num_attention_heads": 1},
        "out_hidden_size": 32,
        "projector_hidden_size": 32,
    },
    adjust=common.text_alone("vision_tower", "vision_adapter", "vision_projection"),
    spare=(_QUERY_NORM, _KEY_NORM),
)

ARCHITECTURES = (MUSE_GLIMMER,)
