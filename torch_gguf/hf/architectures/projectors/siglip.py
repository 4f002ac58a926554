"""The projectors with a SigLIP tower: Gemma 3's, and that of Idefics3 and SmolVLM."""

import math
from typing import Any

from torch_gguf.hf.architectures.keys import Draft, Fixed, Key
from torch_gguf.hf.architectures.projectors import common
from torch_gguf.hf.architectures.projectors.table import Preprocessing, Projector, Within
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Table, in_layers, stored_as
from torch_gguf.hf.architectures.transforms import PLUS_ONE, UNPACKED, Config

_TOWER = Within(
    "vision_config",
    *common.vision_tower(),
    common.IMAGE_SIZE,
    common.TANH_GELU,
    Key(common.EPSILON, "layer_norm_eps", float, 1e-6),
    Fixed(num_channels=3),
)


def tower(path: str) -> Table:
    layer = {
        "layer_norm1": "ln1",
        "layer_norm2": "ln2",
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")},
        "mlp.fc1": "ffn_up",
        "mlp.fc2": "ffn_down",
    }
    return {
        f"{path}.embeddings.patch_embedding": common.PATCHES,
        f"{path}.embeddings.position_embedding": common.POSITIONS,
        f"{path}.post_layernorm": "v.post_ln",
        **in_layers(layer, f"{path}.encoder.layers", "v.blk"),
    }


def _patches_per_side(config: Config) -> int:
    return config.vision_config.image_size // config.vision_config.patch_size


class _Pooling:
    """The number of tokens in an image. A file records how many patches along each side are pooled into one."""

    def read(self, file: Contents, config: Config) -> None:
        config.mm_tokens_per_image = (_patches_per_side(config) // file.positive(common.SCALE_FACTOR, int, 4)) ** 2
        config.vision_config.vision_use_head = False

    def write(self, config: Config, file: Draft) -> None:
        file.keys[common.SCALE_FACTOR] = _patches_per_side(config) // math.isqrt(config.mm_tokens_per_image)


def drop_pooling_head(model: Any) -> None:
    """Removes SigLIP's pooling head, whose output no text model reads."""
    if hasattr(model.model.vision_tower, "head"):
        del model.model.vision_tower.head


GEMMA3 = Projector(
    {"vision": "gemma3"},
    "Gemma3ForConditionalGeneration",
    ("gemma3",),
    (_TOWER, _Pooling()),
    lambda config: {
        **tower("model.vision_tower"),
        "model.multi_modal_projector.mm_soft_emb_norm": stored_as("mm.soft_emb_norm", PLUS_ONE),
        "model.multi_modal_projector.mm_input_projection_weight": stored_as("mm.input_projection.weight", UNPACKED),
    },
    {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
    Preprocessing(
        "Gemma3Processor",
        "Gemma3ImageProcessor",
        common.HALVES,
        for_images=lambda c: {"size": dict.fromkeys(("height", "width"), c.vision_config.image_size)},
        arguments=lambda c: {"image_seq_length": c.mm_tokens_per_image},
    ),
    placeholders=("image_token",),
    adjust=drop_pooling_head,
)

IDEFICS3 = Projector(
    {"vision": "idefics3"},
    "Idefics3ForConditionalGeneration",
    ("llama",),
    (_TOWER, Key(common.SCALE_FACTOR, "scale_factor")),
    lambda config: {**tower("model.vision_model"), "model.connector.modality_projection.proj": "mm.model.fc"},
    {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"},
    Preprocessing(
        "Idefics3Processor",
        "Idefics3ImageProcessor",
        common.HALVES,
        limits={"longest_edge": ("vision.preproc_image_size", lambda c: 4 * c.vision_config.image_size)},
        for_images=lambda c: {"max_image_size": {"longest_edge": c.vision_config.image_size}},
        arguments=lambda c: {"image_seq_len": _patches_per_side(c) ** 2 // c.scale_factor**2},
    ),
    text_path="model.text_model",
    also_saves=("SmolVLMForConditionalGeneration",),
)

PROJECTORS = (GEMMA3, IDEFICS3)
