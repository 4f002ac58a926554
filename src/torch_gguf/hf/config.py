"""A file's metadata as a transformers config, and back. No setting is ignored or left to a class's default."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures import model_class_of
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.rope import read_rope, write_rope
from torch_gguf.hf.settings import Settings
from torch_gguf.hf.tokenizer.vocabulary import special_token_ids

# These say how a model was made or how to use its output, and change nothing in it.
_DESCRIPTIVE_KEYS = {"rope.scaling.finetuned", "tensor_data_layout", "pooling_type"}


def read_config(
    architecture: Architecture, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> PreTrainedConfig:
    settings = Settings(metadata, f"{architecture.name}.")
    if settings.optional("expert_count", int):
        raise GGUFError(f"this {architecture.name} model is a mixture of experts, which is not supported")
    settings.require("attention.causal", True)

    values = _read_keys(architecture, settings)
    _check_plausible(values, tensors)
    values["vocab_size"] = _read_vocab_size(settings, tensors)
    values["rope_parameters"] = read_rope(settings, tensors, values["head_dim"], values["max_position_embeddings"])
    _refuse_unread(settings)

    present = {part for name in tensors for part in architecture.parts(name)}
    values |= {attribute: tensor in present for attribute, tensor in architecture.flags.items()}
    return model_class_of(architecture).config_class(
        **values,
        **architecture.fixed,
        **special_token_ids(metadata, values["vocab_size"]),
        tie_word_embeddings="output.weight" not in present,
        architectures=[architecture.model_class],
    )


def write_config(architecture: Architecture, config: PreTrainedConfig) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata that describes a model, and the tensors that hold the rest of its settings."""
    architecture.check_expressible(config)
    values: dict[str, Any] = {}
    keys = {"vocab_size": config.vocab_size}
    for key in architecture.keys:
        value = getattr(config, key.attribute, None)
        values[key.attribute] = value = key.default(values) if value is None and key.default else value
        if value is not None:
            keys[key.name] = key.kind(value)
    rope_keys, tensors = write_rope(config.rope_parameters, values["head_dim"], values["max_position_embeddings"])
    return {f"{architecture.name}.{name}": value for name, value in (keys | rope_keys).items()}, tensors


def _read_keys(architecture: Architecture, settings: Settings) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key in architecture.keys:
        if key.default and not settings.optional(key.name, key.kind):  # zero means unset
            values[key.attribute] = key.default(values)
        elif key.attribute in values:
            settings.require(key.name, values[key.attribute])
        else:
            values[key.attribute] = settings.positive(key.name, key.kind)
    return values


def _check_plausible(values: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Catches what would make building even an empty model slow, or fail far from the cause."""
    heads, kv_heads, head_dim = values["num_attention_heads"], values["num_key_value_heads"], values["head_dim"]
    if not any(name.startswith(f"blk.{values['num_hidden_layers'] - 1}.") for name in tensors):
        raise GGUFError(f"block_count is {values['num_hidden_layers']}, but the last layer's tensors are missing")
    if values["num_hidden_layers"] > len(tensors):
        raise GGUFError(f"block_count is {values['num_hidden_layers']}, but there are only {len(tensors)} tensors")
    if heads % kv_heads or head_dim % 2 or not 0 < heads * head_dim < 2**31:
        raise GGUFError(f"attention cannot have {heads} heads of size {head_dim} over {kv_heads} key-value heads")


def _read_vocab_size(settings: Settings, tensors: Mapping[str, Tensor]) -> int:
    # The embedding decides: the key is often absent, and stale where tokens were added later.
    settings.optional("vocab_size", int)
    embedding = tensors.get("token_embd.weight")
    if embedding is None or embedding.ndim != 2 or not embedding.numel():
        raise GGUFError("tensor 'token_embd.weight' is missing, or is not a matrix")
    return len(embedding)


def _refuse_unread(settings: Settings) -> None:
    for key, value in settings.unread().items():
        if not value or key in _DESCRIPTIVE_KEYS:
            continue
        if key.startswith(("attention.", "rope.")) or _is_standard(key):
            raise settings.error(key, f"is {value!r:.50}, a setting that transformers cannot express for this model")
        warnings.warn(f"ignoring the key {settings.prefix + key!r:.200}, which GGUF does not define", stacklevel=2)


def _is_standard(key: str) -> bool:
    from gguf import Keys  # slow to import, and most files leave no key unread

    sections = (section for section in vars(Keys).values() if isinstance(section, type))
    return any(f"{{arch}}.{key}" in vars(section).values() for section in sections)
