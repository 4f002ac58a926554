"""Gemma 4's tower for images, and the one for sound that its small models have too."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F

from torch_gguf.hf.architectures.common import gated_mlp
from torch_gguf.hf.architectures.keys import Draft, Fixed, Idle, Implied, Key, LayerCount, Revealed
from torch_gguf.hf.architectures.projectors import common
from torch_gguf.hf.architectures.projectors.common import size_of
from torch_gguf.hf.architectures.projectors.table import Preprocessing, Projector, Within
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Layout, Table, in_layers, stored_as
from torch_gguf.hf.architectures.transforms import DEPTHWISE_KERNEL, UNPACKED, Config, Recoded

_VISION = Within(
    "vision_config",
    *common.vision_tower(),
    common.RopeBase(100.0),
    common.Activation(common.TANH_GELU.flags, "hidden_activation"),
    Key(common.EPSILON, "rms_norm_eps", float, 1e-6),
    Key(common.SCALE_FACTOR, "pooling_kernel_size", default=3),
    Idle(common.IMAGE_SIZE.name, 224),
    Idle("vision.attention.head_dim", lambda c: c.head_dim),
    Idle("vision.attention.head_count_kv", lambda c: c.num_key_value_heads),
    Revealed(
        head_dim=size_of("v.blk.0.attn_q_norm.weight"),
        num_key_value_heads=lambda file, c: size_of("v.blk.0.attn_k.weight")(file, c) // c.head_dim,
        position_embedding_size=size_of("v.position_embd.weight", 1),
        use_clipped_linears="v.blk.{}.attn_q.input_max",
        standardize="v.std_scale",
    ),
)

_AUDIO = Within(
    "audio_config",
    LayerCount("audio.block_count", prefix="a.blk"),
    Key("audio.embedding_length", "hidden_size"),
    Key("audio.attention.head_count", "num_attention_heads"),
    Idle("audio.feed_forward_length", lambda c: 4 * c.hidden_size),
    Idle("audio.attention.layer_norm_epsilon", 1e-6),  # which the first converter wrote wrongly
    Idle("audio.conv_kernel_size"),
    Implied("audio.num_mel_bins", 128),
    Revealed(
        subsampling_conv_channels=lambda file, c: [size_of(f"a.conv1d.{i}.weight")(file, c) for i in range(2)],
        conv_kernel_size=size_of("a.blk.0.conv_dw.weight", -1),
        output_proj_dims=size_of("a.pre_encode.out.weight"),
        use_clipped_linears="a.blk.{}.attn_q.input_max",
    ),
    Fixed(hidden_act="silu", rms_norm_eps=1e-6, residual_weight=0.5, attention_logit_cap=50.0),
    Fixed(attention_chunk_size=12, attention_context_left=13, attention_context_right=0),
    sign="a.conv1d.0.weight",
)


class MediaInText:
    """Whether an image's tokens see each other. They do except in the small models, which have per-layer inputs.

    The key is ours, for a model that departs from that.
    """

    _KEY = "vision.bidirectional_in_text"

    def read(self, file: Contents, config: Config) -> None:
        is_bidirectional = file.get(self._KEY, bool, not config.hidden_size_per_layer_input)
        config.use_bidirectional_attention = "vision" if is_bidirectional else None
        config.pad_token_id = config.pad_token_id or 0  # which is looked up in their place

    def write(self, config: Config, file: Draft) -> None:
        file.keys[self._KEY] = config.use_bidirectional_attention == "vision"


_SOFTPLUS = Recoded(lambda stored: stored + (-(-stored).expm1()).log(), lambda weight, c: F.softplus(weight))
_BOUND = Recoded(lambda stored: stored.squeeze(), lambda bound, c: bound.nan_to_num().view(1))  # no bound is infinity


def _clipped(linears: Mapping[str, Any]) -> dict[str, str | Layout]:
    """Returns the table of linear layers that may have bounds to clip their input and output."""
    table: dict[str, str | Layout] = {f"{module}.linear": stem for module, stem in linears.items()}
    for bound in ("input_min", "input_max", "output_min", "output_max"):
        table |= {f"{module}.{bound}": stored_as(f"{stem}.{bound}", _BOUND) for module, stem in linears.items()}
    return table


def _half_step(path: str, suffix: str) -> Table:
    norms = {f"{path}.pre_layer_norm": f"ffn_norm{suffix}", f"{path}.post_layer_norm": f"ffn_post_norm{suffix}"}
    return norms | _clipped({f"{path}.ffw_layer_1": f"ffn_up{suffix}", f"{path}.ffw_layer_2": f"ffn_down{suffix}"})


_PROJECTIONS = {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"}
_VISION_LAYER = {
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    **_clipped({**_PROJECTIONS, "self_attn.o_proj": "attn_out", **gated_mlp("mlp")}),
}
_AUDIO_LAYER = {
    "norm_pre_attn": "attn_pre_norm",
    "norm_post_attn": "attn_post_norm",
    "norm_out": "ln2",
    "self_attn.relative_k_proj": "attn_k_rel",
    "self_attn.per_dim_scale": stored_as("per_dim_scale.weight", _SOFTPLUS),
    "lconv1d.pre_layer_norm": "conv_norm",  # The converter has these two the wrong way round, and llama.cpp follows it.
    "lconv1d.conv_norm": "norm_conv",
    "lconv1d.depthwise_conv1d": stored_as("conv_dw", DEPTHWISE_KERNEL),
    **_clipped({**_PROJECTIONS, "self_attn.post": "attn_out"}),
    **_clipped({"lconv1d.linear_start": "conv_pw1", "lconv1d.linear_end": "conv_pw2"}),
    **_half_step("feed_forward1", ""),
    **_half_step("feed_forward2", "_1"),
}
_SUBSAMPLING = "audio_tower.subsample_conv_projection"
_MODULES = {
    "vision_tower.patch_embedder.input_proj": stored_as("v.patch_embd", common.AS_CONVOLUTION),
    "vision_tower.patch_embedder.position_embedding_table": stored_as("v.position_embd.weight", UNPACKED),
    **in_layers(_VISION_LAYER, "vision_tower.encoder.layers", "v.blk"),
    "vision_tower.std_bias": "v.std_bias",
    "vision_tower.std_scale": "v.std_scale",
    "embed_vision.embedding_projection": "mm.input_projection",
    **{f"{_SUBSAMPLING}.layer{i}.conv": stored_as(f"a.conv1d.{i}", UNPACKED) for i in range(2)},
    **{f"{_SUBSAMPLING}.layer{i}.norm": f"a.conv1d.{i}.norm" for i in range(2)},
    f"{_SUBSAMPLING}.input_proj_linear": "a.input_projection",
    **in_layers(_AUDIO_LAYER, "audio_tower.layers", "a.blk"),
    "audio_tower.output_proj": "a.pre_encode.out",
    "embed_audio.embedding_projection": "mm.a.input_projection",
}


def _patches(config: Config) -> dict[str, Any]:
    return {name: getattr(config.vision_config, name) for name in ("patch_size", "pooling_kernel_size")}


GEMMA4 = Projector(
    {"vision": "gemma4v", "audio": "gemma4a"},
    "Gemma4ForConditionalGeneration",
    ("gemma4",),
    (_VISION, _AUDIO, Within("text_config", MediaInText())),
    lambda config: {f"model.{name}": entry for name, entry in _MODULES.items()},
    {
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "image_token": "<|image|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
        "audio_token": "<|audio|>",
        "video_token": "<|video|>",
    },
    Preprocessing(
        "Gemma4Processor",
        "Gemma4ImageProcessor",
        ([0.0] * 3, [1.0] * 3),
        for_images=_patches,
        video_processor="Gemma4VideoProcessor",
        for_videos=_patches,
        feature_extractor="Gemma4AudioFeatureExtractor",
    ),
    placeholders=("image_token", "audio_token", "video_token"),
    suits=lambda config: config.vision_config is not None,
)

PROJECTORS = (GEMMA4,)
