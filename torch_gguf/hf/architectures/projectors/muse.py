"""Muse Glimmer's tower."""

import math
from typing import Any

from torch import Tensor

from torch_gguf.hf.architectures.keys import Fixed, Idle, Key, Revealed
from torch_gguf.hf.architectures.projectors import common
from torch_gguf.hf.architectures.projectors.common import size_of
from torch_gguf.hf.architectures.projectors.table import Preprocessing, Projector, Within
from torch_gguf.hf.architectures.table import Table, in_layers, stored_as
from torch_gguf.hf.architectures.transforms import Config, Recoded, Reordered


def _layer_types(config: Config) -> list[str]:
    layers = config.num_hidden_layers
    return ["window_attention" if layer % 4 and layer < layers else "full_attention" for layer in range(1, layers + 1)]


def _summed_frames(weight: Tensor, config: Config) -> Tensor:
    side = math.isqrt(weight.shape[1] // 6)
    return weight.view(-1, 2, 3, side, side).sum(1)


# A patch spans two frames, which for an image are the same. So a file holds only the sum of their weights.
_FRAMES = Recoded(lambda stored: stored.flatten(1).repeat(1, 2) / 2, _summed_frames)


def _modules(config: Config) -> Table:
    paired = Reordered(lambda rows, c: rows.view(config.vision_config.num_attention_heads, 2, -1).mT)
    layer: Table = {
        "norm1": "ln1",
        "norm2": "ln2",
        **{f"attn.{part}_proj": stored_as(f"attn_{part}", paired) for part in "qk"},
        "attn.v_proj": "attn_v",
        "attn.proj": "attn_out",
        "mlp.fc1": "ffn_up",
        "mlp.fc2": "ffn_down",
    }
    table = {
        "vision_tower.patch_embedder.patch_embedding": stored_as("v.patch_embd", _FRAMES),
        "vision_tower.patch_embedder.position_embedding_table": common.POSITIONS,
        "vision_tower.ln_pre": "v.pre_ln",
        "vision_tower.ln_post": "v.post_ln",
        **in_layers(layer, "vision_tower.layers", "v.blk"),
        "vision_adapter.fc1": "mm.0",
        "vision_adapter.fc2": "mm.1",
        "vision_projection": "mm.2",
    }
    return {f"model.{name}": entry for name, entry in table.items()}


def _patches(config: Config) -> dict[str, Any]:
    return {name: getattr(config.vision_config, name) for name in ("patch_size", "merge_size")}


MUSE_GLIMMER = Projector(
    {"vision": "muse-glimmer"},
    "MuseGlimmerForConditionalGeneration",
    ("muse-glimmer",),
    (
        Within(
            "vision_config",
            *common.vision_tower(),
            common.RopeBase(10000.0),
            Key(common.EPSILON, "layer_norm_eps", float, 1e-5),
            Key("vision.spatial_merge_size", "merge_size", default=2),
            Revealed(pos_emb_height=lambda file, c: math.isqrt(size_of("v.position_embd.weight")(file, c))),
            Idle(common.IMAGE_SIZE.name, lambda c: c.pos_emb_height * c.patch_size * c.merge_size),
            Fixed(pos_emb_width=lambda c: c.pos_emb_height, layer_types=_layer_types),
            Fixed(hidden_act="gelu", patch_temporal=2),
        ),
        Idle("vision.projector_type", "muse-glimmer"),
        Revealed(out_hidden_size=size_of("mm.0.weight", 1), projector_hidden_size=size_of("mm.0.weight")),
        Fixed(projector_hidden_act="gelu"),
    ),
    _modules,
    {
        "image_token": "<|patch|>",
        "image_start_token": "<|image_start|>",
        "image_end_token": "<|image_end|>",
        "video_token": "<|video|>",
    },
    Preprocessing(
        "MuseGlimmerProcessor",
        "MuseGlimmerImageProcessor",
        common.HALVES,
        for_images=_patches,
        video_processor="MuseGlimmerVideoProcessor",
        for_videos=_patches,
    ),
    placeholders=("image_token", "video_token"),
    suits=lambda config: config.vision_config.num_hidden_layers > 0,  # A text model alone has a tower of no layers.
)

PROJECTORS = (MUSE_GLIMMER,)
