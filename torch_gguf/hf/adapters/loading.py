"""`load_adapter`: one of llama.cpp's LoRA files as a PEFT model."""

import os
import re
import statistics
from collections.abc import Mapping
from typing import Any

import peft
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from torch_gguf.checkpoint.tensors import map_tensors
from torch_gguf.errors import GGUFError, naming
from torch_gguf.file import GGUFFile
from torch_gguf.hf.adapters import low_rank
from torch_gguf.hf.adapters.expert_scales import expert_scales
from torch_gguf.hf.adapters.low_rank import ALPHA_KEY, EMBEDDING, TYPE_KEY
from torch_gguf.hf.architectures.aliases import architecture_of_whole
from torch_gguf.hf.architectures.regrouping import fused_parts
from torch_gguf.hf.architectures.settings import Settings
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.loading.parameters import Plan, plan
from torch_gguf.hf.source_file import source_file_of
from torch_gguf.nn.assembled import dense
from torch_gguf.peft.factors import Factors, factors_of, lora_layers

_ADAPTER = "default"


def load_adapter(model: PreTrainedModel, path: str | os.PathLike[str], *, is_trainable: bool = False) -> peft.PeftModel:
    """Loads one of llama.cpp's LoRA files onto a model. It needs PEFT.

    Args:
        model: a packed or dense transformers model. As in PEFT, it gets the new layers itself.
        path: the adapter's GGUF file.
        is_trainable: whether the adapter is to be trained further.

    Returns:
        A `PeftModel` around `model`.

    Raises:
        GGUFError: if the file is no adapter for this model, which is then unchanged.
        TypeError: if the model has an adapter already, or is of another class than the adapter's.

    Example:
        >>> tuned = tg.load_adapter(tg.from_pretrained("model.gguf"), "lora.gguf")
    """
    if not isinstance(model, PreTrainedModel) or hasattr(model, "peft_config"):
        raise TypeError("load_adapter takes a transformers model that has no adapter yet")
    architecture, file = architecture_of_whole(model), GGUFFile(path)
    is_headless = model.base_model is model and not model.config.is_encoder_decoder
    if type(model).__name__ != architecture.model_class and not is_headless:
        raise TypeError(f"a {architecture.name} adapter is for {architecture.model_class}, not {type(model).__name__}")
    with naming(file.path):
        alpha = _read_alpha(file.metadata, architecture)
        stored = _read_pairs(map_tensors(file), alpha)
        layout = plan(architecture, model.config, {*stored, *source_file_of(model).names & {"output.weight"}})
        updates = _by_parameter(stored, layout, model.config.get_text_config())
        skeleton: Any = layout.skeleton
        if type(model).__name__ != architecture.model_class:
            prefix, skeleton = f"{model.base_model_prefix}.", skeleton.base_model
            if on_head := [name for name in updates if not name.startswith(prefix)]:
                raise GGUFError(f"the adapter changes {on_head[0]}, which a {type(model).__name__} lacks")
            updates = {name.removeprefix(prefix): update for name, update in updates.items()}

    tuned = peft.get_peft_model(model, _config_for(model, skeleton, updates, alpha, is_trainable))
    with torch.no_grad():
        for parameter, layer in lora_layers(model):
            a, b = factors_of(layer, _ADAPTER)
            a.copy_(updates[parameter].a)
            b.copy_(updates[parameter].b / expert_scales(model, parameter) / layer.scaling[_ADAPTER])
    return tuned.train(model.training and is_trainable)  # type: ignore[return-value]


def _read_alpha(metadata: Mapping[str, Any], architecture: Architecture) -> float:
    keys = Settings(metadata, "")
    if keys.optional(TYPE_KEY, str) != "lora":
        raise GGUFError("this is not a LoRA adapter")
    if (theirs := keys.get("general.architecture", str)) not in (architecture.name, architecture.stands_for):
        raise GGUFError(f"the adapter is for the architecture {theirs!r:.50}, but the model is {architecture.name!r}")
    if "adapter.alora.invocation_tokens" in keys:
        raise GGUFError("this is an activated LoRA, which is not supported")
    return keys.get(ALPHA_KEY, float, 0.0)


def _read_pairs(tensors: Mapping[str, Tensor], alpha: float) -> dict[str, Factors]:
    """Reads the two factors of each update in a file, with llama.cpp's scale folded into `b`."""
    pairs = {}
    for tensor in tensors:
        name = re.sub(r"\.lora_[ab]$", "", tensor)
        if name == tensor or not {f"{name}.lora_a", f"{name}.lora_b"} <= tensors.keys():
            raise GGUFError(f"tensor {tensor!r:.100} is not one of a pair, lora_a and lora_b")
        if name not in pairs:
            a, b = (dense(tensors[f"{name}.lora_{side}"], None, torch.float64) for side in "ab")
            a, b = torch.atleast_2d(a, b)
            if not (a.numel() and b.numel() and a.isfinite().all() and b.isfinite().all()):
                raise GGUFError(f"the factors of {name!r:.100} are empty, or not finite")
            pairs[name] = Factors(a.mT if name == EMBEDDING else a, b * (alpha / b.shape[-1] if alpha else 1))
    if not pairs:
        raise GGUFError("the adapter holds no tensors")
    return pairs


def _by_parameter(stored: Mapping[str, Factors], layout: Plan, config: Any) -> dict[str, Factors]:
    wanted = layout.wanted
    left: dict[str, Factors] = {}
    for name, (a, b) in stored.items():
        parts = [name] if name in wanted else fused_parts(name)
        if not parts or not all(part in wanted and wanted[part].dim() > 1 for part in parts):
            raise GGUFError(f"the model has no matrix {name!r:.100}")
        *experts, _, columns = wanted[parts[0]].shape
        rows = [wanted[part].shape[-2] for part in parts]
        if name == EMBEDDING:  # whose inputs are the tokens
            columns, rows = rows[0], [columns]
        if (a.shape, b.shape) != ((*experts, b.shape[-1], columns), (*experts, sum(rows), b.shape[-1])):
            shape = (*experts, sum(rows), columns)
            raise GGUFError(f"the factors of {name!r}, {tuple(b.shape)} and {tuple(a.shape)}, do not make {shape}")
        left |= {part: Factors(a, run) for part, run in zip(parts, b.split(rows, -2), strict=True)}

    updates = {}
    for parameter, place in layout.layouts.items():
        if low_rank.can_follow(place) and (own := {name: left.pop(name) for name in place.names if name in left}):
            update = low_rank.joined(own, {name: wanted[name] for name in place.names})
            updates[parameter] = low_rank.from_file(update, place, config)
    if left:
        raise GGUFError(f"PEFT cannot express an adapter on {min(left)!r}")
    return updates


def _config_for(
    model: PreTrainedModel, skeleton: nn.Module, updates: Mapping[str, Factors], alpha: float, is_trainable: bool
) -> peft.LoraConfig:
    modules, parameters, ranks = [], [], {}
    for name, update in updates.items():
        path = name.rpartition(".")[0]
        if isinstance(skeleton.get_submodule(path), nn.Linear | nn.Embedding | Conv1D):
            modules.append(path)
            ranks[path] = update.rank
        else:
            parameters.append(name)
            ranks[name] = update.rank
    rank = statistics.mode(ranks.values())
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    return peft.LoraConfig(
        r=rank,
        lora_alpha=alpha or rank,  # type: ignore[arg-type]
        rank_pattern={re.escape(name): own for name, own in ranks.items() if own != rank},
        target_modules=modules,
        target_parameters=parameters or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in skeleton.modules()),
        task_type=task if model.can_generate() else "FEATURE_EXTRACTION",
        inference_mode=not is_trainable,
    )
