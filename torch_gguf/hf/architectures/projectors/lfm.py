"""Liquid's towers: the SigLIP 2 of LFM2-VL, and LFM3-VL's own, of convolutions and attention."""

import math
from dataclasses import replace

from torch import Tensor

from torch_gguf.hf.architectures.keys import Fixed, Idle, Key, Revealed, Setting
from torch_gguf.hf.architectures.projectors import common, qwen, siglip
from torch_gguf.hf.architectures.projectors.common import size_of
from torch_gguf.hf.architectures.projectors.table import Preprocessing, Projector, Recorded, Within
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Layout, Table, in_layers, stored_as
from torch_gguf.hf.architectures.transforms import UNPACKED, Config, Recoded

_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_RESIZING = "vision.image_resize_algo"


class _LastLayers(Setting):
    """Drops the tower's layers after the one that the model reads, which early files hold but do not count."""

    def read(self, file: Contents, config: Config) -> None:
        layers = file.by_layer("v.blk").items()
        file.take([name for layer, names in layers if layer >= config.num_hidden_layers for name in names])
        config.vision_use_head = False


def _lfm2_modules(config: Config) -> Table:
    adapter = {"layer_norm": "mm.input_norm", "linear_1": "mm.1", "linear_2": "mm.2"}
    return {
        **siglip.tower("model.vision_tower"),
        "model.vision_tower.embeddings.patch_embedding.weight": stored_as("v.patch_embd.weight", common.AS_CONVOLUTION),
        "model.vision_tower.embeddings.patch_embedding.bias": "v.patch_embd.bias",
        **{f"model.multi_modal_projector.{name}": stem for name, stem in adapter.items()},
    }


def _tiles(name: str, default: int) -> Recorded:
    """Describes a limit on the number of tiles. A file turns image splitting off by setting it to one."""
    return Recorded(f"vision.preproc_{name}", default, is_one=lambda images: images.get("do_image_splitting") is False)


LFM2_VL = Projector(
    {"vision": "lfm2"},
    "Lfm2VlForConditionalGeneration",
    ("lfm2",),
    (
        Within(
            "vision_config",
            *common.vision_tower(),
            _LastLayers(),
            common.TANH_GELU,
            Key(common.EPSILON, "layer_norm_eps", float, 1e-6),
            Idle(common.IMAGE_SIZE.name, 256),
            Revealed(num_patches=size_of("v.position_embd.weight")),
            Fixed(num_channels=3),
        ),
        Key(common.SCALE_FACTOR, "downsample_factor", default=2),
        Revealed(projector_hidden_size=size_of("mm.1.weight"), projector_use_layernorm="mm.input_norm.weight"),
        Fixed(projector_hidden_act="gelu", projector_bias=True),
    ),
    _lfm2_modules,
    {"image_token": "<image>", "image_start_token": "<|image_start|>", "image_end_token": "<|image_end|>"},
    Preprocessing(
        "Lfm2VlProcessor",
        "Lfm2VlImageProcessor",
        common.HALVES,
        recorded={
            "resample": Recorded(_RESIZING, 2, _FILTERS),
            "min_tiles": _tiles("min_tiles", 2),
            "max_tiles": _tiles("max_tiles", 10),
            "tile_size": Recorded("vision.preproc_tile_size", 512),
            "max_pixels_tolerance": Recorded("vision.preproc_max_pixels_tolerance", 2.0),
        },
        for_images=lambda c: {
            "encoder_patch_size": c.vision_config.patch_size,
            "downsample_factor": c.downsample_factor,
        },
    ),
    adjust=siglip.drop_pooling_head,
)


def _layer_types(file: Contents, config: Config) -> list[str]:
    layers = range(config.num_hidden_layers)
    return ["conv" if f"v.blk.{layer}.conv2d_spatial.weight" in file.tensors else "full_attention" for layer in layers]


def _as_frames(weight: Tensor, config: Config) -> Tensor:
    side = math.isqrt(weight.shape[1] // 6)
    return weight.view(-1, 3, 2, side, side)


_LFM3_LAYER: Table = {
    "operator_norm": "ln1",
    "ffn_norm": "ln2",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "conv.in_proj": "conv2d_in_proj",
    "conv.spatial_conv": stored_as("conv2d_spatial", UNPACKED),
    "conv.out_proj": "conv2d_out_proj",
    **{f"feed_forward.{name}": f"ffn_{part}" for name, part in [("w1", "gate"), ("w3", "up"), ("w2", "down")]},
}
_FRAMES = Recoded(lambda stored: stored.flatten(1), _as_frames)
_LFM3_MODULES = {
    "vision_tower.patch_embed.weight": Layout(qwen.FRAME_KERNELS, (_FRAMES,), qwen.Frames(dim=2)),
    "vision_tower.embedding_norm": "v.embedding_norm",
    **in_layers(_LFM3_LAYER, "vision_tower.layers", "v.blk"),
    "multi_modal_projector.layer_norm": "mm.input_norm",
    "multi_modal_projector.linear_1": "mm.0",
    "multi_modal_projector.linear_2": "mm.2",
}
_LEAST_PIXELS, _MOST_PIXELS = 64 * 32**2, 4096 * 32**2  # for a model that is saved without its processor

LFM3_VL = Projector(
    {"vision": "lfm3vl"},
    "Lfm3VlForConditionalGeneration",
    ("lfm3",),
    (
        Within(
            "vision_config",
            *common.vision_tower(),
            common.RopeBase(1e6),
            Key("vision.attention.head_count_kv", "num_key_value_heads"),
            Key(common.EPSILON, "norm_eps", float),
            Key("vision.spatial_merge_size", "spatial_merge_size"),
            Idle(common.IMAGE_SIZE.name, 512),
            Idle("use_silu", True),
            Revealed(layer_types=_layer_types),
            Fixed(in_channels=3, temporal_patch_size=2, conv_kernel_size=3, spatial_merge_size=2),
        ),
        Idle("vision.projector_type", "lfm3vl"),
        Idle("vision.image_min_pixels", _LEAST_PIXELS),
        Idle("vision.image_max_pixels", _MOST_PIXELS),
        Revealed(projector_hidden_size=size_of("mm.0.weight")),
        Fixed(projector_hidden_act="gelu", projector_bias=True),
    ),
    lambda config: {f"model.{name}": entry for name, entry in _LFM3_MODULES.items()},
    qwen.QWEN3_VL.tokens,
    replace(
        qwen.QWEN3_VL.preprocessing,
        processor="Lfm3VlProcessor",
        limits=qwen.pixel_limits(_LEAST_PIXELS, _MOST_PIXELS),
        recorded={"resample": Recorded(_RESIZING, 3, {number: _FILTERS[number] for number in (2, 3)})},
    ),
    placeholders=("video_token",),
    since="5.27",
)

PROJECTORS = (LFM2_VL, LFM3_VL)
