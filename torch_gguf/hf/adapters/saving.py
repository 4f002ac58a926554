"""`save_adapter`: a PEFT model's LoRA as a file that llama.cpp applies to the same base."""

import os
from typing import Any

import peft
import torch
from peft.tuners import lora
from transformers import PreTrainedModel

from torch_gguf.checkpoint.tensors import save_file
from torch_gguf.hf.adapters import low_rank
from torch_gguf.hf.adapters.low_rank import ALPHA_KEY, EMBEDDING, TYPE_KEY
from torch_gguf.hf.architectures.projectors.table import PREFIXES
from torch_gguf.hf.architectures.regrouping import fused_parts
from torch_gguf.hf.architectures.sisters import architecture_of_whole
from torch_gguf.hf.loading.origin import origin_of
from torch_gguf.hf.loading.parameters import plan
from torch_gguf.peft.factors import Factors, factors_of, lora_layers

_ADVICE = "Keep it with PEFT's save_pretrained, or merge it and write the model with torch_gguf.save_model."
_BEYOND_THE_FORMAT = {
    "use_dora": "DoRA",
    "lora_bias": "lora_bias",
    "modules_to_save": "modules_to_save",
    "trainable_token_indices": "trainable_token_indices",
    "layer_replication": "layer_replication",
    "alora_invocation_tokens": "activated LoRA",
}
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


@torch.no_grad()
def save_adapter(model: peft.PeftModel | PreTrainedModel, path: str | os.PathLike[str]) -> None:
    """Writes the active LoRA adapters of a model as one GGUF file, for llama.cpp's `--lora`.

    Args:
        model: a `PeftModel`, or a transformers model after `add_adapter`. It may be packed or dense, and lack a head.
        path: the file to write.

    Raises:
        TypeError: if `model` has no adapter.
        ValueError: if the adapter holds anything that such a file cannot express, or that llama.cpp would not apply.

    Example:
        >>> tuned = peft.get_peft_model(tg.from_pretrained("model.gguf"), peft.LoraConfig(target_modules=["q_proj"]))
        >>> tg.save_adapter(tuned, "lora.gguf")
    """
    base: Any
    if isinstance(model, peft.PeftModel):
        base, active = model.get_base_model(), model.active_adapters
    elif isinstance(model, PreTrainedModel) and model._hf_peft_config_loaded:
        base, active = model, model.active_adapters()
    else:
        raise TypeError(f"save_adapter takes a PeftModel or a model after add_adapter, not a {type(model).__name__}")
    configs: list[Any] = [model.peft_config[adapter] for adapter in active]  # type: ignore[index]
    for config in configs:
        _check_expressible(config)
    architecture, present = architecture_of_whole(base), origin_of(base).names
    _, layouts, wanted, _ = plan(architecture, base.config, present)

    updates: dict[str, Factors] = {}
    for parameter, layer in lora_layers(base):
        if not (terms := [_scaled(parameter, layer, adapter) for adapter in active if adapter in layer.r]):
            continue
        layout = layouts.get(parameter) or layouts.get(f"{base.base_model_prefix}.{parameter}")
        if layout is None or (layout.names == (EMBEDDING,) and "output.weight" not in wanted and base.can_generate()):
            raise ValueError(
                f"llama.cpp cannot adapt {parameter}, since the head and the embedding are tied. {_ADVICE}"
            )
        if layout.names[0].startswith(PREFIXES):
            if not any(term.b.any() for term in terms):  # a tower that training never ran
                continue
            raise ValueError(
                f"llama.cpp adapts no projector, and so not {parameter}; leave the towers out of the targets, as with "
                f"exclude_modules='.*(vision|visual|audio|connector|projector).*'. {_ADVICE}"
            )
        stem = layout.names[0].split(".")[-2]
        is_looked_up = isinstance(layer, lora.Embedding) and layout.names != (EMBEDDING,)
        if stem in architecture.unadapted or is_looked_up:
            raise ValueError(
                f"llama.cpp would ignore the adapter on {parameter}; leave it out of the targets. {_ADVICE}"
            )
        updates |= low_rank.to_file(low_rank.summed(terms), layout, base.config.get_text_config())
    for name in [name for name in sorted(present) if name not in wanted]:
        if parts := {part: updates.pop(part) for part in fused_parts(name) if part in updates}:
            updates[name] = low_rank.joined(parts, {part: wanted[part] for part in fused_parts(name)})

    # llama.cpp scales every update by alpha over its own rank. `b` takes the rest: rsLoRA, and each layer's own alpha.
    alpha, tensors = float(configs[0].lora_alpha or 1), {}
    for name, update in updates.items():
        tensors[f"{name}.lora_a"] = (update.a.T if name == EMBEDDING else update.a).float()
        tensors[f"{name}.lora_b"] = (update.b * (update.rank / alpha)).float()
    metadata = {
        "general.architecture": architecture.name,
        "general.type": "adapter",
        TYPE_KEY: "lora",
        ALPHA_KEY: alpha,
    }
    save_file(tensors, path, metadata)


def _check_expressible(config: Any) -> None:
    if config.peft_type != peft.PeftType.LORA:
        raise ValueError(f"a GGUF adapter holds only LoRA, not {peft.PeftType(config.peft_type).value}. {_ADVICE}")
    used = [name for option, name in _BEYOND_THE_FORMAT.items() if getattr(config, option, None)]
    used += [f"bias={config.bias!r}"] * (config.bias != "none")
    if str(config.init_lora_weights).lower().startswith(_CHANGING_THE_BASE):
        used.append(f"init_lora_weights={config.init_lora_weights!r}, which changes the base")
    if used:
        raise ValueError(f"a GGUF adapter cannot express {' or '.join(used)}. {_ADVICE}")


def _scaled(parameter: str, layer: Any, adapter: str) -> Factors:
    variant = layer.lora_variant.get(adapter)
    if variant or not isinstance(layer, lora.Linear | lora.Embedding | lora.ParamWrapper):
        raise ValueError(
            f"a GGUF adapter cannot express the {type(variant or layer).__name__} on {parameter}. {_ADVICE}"
        )
    a, b = (factor.cpu().double() for factor in factors_of(layer, adapter))
    if not (a.isfinite().all() and b.isfinite().all()):
        raise ValueError(f"the adapter on {parameter} holds NaN or infinity")
    return Factors(a, b * layer.scaling[adapter])
