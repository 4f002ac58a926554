"""Pixtral's tower: alone in Pixtral 12B, and with a patch merger in Mistral Small 3 and Ministral 3."""

from dataclasses import replace

from torch_gguf.hf.architectures.common import gated_mlp
from torch_gguf.hf.architectures.keys import Fixed, Implied, Key, Revealed
from torch_gguf.hf.architectures.projectors import common
from torch_gguf.hf.architectures.projectors.table import Preprocessing, Projector, Within
from torch_gguf.hf.architectures.table import Table, in_layers, stored_as
from torch_gguf.hf.architectures.transforms import Config, Reordered

_MERGE_SIZE = "vision.spatial_merge_size"
_SETTINGS = (
    Within(
        "vision_config",
        *common.vision_tower(),
        common.IMAGE_SIZE,
        common.Activation({"silu": "use_silu", "gelu": "use_gelu"}),
        common.RopeBase(10000.0),
        Implied(common.EPSILON, 1e-5),
        Fixed(model_type="pixtral", num_channels=3),
    ),
    Fixed(projector_hidden_act="gelu", vision_feature_layer=-1),
    Revealed(multimodal_projector_bias="mm.1.bias"),
)


def _modules(config: Config) -> Table:
    paired = Reordered(lambda rows, c: rows.view(config.vision_config.num_attention_heads, 2, -1).mT)  # as Llama's
    layer = {
        "attention_norm": "ln1",
        "ffn_norm": "ln2",
        "attention.q_proj": stored_as("attn_q", paired),
        "attention.k_proj": stored_as("attn_k", paired),
        "attention.v_proj": "attn_v",
        "attention.o_proj": "attn_out",
        **gated_mlp("feed_forward"),
    }
    return {
        "model.vision_tower.patch_conv": common.PATCHES,
        "model.vision_tower.ln_pre": "v.pre_ln",
        **in_layers(layer, "model.vision_tower.transformer.layers", "v.blk"),
        "model.multi_modal_projector.norm": "mm.input_norm",
        "model.multi_modal_projector.patch_merger.merging_layer": "mm.patch_merger",
        "model.multi_modal_projector.linear_1": "mm.1",
        "model.multi_modal_projector.linear_2": "mm.2",
    }


MISTRAL3 = Projector(
    {"vision": "pixtral"},
    "Mistral3ForConditionalGeneration",
    ("llama", "mistral3", "mistral4", "deepseek2"),
    (*_SETTINGS, Key(_MERGE_SIZE, "spatial_merge_size")),
    _modules,
    {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
    Preprocessing(
        "PixtralProcessor",
        "PixtralImageProcessor",
        common.CLIP_COLORS,
        limits={"longest_edge": ("vision.preproc_image_size", lambda c: c.vision_config.image_size)},
        for_images=lambda c: {"patch_size": c.vision_config.patch_size},
        arguments=lambda c: {
            "patch_size": c.vision_config.patch_size,
            "spatial_merge_size": getattr(c, "spatial_merge_size", 1),
        },
    ),
    applies=lambda file: file.has("mm.patch_merger.weight"),
    embedded={"v.token_embd.img_break": "[IMG_BREAK]"},
)

PIXTRAL = replace(
    MISTRAL3,
    model_class="LlavaForConditionalGeneration",
    settings=(*_SETTINGS, Implied(_MERGE_SIZE, 1), Fixed(vision_feature_select_strategy="full")),
    applies=lambda file: True,
    suits=lambda config: config.vision_config.model_type == "pixtral",
)

PROJECTORS = (MISTRAL3, PIXTRAL)
