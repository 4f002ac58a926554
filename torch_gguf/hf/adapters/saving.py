"""`save_adapter`: a PEFT model's LoRA as a file that llama.cpp applies to the same base."""

import os
import re
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners import lora
from transformers import PreTrainedModel

from torch_gguf.checkpoint.tensors import save_file
from torch_gguf.errors import GGUFError
from torch_gguf.file.shard import Shard
from torch_gguf.hf.adapters import low_rank
from torch_gguf.hf.adapters.expert_scales import expert_scales
from torch_gguf.hf.adapters.low_rank import ALPHA_KEY, EMBEDDING, TYPE_KEY
from torch_gguf.hf.adapters.peft_folder import CHANGING_THE_BASE
from torch_gguf.hf.architectures.aliases import architecture_of_whole
from torch_gguf.hf.architectures.projectors.table import PREFIXES
from torch_gguf.hf.architectures.regrouping import fused_parts
from torch_gguf.hf.architectures.table import Architecture, Layout
from torch_gguf.hf.architectures.transforms import Recoded
from torch_gguf.hf.loading.methods import has_own_adapter
from torch_gguf.hf.loading.parameters import plan
from torch_gguf.hf.loading.rotation import read_rotation
from torch_gguf.hf.source_file import source_file_of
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


@torch.no_grad()
def save_adapter(
    model: peft.PeftModel | PreTrainedModel, path: str | os.PathLike[str], *, torch_only: bool = False
) -> None:
    """Writes the active LoRA adapters of a model as one GGUF file, for llama.cpp's `--lora`.

    Args:
        model: a `PeftModel`, or a transformers model after `add_adapter`. It may be packed or dense, and lack a head.
        path: the file to write.
        torch_only: also writes updates that llama.cpp would ignore, which only `load_adapter` then applies.

    Raises:
        TypeError: if `model` has no adapter.
        ValueError: if the adapter holds anything that such a file cannot express, or that llama.cpp would not apply;
            or if `path` is a model's file.

    Example:
        >>> tuned = peft.get_peft_model(tg.from_pretrained("model.gguf"), peft.LoraConfig(target_modules=["q_proj"]))
        >>> tg.save_adapter(tuned, "lora.gguf")
    """
    base: Any
    if isinstance(model, peft.PeftModel):
        base, active = model.get_base_model(), model.active_adapters
    elif isinstance(model, PreTrainedModel) and has_own_adapter(model):
        base, active = model, model.active_adapters()
    else:
        raise TypeError(f"save_adapter takes a PeftModel or a model after add_adapter, not a {type(model).__name__}")
    _check_target(Path(path))
    configs: list[Any] = [model.peft_config[adapter] for adapter in active]  # type: ignore[index]
    for config in configs:
        _check_expressible(config)
    architecture, present = architecture_of_whole(base), source_file_of(base).names
    _, layouts, wanted, _ = plan(architecture, base.config, present)

    # Without `output.weight`, llama.cpp takes the embedding for a head, even in a model that has none.
    is_tied = "output" in architecture.modules.values() and "output.weight" not in {*wanted, *present}
    has_rotated_table = EMBEDDING in read_rotation(source_file_of(base).metadata, present).names
    updates: dict[str, Factors] = {}
    ignored, unplaced = [], []
    for parameter, layer in lora_layers(base):
        if not (terms := [_scaled(parameter, layer, adapter) for adapter in active if adapter in layer.r]):
            continue
        layout = layouts.get(parameter) or layouts.get(f"{base.base_model_prefix}.{parameter}")
        is_head = layer is base.get_output_embeddings()
        if (is_head and layout is None) or (is_tied and layout and layout.names == (EMBEDDING,)):
            raise ValueError(
                f"llama.cpp cannot adapt {parameter}, since the head and the embedding are tied. {_ADVICE}"
            )
        if layout and _stem(layout) in architecture.bypassed(base.config):  # Only llama.cpp would apply this update.
            continue
        if has_rotated_table and layout and layout.names == (EMBEDDING,) and not torch_only:
            raise ValueError(f"llama.cpp refuses an adapter on {parameter}, since the file holds it rotated. {_ADVICE}")
        if layout is None or not _is_applied(architecture, layout, layer):
            if not any(term.b.any() for term in terms):  # a layer that training never ran
                continue
            _refuse_tower(parameter, layout)
            ignored.append(parameter)
            if layout is None or not _is_plain_matrix(layout):
                unplaced.append(parameter)
                continue
        a, b = low_rank.summed(terms)
        updates |= low_rank.to_file(
            Factors(a, b * expert_scales(base, parameter)), layout, base.config.get_text_config()
        )
    if unplaced or (ignored and not torch_only):
        raise _ignored_error(unplaced if torch_only else ignored, could_be_ours=not unplaced)
    if not updates:
        raise ValueError("the adapter changes nothing that the model computes, so there is nothing to write")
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


def _stem(layout: Layout) -> str:
    return re.sub(r"^blk\.\d+\.|\.weight$", "", layout.names[0])


def _is_plain_matrix(layout: Layout) -> bool:
    """Whether the file holds a weight's own values, in rows that an update can follow."""
    is_recoded = any(isinstance(transform, Recoded) for transform in layout.transforms)
    return low_rank.can_follow(layout) and layout.names[0].endswith(".weight") and not is_recoded


def _is_applied(architecture: Architecture, layout: Layout, layer: Any) -> bool:
    """Whether llama.cpp adds an update as PEFT does. It loads one for any tensor, but many of its matmuls take none."""
    name = layout.names[0]
    if _stem(layout) in architecture.unadapted or name.startswith((*PREFIXES, "cls.")):
        return False
    return name == EMBEDDING if isinstance(layer, lora.Embedding) else _is_plain_matrix(layout)


def _check_target(path: Path) -> None:
    """Refuses to replace a model's file or one of its shards, which may be the only copy of the base."""
    try:
        metadata = Shard(path).header.metadata
    except (OSError, GGUFError):
        return
    if TYPE_KEY not in metadata:
        raise ValueError(f"the adapter would replace {path}, which is no adapter; give it another name")


def _refuse_tower(parameter: str, layout: Layout | None) -> None:
    if layout and layout.names[0].startswith(PREFIXES):
        raise ValueError(
            f"llama.cpp adapts no projector, and so not {parameter}; leave the towers out of the targets, as with "
            f"exclude_modules='.*(vision|visual|audio|connector|projector).*'. {_ADVICE}"
        )


def _ignored_error(parameters: list[str], could_be_ours: bool) -> ValueError:
    # Without their layers' numbers, as PEFT matches them.
    modules = sorted({re.split(r"\.\d+\.", name.removesuffix(".weight"))[-1] for name in parameters})
    ours = " With torch_only=True the file is written, for load_adapter alone." if could_be_ours else ""
    return ValueError(
        f"llama.cpp would ignore or misapply the adapter on {parameters[0]}; train it with "
        f"exclude_modules={modules}. {_ADVICE}{ours}"
    )


def _check_expressible(config: Any) -> None:
    if config.peft_type != peft.PeftType.LORA:
        raise ValueError(f"a GGUF adapter holds only LoRA, not {peft.PeftType(config.peft_type).value}. {_ADVICE}")
    used = [name for option, name in _BEYOND_THE_FORMAT.items() if getattr(config, option, None)]
    used += [f"bias={config.bias!r}"] * (config.bias != "none")
    if str(config.init_lora_weights).lower().startswith(CHANGING_THE_BASE):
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
