"""Tells whether a PEFT adapter was trained over weights of the same scale as a model's."""

from typing import Any

from torch_gguf.hf.architectures import architecture_of_source_file
from torch_gguf.sources.finding import is_gguf_source


def why_misscaled(model: Any, adapter_config: Any) -> str | None:
    """Why the adapter's updates would have the wrong size in this model, with the ways out. None if they would not."""
    architecture = architecture_of_source_file(model)
    if not (architecture and architecture.folds_multipliers) or architecture.modules_by_config(model.config):
        return None  # A caller's config with the multipliers restores the checkpoint's weights.
    base = str(adapter_config.base_model_name_or_path or "")
    if base and (base == model.name_or_path or "gguf" in base.lower() or is_gguf_source(base)):
        return None
    return (
        f"it was trained on {base or 'a checkpoint'}, and a {architecture.name} file holds the checkpoint's matrices "
        "times multipliers that it does not record. Merge it with `torch-gguf convert CHECKPOINT OUT --lora ADAPTER`. "
        "If it was trained on this file, name the file as base_model_name_or_path in its adapter_config.json"
    )
