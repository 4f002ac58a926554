"""Merges an adapter into a model that is too large to hold dense."""

import re
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from torch_gguf.hf.adapters.loading import load_adapter
from torch_gguf.tensor import GGUFTensor


def merged(model: Any, adapter: Path, scratch: Path) -> Any:
    """The model with a GGUF adapter, or one that PEFT saved, in its weights. Those are then mapped from `scratch`."""
    tuned = _with_saved_adapter(model, adapter) if adapter.is_dir() else load_adapter(model, adapter)
    for layer in tuned.modules():
        if isinstance(layer, BaseTunerLayer):
            layer.merge()
            for weight in layer.get_base_layer().parameters():
                if weight.dim() > 1 and weight.numel() and not isinstance(weight, GGUFTensor):
                    with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
                        pass
                    mapped = torch.from_file(file.name, shared=True, size=weight.numel(), dtype=weight.dtype)
                    weight.data = mapped.view(weight.shape).copy_(weight.detach())
    return tuned.unload()


def is_for_multimodal(adapter: Path) -> bool:
    """Whether PEFT saved this over a multimodal class, whose names differ from the text model's."""
    if not (adapter / "adapter_config.json").is_file():
        return False
    names = peft.load_peft_weights(str(adapter), device="cpu")
    return any(re.search(r"\.(language_model|text_model|visual|vision_\w+|audio_tower)\.", name) for name in names)


def _with_saved_adapter(model: Any, folder: Path) -> Any:
    if not (folder / "adapter_config.json").is_file():
        raise FileNotFoundError(f"{folder} holds no adapter_config.json, so it is no adapter that PEFT saved")
    tuned: Any = peft.get_peft_model(model, peft.PeftConfig.from_pretrained(str(folder)))
    report = tuned.load_adapter(str(folder), "default", torch_device="cpu")
    if unmatched := [*report.missing_keys, *report.unexpected_keys]:
        raise ValueError(f"the adapter in {folder} is for another model: only one of them has {unmatched[0]}")
    return tuned
