"""The towers of Qwen2.5-VL, and of Qwen3-VL, Qwen3.5 and Qwen4."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from torch_gguf.hf.architectures.common import gated_mlp
from torch_gguf.hf.architectures.keys import Draft, Fixed, Idle, Key, Revealed, Setting
from torch_gguf.hf.architectures.projectors import common
from torch_gguf.hf.architectures.projectors.table import Preprocessing, Projector, Within
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Layout, Table, in_layers
from torch_gguf.hf.architectures.text.qwen4 import IMAGE_TOKEN_KEY
from torch_gguf.hf.architectures.transforms import UNPACKED, Config, Cut

FRAME_KERNELS = "v.patch_embd.weight", "v.patch_embd.weight.1"
_TOWER: tuple[Setting, ...] = (
    *common.vision_tower("depth", "num_heads"),
    common.RopeBase(10000.0),
    Key("vision.spatial_merge_size", "spatial_merge_size", default=2),
    Idle(common.EPSILON, 1e-6),  # The converter writes the text model's, but the class has its own.
    Revealed(out_hidden_size=common.size_of("mm.2.weight")),
    Fixed(in_channels=3, temporal_patch_size=2),
)


class Frames(Cut):
    """A 3-D convolution, which a file holds as a 2-D one for each frame."""

    def runs(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [tensor.unsqueeze(self.dim) for tensor in tensors]

    def to_file(self, tensor: Tensor, config: Config) -> Sequence[Tensor]:
        return tensor.unbind(self.dim)


def _tower(layer: Table, others: Table) -> Table:
    frames = Layout(FRAME_KERNELS, (UNPACKED,), Frames(dim=2))
    layer = {"norm1": "ln1", "norm2": "ln2", "attn.proj": "attn_out", **layer}
    table = {"patch_embed.proj.weight": frames, **in_layers(layer, "blocks", "v.blk"), **others}
    return {f"model.visual.{name}": entry for name, entry in table.items()}


def _patches(config: Config) -> dict[str, Any]:
    return {"patch_size": config.vision_config.patch_size, "merge_size": config.vision_config.spatial_merge_size}


def pixel_limits(least: int, most: int) -> dict[str, Any]:
    return {
        "shortest_edge": ("vision.image_min_pixels", lambda c: least),
        "longest_edge": ("vision.image_max_pixels", lambda c: most),
    }


class _Windows:
    """Which layers have full attention and not a window. A file gives their period."""

    _PERIOD = "vision.n_wa_pattern"

    def read(self, file: Contents, config: Config) -> None:
        period = file.positive(self._PERIOD, int)
        config.fullatt_block_indexes = list(range(period - 1, config.depth, period))

    def write(self, config: Config, file: Draft) -> None:
        layers = [layer for layer in config.fullatt_block_indexes if layer < config.depth]
        file.keys[self._PERIOD] = period = [*layers, config.depth][0] + 1
        if layers != list(range(period - 1, config.depth, period)):
            raise ValueError(f"GGUF cannot express fullatt_block_indexes={layers}, which have no period")


def _qwen25_modules(config: Config) -> Table:
    thirds = Cut(lambda c: [config.vision_config.hidden_size] * 3)
    layer = {"attn.qkv": Layout(("attn_q", "attn_k", "attn_v"), cut=thirds), **gated_mlp("mlp")}
    return _tower(layer, {"merger.ln_q": "v.post_ln", "merger.mlp.0": "mm.0", "merger.mlp.2": "mm.2"})


QWEN25_VL = Projector(
    {"vision": "qwen2.5vl_merger"},
    "Qwen2_5_VLForConditionalGeneration",
    ("qwen2vl",),
    (
        Within(
            "vision_config",
            *_TOWER,
            _Windows(),
            common.Activation({"silu": "use_silu"}),
            Idle(common.IMAGE_SIZE.name, 560),
            Key("vision.window_size", "window_size", default=112),
            Key("vision.tokens_per_second", "tokens_per_second", default=2),  # of a video; the key is ours
        ),
    ),
    _qwen25_modules,
    {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    Preprocessing(
        "Qwen2_5_VLProcessor",
        "Qwen2VLImageProcessor",
        common.CLIP_COLORS,
        limits=pixel_limits(4 * 28**2, 16384 * 28**2),
        for_images=_patches,
        video_processor="Qwen2VLVideoProcessor",
        for_videos=_patches,
    ),
)


class _DeepStack:
    """The layers whose output also goes into the text model, each into one of its first layers."""

    _FLAGS = "vision.is_deepstack_layers"

    def read(self, file: Contents, config: Config) -> None:
        config.deepstack_visual_indexes = layers = sorted(file.by_layer("v.deepstack"))
        flags = file.list_of(self._FLAGS, int, [])
        if flags and layers != [layer for layer, flag in enumerate(flags) if flag]:
            raise file.error(self._FLAGS, f"does not name the layers that have tensors for it, {layers}")

    def write(self, config: Config, file: Draft) -> None:
        layers = list(getattr(config, "deepstack_visual_indexes", ()))
        if layers != [layer for layer in range(config.depth) if layer in layers]:
            raise ValueError(f"GGUF cannot express deepstack_visual_indexes={layers} in {config.depth} layers")
        file.keys[self._FLAGS] = [layer in layers for layer in range(config.depth)]


def _qwen3_modules(config: Config) -> Table:
    others: dict[str, Any] = {"patch_embed.proj.bias": "v.patch_embd.bias", "pos_embed": common.POSITIONS}
    others |= {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
    for index, layer in enumerate(getattr(config.vision_config, "deepstack_visual_indexes", ())):
        for module in ("norm", "linear_fc1", "linear_fc2"):
            others[f"deepstack_merger_list.{index}.{module}"] = f"v.deepstack.{layer}.{module.removeprefix('linear_')}"
    return _tower({"attn.qkv": "attn_qkv", "mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}, others)


QWEN3_VL = replace(
    QWEN25_VL,
    types={"vision": "qwen3vl_merger"},
    model_class="Qwen3VLForConditionalGeneration",
    text=("qwen3vl",),
    settings=(
        Within(
            "vision_config",
            *_TOWER,
            _DeepStack(),
            common.TANH_GELU,
            Idle(common.IMAGE_SIZE.name, lambda c: math.isqrt(c.num_position_embeddings) * c.patch_size),
            Revealed(num_position_embeddings=common.size_of("v.position_embd.weight")),
        ),
    ),
    modules=_qwen3_modules,
    preprocessing=replace(
        QWEN25_VL.preprocessing,
        processor="Qwen3VLProcessor",
        colors=common.HALVES,
        limits=pixel_limits(64 * 32**2, 16384 * 32**2),
        video_processor="Qwen3VLVideoProcessor",
        for_videos=lambda c: _patches(c) | {"size": {"shortest_edge": 4 * 32**2, "longest_edge": 24576 * 32**2}},
    ),
)

PROJECTORS = (
    QWEN25_VL,
    QWEN3_VL,
    replace(QWEN3_VL, model_class="Qwen3VLMoeForConditionalGeneration", text=("qwen3vlmoe",)),
    replace(QWEN3_VL, model_class="Qwen3_5ForConditionalGeneration", text=("qwen35",)),
    replace(QWEN3_VL, model_class="Qwen3_5MoeForConditionalGeneration", text=("qwen35moe",)),
    replace(
        QWEN3_VL,
        model_class="Qwen4ExpForConditionalGeneration",
        text=("qwen4exp",),
        text_keys=lambda c: {IMAGE_TOKEN_KEY: c.image_token_id} if c.text_config.ple_layer_ids else {},
        also_saves=("Qwen4MoeForConditionalGeneration",),
        since="5.27",
    ),
)
