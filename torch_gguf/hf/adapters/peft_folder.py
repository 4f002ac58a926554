"""Reads an adapter that PEFT saved, and applies it to a model. It raises unless every weight fits."""

import copy
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
from peft.tuners.tuners_utils import check_target_module_exists
from torch import Tensor, nn

from torch_gguf.hf.loading.adapter_base import why_misscaled
from torch_gguf.hf.loading.dequantizing import make_dense
from torch_gguf.nn.assembled import Assembled, held_weight
from torch_gguf.peft.fit import PREFIX, misfit
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.movement import holds

# Where multimodal classes keep the text model. The last is Llama 4's, and that of any class before transformers 4.52.
_TEXT_MODELS = ("model.language_model.", "model.text_model.", "language_model.model.")
_TOWERS = re.compile(r"(^|\.)(visual|vision_\w+|audio_tower|multi_modal_projector|connector|embed_(vision|audio))\.")
# These initializations change the base. The first kind is repeated from its weights, and the second needs data.
_FROM_WEIGHTS, _FROM_DATA = ("pissa", "olora"), ("corda", "lora_ga", "astra", "loftq")
CHANGING_THE_BASE = _FROM_WEIGHTS + _FROM_DATA
_WHOLE_WEIGHTS = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")


class SavedAdapter(NamedTuple):
    folder: Path
    config: Any
    weights: dict[str, Tensor]  # by the names in the model that it was made over

    @property
    def is_for_multimodal(self) -> bool:
        return any(name.startswith(_TEXT_MODELS) or _TOWERS.search(name) for name in self.weights)

    @property
    def changes_towers(self) -> bool:
        """Whether the towers were trained. Targets such as `q_proj` match them too, but text leaves `lora_B` zero."""
        towers = {name: weight for name, weight in self.weights.items() if _TOWERS.search(name)}
        return any(".lora_" not in name or (".lora_B." in name and weight.any()) for name, weight in towers.items())


def read_folder(folder: Path) -> SavedAdapter:
    if not (folder / "adapter_config.json").is_file():
        raise FileNotFoundError(f"{folder} holds no adapter_config.json, so it is no adapter that PEFT saved")
    if not any((folder / f"adapter_model.{suffix}").is_file() for suffix in ("safetensors", "bin")):
        raise FileNotFoundError(f"{folder} holds no adapter_model.safetensors")  # PEFT would ask the Hub for it.
    config: Any = peft.PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise ValueError(f"the adapter in {folder} acts on the prompt, so only PEFT's own PeftModel can run it")
    if (initialization := _initialization(config)).startswith(_FROM_DATA):
        raise ValueError(
            f"the adapter in {folder} is for a base that {initialization} has changed; save it as plain LoRA, with "
            "path_initial_model_for_weight_conversion, or merge it there and call save_model"
        )
    if initialization.startswith("pissa_niter"):
        raise ValueError(
            f"the adapter in {folder} is for a base that {initialization} has changed at random, which cannot be "
            "repeated; save it as plain LoRA, with path_initial_model_for_weight_conversion, or accept an "
            'approximation by setting init_lora_weights to "pissa" in its adapter_config.json'
        )
    weights = peft.load_peft_weights(str(folder), device="cpu")
    if broken := [name for name, weight in weights.items() if not weight.isfinite().all()]:
        raise ValueError(f"the adapter in {folder} holds NaN or infinity, in {broken[0]}")
    return SavedAdapter(folder, config, {name.removeprefix(PREFIX): weight for name, weight in weights.items()})


def apply_saved(model: Any, adapter: SavedAdapter, is_trainable: bool = False) -> peft.PeftModel:
    """Puts the adapter's layers into the model, and gives the model the vocabulary size that it was trained with."""
    if cause := why_misscaled(model, adapter.config):
        raise _for_another_model(adapter, cause)
    adapter = _in_names_of(model, adapter)
    _resize(model, adapter)
    _unpack_what_changes(model, adapter)
    config = copy.deepcopy(adapter.config)
    config.inference_mode, config.base_model_name_or_path = not is_trainable, None
    weights = {PREFIX + name: weight for name, weight in adapter.weights.items()}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # advice for training, which is over
            tuned: Any = peft.get_peft_model(model, config)
        report: Any = peft.set_peft_model_state_dict(tuned, weights)
    except KeyError as error:
        raise _for_another_model(adapter, f"it lacks {error}") from None
    except (RuntimeError, ValueError) as error:
        raise _for_another_model(adapter, " ".join(str(error).split())[:300]) from None
    if cause := misfit(tuned, "default", report):
        raise _for_another_model(adapter, cause)
    return tuned.train(model.training and is_trainable)


def untie(head: Any, embedding: Any) -> None:
    """Gives the head a weight of its own, so that writing to either leaves the other alone."""
    if head is not None and head.weight is embedding.weight and not isinstance(head.weight, GGUFTensor):
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)


def _for_another_model(adapter: SavedAdapter, cause: str) -> ValueError:
    return ValueError(f"the adapter in {adapter.folder} is for another model: {cause}")


def _initialization(config: Any) -> str:
    return str(getattr(config, "init_lora_weights", "")).lower()


def _in_names_of(model: Any, adapter: SavedAdapter) -> SavedAdapter:
    """Renames an adapter of the multimodal class, or of the class without a head, for the text model."""
    is_whole, ours = hasattr(model.config, "vision_config"), f"{model.base_model_prefix}."
    if is_whole and not adapter.is_for_multimodal:
        raise ValueError(f"{adapter.folder} has the text model's names; write it as GGUF with save_adapter first")
    if not is_whole and adapter.is_for_multimodal:
        if adapter.changes_towers:
            raise ValueError(f"the adapter in {adapter.folder} changes the towers, so the model needs its projector")
        weights = {name: weight for name, weight in adapter.weights.items() if not _TOWERS.search(name)}
        theirs = next((each for each in _TEXT_MODELS if any(name.startswith(each) for name in weights)), ours)
        return _renamed(model, adapter._replace(weights=weights), theirs, ours)
    firsts = {name.partition(".")[0] for name in adapter.weights}
    if firsts.isdisjoint(dict(model.named_children())) and firsts <= dict(model.base_model.named_children()).keys():
        return _renamed(model, adapter, "", ours)
    return adapter


def _renamed(model: Any, adapter: SavedAdapter, theirs: str, ours: str) -> SavedAdapter:
    """Renames an adapter that has the text model's body at the path `theirs`, for a model that has it at `ours`.

    Patterns are matched against the adapter's names.
    """
    beside = theirs.removesuffix(ours) if theirs.endswith(f".{ours}") else ""  # the path of the head's parent

    def their_name(name: str) -> str:
        return theirs + name.removeprefix(ours) if name.startswith(ours) else beside + name

    def our_name(name: str) -> str:
        return ours + name.removeprefix(theirs) if name.startswith(theirs) else name.removeprefix(beside)

    def suffix(name: str) -> str:
        return re.sub(r"^.*(language|text)_model\\?\.(model\\?\.)?|^\^", "", name)

    config = copy.deepcopy(adapter.config)
    if config.target_modules and config.target_modules != "all-linear":
        config.target_modules = set(_targets(model, config, their_name))
    config.task_type = config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    for option in ("modules_to_save", "target_parameters", "rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(value := getattr(config, option, None), dict):
            setattr(config, option, {suffix(name): each for name, each in value.items()})
        elif value and isinstance(value[0], str):
            setattr(config, option, [suffix(name) for name in value])
    return SavedAdapter(adapter.folder, config, {our_name(name): each for name, each in adapter.weights.items()})


def _targets(model: Any, config: Any, rename: Callable[[str], str] = str) -> list[str]:
    if config.target_modules == "all-linear":
        head = model.get_output_embeddings()
        return [path for path, module in model.named_modules() if isinstance(module, nn.Linear) and module is not head]
    return [path for path, _ in model.named_modules() if path and check_target_module_exists(config, rename(path))]


def _ends(model: Any) -> list[str]:
    """The paths of the embedding, and of the head if there is one."""
    paths = {module: path for path, module in model.named_modules()}
    return [paths[end] for end in (model.get_input_embeddings(), model.get_output_embeddings()) if end is not None]


def _whole_weight(adapter: SavedAdapter, path: str) -> Tensor | None:
    return next((adapter.weights[name] for end in _WHOLE_WEIGHTS if (name := f"{path}.{end}") in adapter.weights), None)


def _resize(model: Any, adapter: SavedAdapter) -> None:
    """Gives the model the adapter's vocabulary size. Raises if the adapter lacks the rows of the new tokens."""
    paths, was = _ends(model), len(model.get_input_embeddings().weight)
    tokens = getattr(adapter.config, "trainable_token_indices", None) or []
    trained = {path: set(tokens if path == paths[0] else ()) for path in paths}
    if isinstance(tokens, dict):
        trained = {path: {id for name in tokens if path.endswith(name) for id in tokens[name]} for path in paths}
    whole = {path: weight for path in paths if (weight := _whole_weight(adapter, path)) is not None}
    factors = (adapter.weights.get(f"{paths[0]}.lora_embedding_A"), adapter.weights.get(f"{paths[-1]}.lora_B.weight"))
    sizes = [
        *map(len, whole.values()),
        *(f.shape[dim] for f, dim in zip(factors, (1, 0), strict=True) if f is not None),
    ]
    if (size := max(sizes, default=max(was, *(max(ids, default=0) + 1 for ids in trained.values())))) == was:
        return

    known = {path for path in paths if path in whole or trained[path] >= set(range(was, size))}
    is_tied = held_weight(model.get_submodule(paths[0])) is held_weight(model.get_submodule(paths[-1]))
    copies = {path for path in paths if path.endswith(tuple(getattr(adapter.config, "modules_to_save", None) or ()))}
    if is_tied and (known - copies or (known and getattr(adapter.config, "ensure_weight_tying", False))):
        known = set(paths)
    if unknown := [path for path in paths if path not in known]:
        raise ValueError(
            f"the adapter in {adapter.folder} was trained with {size} tokens, but the model has {was}, and it lacks "
            f"the new rows of {unknown[0]}; save it with save_embedding_layers=True"
        )
    model.resize_token_embeddings(size, mean_resizing=False)


def _unpack_what_changes(model: Any, adapter: SavedAdapter) -> None:
    """Makes dense the layers whose weight the adapter replaces, or whose initialization changes that."""
    paths = _targets(model, adapter.config) if _initialization(adapter.config).startswith(_FROM_WEIGHTS) else []
    ends = {path: weight for path in _ends(model) if (weight := _whole_weight(adapter, path)) is not None}
    for path, values in ends.items():
        if isinstance(layer := model.get_submodule(path), Assembled):
            paths += [] if layer.holds(values) else [path]
        elif isinstance(layer.weight, GGUFTensor) and not holds(layer.weight, values):
            paths.append(path)
    if paths:
        make_dense(model, map(model.get_submodule, paths))
    if len(ends) == 2 and not torch.equal(*ends.values()) and not getattr(adapter.config, "modules_to_save", None):
        untie(model.get_output_embeddings(), model.get_input_embeddings())
