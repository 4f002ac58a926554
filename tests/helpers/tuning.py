"""Adapters with a known effect, for the tests of training."""

import zlib

import peft
import torch

import torch_gguf as tg

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def is_packed(weight):
    return isinstance(weight, tg.GGUFTensor)


def tuned(model, deviation=0.06, **settings):
    """With LoRA weights that depend only on their names."""
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            noise = deviation * torch.randn(weight.shape, generator=generator).to(weight.device)
            weight.data = noise if "lora_" in name and "magnitude" not in name else weight.data + noise
    return model.eval()
