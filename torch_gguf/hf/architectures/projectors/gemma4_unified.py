"""Gemma 4's unified models, which have no towers: patches and sound go almost straight into the text model."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from torch_gguf.hf.architectures.keys import Fixed, Idle, Key, Revealed
from torch_gguf.hf.architectures.projectors import common
from torch_gguf.hf.architectures.projectors.common import size_of
from torch_gguf.hf.architectures.projectors.gemma4 import GEMMA4, MediaInText
from torch_gguf.hf.architectures.projectors.table import Within
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Table, stored_as
from torch_gguf.hf.architectures.transforms import Config, Recoded, Reordered

_NO_LAYERS = ("block_count", "feed_forward_length", "attention.head_count")  # which llama.cpp wants all the same
_SAMPLES_PER_TOKEN = 640


def _patches_per_side(file: Contents, config: Config) -> int:
    return math.isqrt(size_of("v.patch_norm.1.weight")(file, config) // 3) // config.patch_size


_VISION = Within(
    "vision_config",
    Key("vision.embedding_length", "mm_embed_dim"),
    Key("vision.patch_size", "patch_size"),
    Key(common.EPSILON, "rms_norm_eps", float, 1e-6),
    Idle(common.SCALE_FACTOR, lambda c: c.pooling_kernel_size),
    Idle(common.IMAGE_SIZE.name, 224),
    Idle("use_gelu", True),
    *(Idle(f"vision.{key}", 0) for key in _NO_LAYERS),
    Revealed(pooling_kernel_size=_patches_per_side, mm_posemb_size=size_of("v.position_embd.weight", 1)),
    Fixed(output_proj_dims=lambda c: c.mm_embed_dim),
)

_AUDIO = Within(
    "audio_config",
    Idle("audio.embedding_length", _SAMPLES_PER_TOKEN),
    Idle("audio.num_mel_bins", 128),
    Idle("audio.attention.layer_norm_epsilon", 1e-6),
    *(Idle(f"audio.{key}", 0) for key in _NO_LAYERS),
    Fixed(audio_embed_dim=_SAMPLES_PER_TOKEN, rms_norm_eps=1e-6),
    sign="mm.a.input_projection.weight",
)


def _by_color(values: Tensor, config: Config) -> Tensor:
    """Reorders a patch's values by color, as a file has them. transformers has them by pixel."""
    return values.view(-1, 3).T


_BY_AXIS = Recoded(lambda stored: stored.transpose(0, 1), lambda table, c: table.transpose(0, 1))
_MODULES: Table = {
    "embed_vision.patch_ln1": stored_as("v.patch_norm.1", Reordered(_by_color)),
    "embed_vision.patch_dense": stored_as("v.patch_embd", Reordered(_by_color, dim=1)),
    "embed_vision.patch_ln2": "v.patch_norm.2",
    "embed_vision.pos_embedding": stored_as("v.position_embd.weight", _BY_AXIS),
    "embed_vision.pos_norm": "v.patch_norm.3",
    "embed_vision.multimodal_embedder.embedding_projection": "mm.input_projection",
    "embed_audio.embedding_projection": "mm.a.input_projection",
}


def _as_unified(text: Config) -> dict[str, Any]:
    """Converts a Gemma 4 text config to that of the unified class, which has no experts or per-layer inputs."""
    if text.hidden_size_per_layer_input or text.enable_moe_block:
        raise ValueError("this projector is of another model, which has neither experts nor per-layer inputs")
    return {name: value for name, value in text.to_dict().items() if name not in ("model_type", "architectures")}


GEMMA4_UNIFIED = replace(
    GEMMA4,
    types={"vision": "gemma4uv", "audio": "gemma4ua"},
    model_class="Gemma4UnifiedForConditionalGeneration",
    settings=(_VISION, _AUDIO, Within("text_config", MediaInText())),
    modules=lambda config: {f"model.{name}": entry for name, entry in _MODULES.items()},
    text_config=_as_unified,
    preprocessing=replace(
        GEMMA4.preprocessing,
        processor="Gemma4UnifiedProcessor",
        image_processor="Gemma4UnifiedImageProcessor",
        video_processor="Gemma4UnifiedVideoProcessor",
        feature_extractor="Gemma4UnifiedAudioFeatureExtractor",
    ),
)

PROJECTORS = (GEMMA4_UNIFIED,)
