"""Overrides `save_pretrained` and `load_adapter` on each `PeftModel` around a model from a GGUF file."""

from typing import Any

import torch
from torch import nn

from torch_gguf.hf.loading.adapter_base import why_misscaled
from torch_gguf.hf.source_file import has_outgrown_tokenizer, source_file_of
from torch_gguf.nn.first_use import on_first_packed_module
from torch_gguf.peft.fit import misfit
from torch_gguf.pickling import Bound


def save_pretrained(wrapper: Any, *args: Any, **options: Any) -> None:
    """Saves a resized embedding with the adapter. PEFT would too, but notices the new size only by a `config.json`."""
    is_left_open = len(args) < 4 and options.get("save_embedding_layers", "auto") == "auto"
    if is_left_open and has_outgrown_tokenizer(wrapper.get_base_model()):
        options["save_embedding_layers"] = True
    type(wrapper).save_pretrained(wrapper, *args, **options)


def load_adapter(wrapper: Any, model_id: Any, adapter_name: str, *args: Any, **options: Any) -> Any:
    """Raises unless all the adapter's weights fit, or the caller has turned the check off. PEFT only warns."""
    is_new = adapter_name not in wrapper.peft_config
    report = type(wrapper).load_adapter(wrapper, model_id, adapter_name, *args, **options)
    is_checked = options.get("strict_adapter_check") != "ignore" and not options.get("ignore_mismatched_sizes")
    base, config = wrapper.get_base_model(), wrapper.peft_config[adapter_name]
    if is_checked and (cause := misfit(wrapper, adapter_name, report) or why_misscaled(base, config)):
        if is_new:
            wrapper.delete_adapter(adapter_name)
        raise ValueError(f"the adapter in {model_id} is for another model: {cause}")
    return report


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A module-registration hook. It overrides a `PeftModel`'s methods when that is given its `base_model`."""
    if name != "base_model" or child is None or not any(kind.__name__ == "PeftModel" for kind in type(parent).__mro__):
        return
    if any(source_file_of(inner).names for inner in child.children()):
        vars(parent).update({method.__name__: Bound(method, parent) for method in (save_pretrained, load_adapter)})


on_first_packed_module(lambda: torch.nn.modules.module.register_module_module_registration_hook(_on_new_child))
