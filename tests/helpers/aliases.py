"""Tiny models of the classes that are saved as another, and checkpoints of any model."""

import copy
import json

import torch
import transformers

from helpers.families import (
    BASE,
    DENSE,
    EXPERTS,
    FAMILIES,
    GROUPED,
    LATENT,
    T5,
    TOWER,
    WIDE,
    family_model,
    require_transformers,
    rope,
)
from helpers.models import VOCAB_SIZE, byte_level_tokenizer, randomized
from helpers.shapes import LLAMA3

ROBERTA = {**BASE, "vocab_size": VOCAB_SIZE, "intermediate_size": 96, "type_vocab_size": 1}


def with_images(sections, tower=TOWER, rotation=(), **text):
    text |= {"vocab_size": VOCAB_SIZE, "pad_token_id": None} | rope(mrope_section=sections, **dict(rotation))
    return {"text_config": text, "vision_config": tower}


DEEP = TOWER | {"deepstack_visual_indexes": [0]}
HALF = {"partial_rotary_factor": 0.5}
ALIASES = {
    "qwen2_5_vl": ("Qwen2_5_VLForConditionalGeneration", with_images([2, 3, 3], **DENSE)),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", with_images([6, 5, 5], DEEP, **WIDE)),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration", with_images([6, 5, 5], DEEP, **WIDE, **EXPERTS)),
    "glm4v": ("Glm4vForConditionalGeneration", with_images([2, 1, 1], rotation=HALF, **DENSE)),
    "glm4v_moe": ("Glm4vMoeForConditionalGeneration", with_images([2, 3, 3], rotation=HALF, **WIDE, **GROUPED)),
    "roberta": ("RobertaModel", ROBERTA),
    "xlm_roberta_classifier": ("XLMRobertaForSequenceClassification", {**ROBERTA, "num_labels": 1}),
    "mt5": ("MT5ForConditionalGeneration", {**T5, "vocab_size": VOCAB_SIZE, "num_decoder_layers": 2}),
    "exaone3": ("LlamaForCausalLM", {**DENSE, **LLAMA3, "vocab_size": VOCAB_SIZE}),
    "sarvam_moe": (
        "Glm4MoeForCausalLM",
        {**DENSE, **GROUPED, "head_dim": 16, "vocab_size": VOCAB_SIZE, "pad_token_id": None},
    ),
    "glm4_moe_lite": ("Glm4MoeLiteForCausalLM", {**LATENT, **GROUPED, "vocab_size": VOCAB_SIZE}),
}
OWN_CONFIGS = {"exaone3": "ExaoneConfig", "sarvam_moe": "SarvamMoEConfig"}


def original(name, **changes):
    if name in FAMILIES:
        return family_model(name, **changes)
    class_name, settings = ALIASES[name]
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    if name in OWN_CONFIGS:
        require_transformers("5.27")
    config_class = getattr(transformers, OWN_CONFIGS[name]) if name in OWN_CONFIGS else model_class.config_class
    model = model_class(config_class(**copy.deepcopy(settings | changes), attn_implementation="eager"))
    if name == "mt5":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return randomized(model)


def full_tokenizer():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.add_tokens([f"<{index}>" for index in range(len(tokenizer), VOCAB_SIZE)])
    return tokenizer


def save_checkpoint(folder, model, tokenizer=None, **config):
    """`config` goes into config.json, as published checkpoints have it."""
    model.save_pretrained(folder)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder
