"""Tiny models that see or hear, with what their checkpoints keep beside the weights."""

import copy
import functools
import json
import re
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers.utils import is_torchvision_available

import torch_gguf as tg
from helpers.families import (
    BASE,
    DELTA,
    DELTA_MOE,
    DENSE,
    EXPERTS,
    GEMMA4,
    MINISTRAL3,
    QWEN4_EXP,
    WIDE,
    require_transformers,
    rope,
)
from helpers.models import VOCAB_SIZE, byte_level_tokenizer, randomized
from helpers.released import windows
from helpers.sampled_families import LFM3
from torch_gguf.cli import main


class Family(NamedTuple):
    model_class: str
    config: dict
    tokens: dict  # by the config's attribute for each one's id; the rest under any name
    placeholder: str  # what the chat template writes for an image
    images: dict  # preprocessor_config.json
    since: str = "5.17"


COLORS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
TOWER = {**BASE, "num_attention_heads": 2, "intermediate_size": 96, "patch_size": 4}

QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
QWEN_TOWER = {"depth": 4, "hidden_size": 32, "intermediate_size": 80, "num_heads": 2, "out_hidden_size": 64}
QWEN3_TOWER = {**QWEN_TOWER, "patch_size": 16, "num_position_embeddings": 25}
DEEP_TOWER = {**QWEN3_TOWER, "deepstack_visual_indexes": [1, 3]}
# llama.cpp needs a layer after those that the tower feeds, and linear attention with keys as wide as its values.
DEEP = WIDE | {"num_hidden_layers": 3} | rope(mrope_section=[6, 5, 5])
HYBRID = {"linear_value_head_dim": 16} | rope(mrope_section=[2, 1, 1])
QWEN4 = QWEN4_EXP | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "ple_embed_dim": 64, "heads_per_ngram": 1}


def qwen(model_class, text, tower):
    size = {"shortest_edge": 65536, "longest_edge": 16777216}
    size = size if tower["patch_size"] == 16 else {"shortest_edge": 3136, "longest_edge": 12845056}
    images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": tower["patch_size"], "size": size}
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    return Family(model_class, {"text_config": text, "vision_config": tower}, QWEN_TOKENS, placeholder, images | COLORS)


def gemma4(text, tower, audio=None):
    tokens = {"boi_token_id": "<|image>", "eoi_token_id": "<image|>", "image_token_id": "<|image|>"}
    tokens |= {"boa_token_id": "<|audio>", "eoa_token_index": "<audio|>", "audio_token_id": "<|audio|>"}
    tower = {**TOWER, "num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 64, **tower}
    images = {"image_processor_type": "Gemma4ImageProcessor", "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    return Family(
        "Gemma4ForConditionalGeneration",
        {"text_config": {**GEMMA4, **text}, "vision_config": tower, "audio_config": audio},
        tokens | {"video_token_id": "<|video|>"},
        "<|image|>",
        images | {"patch_size": 4},
    )


def pixtral(model_class, text, activation, **config):
    tower = {**TOWER, "model_type": "pixtral", "num_hidden_layers": 3, "image_size": 64, "hidden_act": activation}
    images = {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 64}, "patch_size": 4}
    tokens = {"image_token_index": "[IMG]", "break": "[IMG_BREAK]", "end": "[IMG_END]"}
    return Family(
        model_class, {"text_config": text, "vision_config": tower, **config}, tokens, "[IMG]", images | COLORS
    )


MULTIMODAL = {
    "qwen3_vl": qwen("Qwen3VLForConditionalGeneration", DEEP, DEEP_TOWER),
    "qwen3_vl_moe": qwen(
        "Qwen3VLMoeForConditionalGeneration", DEEP | EXPERTS | {"moe_intermediate_size": 96}, DEEP_TOWER
    ),
    "qwen3_5": qwen("Qwen3_5ForConditionalGeneration", DELTA | HYBRID, QWEN3_TOWER),
    "qwen3_5_moe": qwen("Qwen3_5MoeForConditionalGeneration", DELTA_MOE | HYBRID, QWEN3_TOWER),
    "qwen4_exp": qwen("Qwen4ExpForConditionalGeneration", QWEN4, QWEN3_TOWER)._replace(since="5.27"),
    "qwen2_5_vl": qwen(
        "Qwen2_5_VLForConditionalGeneration",
        DENSE | rope(mrope_section=[2, 3, 3]),
        {**QWEN_TOWER, "patch_size": 14, "fullatt_block_indexes": [1, 3]},
    ),
    "gemma3": Family(
        "Gemma3ForConditionalGeneration",
        {
            "text_config": {**WIDE, "sliding_window": 6, "query_pre_attn_scalar": 32},
            "vision_config": {**TOWER, "image_size": 32, "layer_norm_eps": 0.01, "vision_use_head": False},
            "mm_tokens_per_image": 16,
        },
        {
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
            "image_token_index": "<image_soft_token>",
        },
        "<start_of_image>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}, "image_seq_length": 16}
        | COLORS,
    ),
    "gemma4": gemma4(
        {"hidden_size_per_layer_input": 32},
        {"use_clipped_linears": True},
        {**BASE, "num_attention_heads": 2, "subsampling_conv_channels": [128, 2], "output_proj_dims": 96},
    ),
    "gemma4_large": gemma4(
        {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}, {"standardize": True}
    ),
    "gemma4_unified": gemma4({}, {})._replace(
        model_class="Gemma4UnifiedForConditionalGeneration",
        config={
            "text_config": {
                name: value for name, value in GEMMA4.items() if not re.search("per_layer_input|moe|expert", name)
            },
            "vision_config": {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 64},
            "audio_config": {},
        },
        since="5.27",
    ),
    "lfm2_vl": Family(
        "Lfm2VlForConditionalGeneration",
        {
            "text_config": {**DENSE, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
            "vision_config": {
                **TOWER,
                "num_hidden_layers": 3,
                "patch_size": 16,
                "num_patches": 16,
                "vision_use_head": False,
            },
            "projector_hidden_size": 96,
        },
        {"image_token_id": "<image>", "start": "<|image_start|>", "end": "<|image_end|>", "small": "<|img_thumbnail|>"},
        "<image>",
        {"image_processor_type": "Lfm2VlImageProcessor", "resample": 3, "do_image_splitting": False, **COLORS},
    ),
    "lfm3_vl": qwen("Lfm3VlForConditionalGeneration", LFM3, QWEN3_TOWER)._replace(
        config={
            "text_config": LFM3,
            "vision_config": {
                **TOWER,
                "patch_size": 16,
                "num_key_value_heads": 1,
                "layer_types": LFM3["layer_types"][:2],
            },
            "projector_hidden_size": 96,
        },
        images={"size": {"shortest_edge": 16384, "longest_edge": 262144}, "patch_size": 16, "resample": 2, **COLORS},
        since="5.27",
    ),
    "muse_glimmer": Family(
        "MuseGlimmerForConditionalGeneration",
        {
            "text_config": {**WIDE, **windows(4, 4), **rope()},
            "vision_config": {
                **TOWER,
                "num_hidden_layers": 5,
                "pos_emb_height": 4,
                "pos_emb_width": 4,
            },
            "out_hidden_size": 256,
            "projector_hidden_size": 96,
        },
        {
            "image_token_id": "<|patch|>",
            "video_token_id": "<|video|>",
            "start": "<|image_start|>",
            "end": "<|image_end|>",
        },
        "<|patch|>",
        {"image_processor_type": "MuseGlimmerImageProcessor", **COLORS},
    ),
    "idefics3": Family(
        "Idefics3ForConditionalGeneration",
        {
            "text_config": {**DENSE, "model_type": "llama"},
            "vision_config": {**TOWER, "image_size": 16, "layer_norm_eps": 0.01},
            "scale_factor": 2,
        },
        {"image_token_id": "<image>", "around": "<fake_token_around_image>", "end": "<end_of_utterance>"}
        | {"whole": "<global-img>", "paragraph": "\n\n"},
        "<image>",
        {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
        | {"max_image_size": {"longest_edge": 16}, **COLORS},
    ),
    "mistral3": pixtral(
        "Mistral3ForConditionalGeneration",
        {**WIDE, "model_type": "mistral", "sliding_window": None},
        "silu",
        spatial_merge_size=2,
        tie_word_embeddings=False,
    ),
    "ministral3": pixtral(
        "Mistral3ForConditionalGeneration",
        {**WIDE, "model_type": "ministral3"}
        | rope("yarn", factor=8.0, original_max_position_embeddings=8, **MINISTRAL3),
        "silu",
        spatial_merge_size=2,
    ),
    "pixtral": pixtral(
        "LlavaForConditionalGeneration",
        {**WIDE, "model_type": "mistral", "sliding_window": None},
        "gelu",
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    ),
}

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% elif part.type == 'audio' %}<|audio|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tokenizer_of(name):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(list(MULTIMODAL[name].tokens.values()), special_tokens=True)
    tokenizer.add_tokens([f"<{index}>" for index in range(len(tokenizer), VOCAB_SIZE)])
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", MULTIMODAL[name].placeholder)
    return tokenizer


def original(name, **changes):
    """A random model whose matrices Q8_0 holds exactly."""
    family, tokenizer = MULTIMODAL[name], tokenizer_of(name)
    require_transformers(family.since)
    settings = copy.deepcopy(family.config | changes)
    settings["text_config"] |= {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 0}
    settings |= {
        key: tokenizer.convert_tokens_to_ids(token) for key, token in family.tokens.items() if "_token_" in key
    }
    torch.manual_seed(0)
    model_class = getattr(transformers, family.model_class)
    model = randomized(model_class(model_class.config_class(**settings)))
    for key, bound in model.named_buffers():
        if key.endswith(("put_min", "put_max")):  # near enough to clip
            bound.abs_().add_(0.5).mul_(-1 if key.endswith("min") else 1)
    return model


def save_checkpoint(folder, name, **changes):
    original(name, **changes).save_pretrained(folder)
    # As they are published, which llama.cpp's converter counts on.
    weights = {}
    for key, weight in load_file(path := folder / "model.safetensors").items():
        key = re.sub(r"tower\.(?!vision_model)", "tower.vision_model.", key) if name in ("gemma3", "lfm2_vl") else key
        is_transposed = name == "qwen3_vl_moe" and key.endswith(("experts.gate_up_proj", "experts.down_proj"))
        weights[key] = (weight.mT if is_transposed else weight).clone(memory_format=torch.contiguous_format)
    save_file(weights, path, {"format": "pt"})
    tokenizer_of(name).save_pretrained(folder)
    settings = json.loads((folder / "config.json").read_text())
    if name == "lfm3_vl":
        (folder / "config.json").write_text(
            json.dumps(settings | {"projector_layer_norm_eps": 1e-6, "downsample_factor": 2})
        )
    if name == "qwen4_exp":  # transformers has another name for the layers with attention.
        settings["text_config"] |= {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
        (folder / "published.json").write_text(json.dumps(settings))
    (folder / "preprocessor_config.json").write_text(json.dumps(MULTIMODAL[name].images))
    return folder


def picture(width=150, height=90, seed=0):
    """Smooth, so that two ways of resizing give nearly the same."""
    coarse = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


HEARING = ("gemma4", "gemma4_unified")
_WITHOUT_PILLOW = ("gemma4_unified", "lfm2_vl", "muse_glimmer")  # whose image processors need torchvision


def _made_up_inputs(name):
    """Noise in the place of an image of 6 by 10 patches, and of a sound."""
    noise = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    family, grid, text = MULTIMODAL[name], torch.tensor([[1, 6, 10]]), MULTIMODAL[name].placeholder * 15
    if name == "muse_glimmer":  # An image is two equal frames.
        inputs = {"pixel_values": noise(60, 3 * 4**2).repeat(1, 2), "image_grid_thw": grid}
    elif name == "lfm2_vl":
        inputs = {"pixel_values": noise(1, 60, 3 * 16**2), "spatial_shapes": grid[:, 1:]}
        inputs["pixel_attention_mask"] = torch.ones(1, 60, dtype=torch.int32)
    else:
        places, text = torch.cartesian_prod(torch.arange(5), torch.arange(3)), f"{text}{'<|audio|>' * 2}"
        inputs = {"pixel_values": noise(1, 15, 3 * 12**2), "image_position_ids": places[None]}
        inputs |= {"input_features": noise(1, 2, 640), "input_features_mask": torch.ones(1, 2, dtype=torch.bool)}
    tokenizer = tokenizer_of(name)
    inputs |= tokenizer(f"{text}Hello", return_tensors="pt")
    if name == "gemma4_unified":
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == tokenizer.convert_tokens_to_ids(family.placeholder)).int()
    return inputs


def inputs_for(name, path):
    """A chat about a picture, and a sound for the model that hears."""
    if MULTIMODAL[name].placeholder == "[IMG]":  # Pixtral's processor needs torchvision, but not its image processor.
        side = 4 * MULTIMODAL[name].config.get("spatial_merge_size", 1)
        images = transformers.PixtralImageProcessorPil(size={"longest_edge": 64}, patch_size=side, **COLORS)
        inputs = images([picture()], return_tensors="pt")
        rows, columns = (torch.as_tensor(inputs["image_sizes"])[0] // side).tolist()
        text = "[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]Hello"
        return {**tokenizer_of(name)(text, return_tensors="pt"), **inputs}
    if name in _WITHOUT_PILLOW and not is_torchvision_available():
        return _made_up_inputs(name)
    processor = tg.load_processor(path, **{"max_soft_tokens": 70} if name.startswith("gemma4") else {})
    parts = [{"type": "image", "image": picture()}, {"type": "text", "text": "Hello"}]
    if name in HEARING:
        parts.append({"type": "audio", "audio": np.random.default_rng(0).normal(size=16000).astype(np.float32)})
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    return processor.apply_chat_template([{"role": "user", "content": parts}], **options)


def converted(folder, name, *options):
    """Our two files for a checkpoint, and the path of the text model's."""
    checkpoint = save_checkpoint(folder / "checkpoint", name)
    assert main(["convert", str(checkpoint), str(folder / "model.gguf"), *options]) == 0
    return folder / "model.gguf"


@torch.no_grad()
def logits(model, inputs):
    return model(**inputs).logits
