"""Model classes that compute what a supported one does under another name, and are saved as that one."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers
from accelerate.utils import align_module_device
from torch import nn

from torch_gguf.hf.architectures import (
    ARCHITECTURES,
    architecture_of_config,
    architecture_of_model,
    architecture_to_save,
    model_class_of,
    projections,
)
from torch_gguf.hf.architectures.projectors import projector_of_config
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.source_file import set_source_file, source_file_of
from torch_gguf.internals.of_torch import own_children, with_children
from torch_gguf.nn.copying import shallow_tree


class _Alias(NamedTuple):
    name: str  # of the architecture
    model_class: str
    # These change the attributes of the config, and then give the modules by their names in our class.
    settle: Callable[[dict[str, Any]], None] = lambda settings: None
    modules: Callable[[Any], dict[str, nn.Module]] = lambda model: dict(model.named_children())
    keeps_its_rope: bool = False  # whether our class takes its RoPE as it is, with any sections for an image's axes


def _text_modules(model: Any) -> dict[str, nn.Module]:
    projector = projector_of_config(model.config)
    path = projector.text_path if projector else "model.language_model"
    if model.base_model is model:
        return {"model": model.get_submodule(path.removeprefix("model."))}
    return {"model": model.get_submodule(path), "lm_head": model.lm_head}


def _decoder_modules(model: Any) -> dict[str, nn.Module]:
    return {"model": model} if model.base_model is model else dict(model.named_children())


def _skip_padded_positions(settings: dict[str, Any]) -> None:
    settings["max_position_embeddings"] -= settings["pad_token_id"] + 1


def _roberta_modules(model: Any) -> dict[str, nn.Module]:
    """Rearranges RoBERTa's modules as BERT's.

    RoBERTa counts positions from just after its padding token's id, and keeps its pooler in the classifier.
    """
    embeddings = model.base_model.embeddings
    with align_module_device(embeddings.position_embeddings):  # It may be offloaded.
        table = embeddings.position_embeddings.weight.detach()[model.config.pad_token_id + 1 :]
    shifted = own_children(embeddings) | {"position_embeddings": nn.Embedding.from_pretrained(table)}
    modules = {"embeddings": with_children(embeddings, shifted), "encoder": model.base_model.encoder}
    if not _classifies(model):
        return modules
    head = {"bert.pooler.dense": model.classifier.dense, "classifier": model.classifier.out_proj}
    return {f"bert.{name}": module for name, module in modules.items()} | head


def _classifies(model: Any) -> bool:
    return type(model).__name__.endswith("ForSequenceClassification")


def _count_dense_layers(settings: dict[str, Any]) -> None:
    kinds = settings.pop("mlp_layer_types")
    settings["first_k_dense_replace"] = count = kinds.count("dense")
    if "dense" in kinds[count:]:
        raise ValueError("a deepseek2 file cannot express a dense layer after one with experts")


def _glm_heads(settings: dict[str, Any]) -> None:
    settings.update(attention_bias=True, head_dim=settings["hidden_size"] // settings["num_attention_heads"])


def _plain_gemma4(settings: dict[str, Any]) -> None:
    settings.update(hidden_size_per_layer_input=0, enable_moe_block=False)


def _unscaled_head(settings: dict[str, Any]) -> None:
    settings["tie_word_embeddings"] = False  # which is how T5's config says so


_ROBERTA = _Alias("bert", "BertModel", _skip_padded_positions, _roberta_modules)
_ALIASES = {
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), _ROBERTA),
    "mt5": _Alias("t5", "T5ForConditionalGeneration", _unscaled_head),
    "glm4_moe_lite": _Alias("deepseek2", "DeepseekV3ForCausalLM", _count_dense_layers, _decoder_modules),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), _Alias("qwen2vl", "Qwen2ForCausalLM", modules=_text_modules)),
    "qwen3_vl": _Alias("qwen3vl", "Qwen3ForCausalLM", modules=_text_modules),
    "qwen3_vl_moe": _Alias(
        "qwen3vlmoe", "Qwen3MoeForCausalLM", lambda settings: settings.update(norm_topk_prob=True), _text_modules
    ),
    "glm4v": _Alias("glm4", "Glm4ForCausalLM", _glm_heads, _text_modules),
    "glm4v_moe": _Alias("glm4moe", "Glm4MoeForCausalLM", modules=_text_modules),
    "qwen4_moe": _Alias("qwen4exp", "Qwen4ExpForCausalLM", modules=_text_modules, keeps_its_rope=True),
    "qwen4_moe_text": _Alias("qwen4exp", "Qwen4ExpForCausalLM", modules=_decoder_modules),
    "minimax_m3_vl": _Alias("minimax-m3", "MiniMaxM3VLForCausalLM", modules=_text_modules, keeps_its_rope=True),
    "gemma4_unified": _Alias("gemma4", "Gemma4ForCausalLM", _plain_gemma4, _text_modules, keeps_its_rope=True),
    "gemma4_unified_text": _Alias("gemma4", "Gemma4ForCausalLM", _plain_gemma4, _decoder_modules),
}


def is_alias(config: transformers.PreTrainedConfig) -> bool:
    return config.model_type in _ALIASES


def architecture_of_whole(model: Any) -> Architecture:
    """A model's architecture under the model's own names, with its towers if it has any."""
    if (projector := projector_of_config(model.config)) is None:
        return architecture_of_model(model)
    joined = projector.joined(_text_architecture(model), model.config)
    return replace(joined, model_class=name) if (name := type(model).__name__) in projector.also_saves else joined


def _text_architecture(model: Any) -> Architecture:
    if alias := _ALIASES.get(model.config.model_type):
        return _architecture_of(alias)
    return architecture_of_model(model, None if _is_always_whole(model) else model.config.text_config)


def _is_always_whole(model: Any) -> bool:
    """Whether the text model alone has this class too."""
    return any(each.other_configs and each.model_class == type(model).__name__ for each in ARCHITECTURES)


def _architecture_of(alias: _Alias) -> Architecture:
    named = [each for each in ARCHITECTURES if (each.name, each.model_class) == alias[:2]]
    return named[0 if alias.name == "glm4" else -1]  # GLM's for images comes first.


def as_saved(model: Any) -> tuple[Architecture, Any]:
    """Returns a model's architecture, and the model rearranged as that one's class.

    The result shares the model's modules. It is for saving, and not meant to run.
    """
    if projector_of_config(model.config) and _is_always_whole(model):
        architecture, twin = architecture_to_save(model), shallow_tree(model)
        architecture.adjust(twin)  # which takes the towers away
        return architecture, twin
    if projector_of_config(model.config) and not is_alias(model.config):
        architecture = architecture_to_save(model, model.config.text_config)
        return architecture, _twin(
            architecture, copy.deepcopy(model.config.text_config), model, _text_modules(model), {}
        )
    if not is_alias(model.config):
        architecture = architecture_to_save(model)
        if architecture.name == "gemma-embedding":  # which the class with a head can be configured as too
            return architecture, model.base_model
        is_bare = model.base_model is model and not (model.can_generate() or model.config.is_encoder_decoder)
        if not is_bare or isinstance(model, model_class_of(architecture)):
            return architecture, model
        if not model_class_of(architecture).can_generate():  # Its config is a classifier's.
            decoder = architecture.model_class.replace("SequenceClassification", "CausalLM")
            architecture = architecture_of_config(model.config, decoder)
        return architecture, _in_class_with_head(architecture, model)

    alias = _ALIASES[model.config.model_type]
    if alias is _ROBERTA and _classifies(model):
        alias = alias._replace(model_class="BertForSequenceClassification")
    elif type(model).__name__ == "MT5EncoderModel":
        alias = alias._replace(name="t5encoder", model_class="T5EncoderModel")
    elif alias is _ROBERTA and type(model).__name__.endswith(("Classification", "Answering", "Choice")):
        raise ValueError(f"a bert file has no place for the head of a {type(model).__name__}")
    architecture = _architecture_of(alias)

    text = model.config.text_config if hasattr(model.config, "text_config") else model.config
    settings = {name: value for name, value in text.to_dict().items() if name not in ("model_type", "architectures")}
    alias.settle(settings)
    keys = {} if alias.keeps_its_rope else _keys_for_images(model.config, settings.get("rope_parameters") or {})
    config = model_class_of(architecture).config_class(**settings)
    return architecture, _twin(architecture, config, model, alias.modules(model), keys)


def _in_class_with_head(architecture: Architecture, model: Any) -> Any:
    """Wraps a base model such as `Qwen3Model` in its causal class, which files describe. It gets no head."""
    after_pooling = {name: module for name, module in model.named_children() if name in projections.NAMES}
    inner = with_children(model, {name: module for name, module in model.named_children() if name not in after_pooling})
    modules = {model.base_model_prefix: inner, **after_pooling}
    return _twin(architecture, copy.deepcopy(model.config), model, modules, {})


def _twin(architecture: Architecture, config: Any, model: Any, modules: dict[str, nn.Module], keys: dict) -> Any:
    is_headless = model.base_model is model and model_class_of(architecture).can_generate() and not model.can_generate()
    if is_headless or hasattr(model.config, "text_config"):
        config.tie_word_embeddings = is_headless or "lm_head.weight" in model.all_tied_weights_keys
    with torch.device("meta"):
        twin = model_class_of(architecture)(config, **architecture.arguments)
    for path, module in modules.items():
        twin.set_submodule(path, module)
    twin.name_or_path = model.name_or_path
    if is_headless:
        twin.set_output_embeddings(None)
    elif twin.can_generate():
        twin.generation_config = model.generation_config
    source_file = source_file_of(model)
    own = {key.replace("{}", architecture.name): value for key, value in {**source_file.metadata, **keys}.items()}
    set_source_file(twin, replace(source_file, metadata=own, projector=None))
    return twin


def _keys_for_images(config: Any, rope: dict[str, Any]) -> dict[str, Any]:
    """Takes out of `rope` the keys that llama.cpp needs to join the text model with a projector."""
    if not hasattr(config, "vision_config"):
        return {}
    rope.pop("mrope_interleaved", None)
    keys: dict[str, Any] = {"{}.rope.dimension_sections": [*rope.pop("mrope_section", (24, 20, 20)), 0]}
    if deep := getattr(config.vision_config, "deepstack_visual_indexes", None):
        keys["{}.n_deepstack_layers"] = len(deep)
    return keys
