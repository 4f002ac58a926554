"""A file's metadata as a transformers config, and back. No setting is ignored or left to a class's default."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import PreTrainedConfig

from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures import model_class_of, projections
from torch_gguf.hf.architectures.keys import Draft, LayerCount
from torch_gguf.hf.architectures.listing import listed_tensors
from torch_gguf.hf.architectures.projectors.table import Projector
from torch_gguf.hf.architectures.rope import ROPE_TENSORS
from torch_gguf.hf.architectures.settings import Contents, Settings
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.tokenizer.vocabulary import special_token_ids

_CAUSAL = "attention.causal"

# No family that leaves one of these unread computes otherwise for it, here or in llama.cpp. Some say how to use a
# model's output. Some are sizes, which the tensors settle. Converters have written the rest for every model.
_IDLE_KEYS = re.compile(
    r"rope\.scaling\.finetuned|tensor_data_layout|pooling_type|embedding_length_out|classifier\..*|dense_\d_feat_(in|out)"
    r"|ple\.image_token_id|context_length|\w*feed_forward_length|n_deepstack_layers|rope\.dimension_sections"
    r"|use_parallel_residual|attention\.layer_norm(_rms)?_epsilon|decoder_start_token_id"
)
# Where these keys mean "no such feature". For all the others, zero does.
_NEUTRAL_VALUES = {
    _CAUSAL: (True,),
    "rope.scaling.type": ("none",),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "expert_gating_func": (0, 1),  # softmax
}
# The `gguf` package lags llama.cpp, so it does not know every key that changes what a model computes.
_MODEL_KEYS = (
    "attention.",
    "rope.",
    "expert",
    "ssm.",
    "swiglu",
    "hidden_activation",
    "final_logit",
    "loop.",
    "num_loops",
)


def read_config(architecture: Architecture, metadata: Mapping[str, Any], file: Contents) -> PreTrainedConfig:
    """The config that a file describes. Drops the tensors that only hold settings from `file`."""
    config_class = model_class_of(architecture).config_class
    values = SimpleNamespace(vocab_size=_read_vocab_size(file), tie_word_embeddings=not file.has("output.weight"))
    for setting in architecture.settings:
        setting.read(file, values)
    if architecture.listed:
        file.tensors |= listed_tensors(architecture, file.metadata, values.num_hidden_layers)
    if file.unread().get(_CAUSAL) is False and _can_be_bidirectional(values):
        values.is_causal = file.get(_CAUSAL, bool)
    _refuse_unread(file, values)
    _check_routing(file)

    layer_types = list(getattr(values, "layer_types", ()))
    with expressing(architecture):
        ids = special_token_ids(metadata, values.vocab_size)
        if isinstance(ids["eos_token_id"], list) and not takes_several_ends(config_class):
            ids["eos_token_id"] = ids["eos_token_id"][0]
        attributes = ids | vars(values) | {key: id for key, id in ids.items() if id is not None}
        if others := {name: attributes.pop(name, value) for name, value in architecture.other_configs.items()}:
            attributes = {"text_config": attributes, "tie_word_embeddings": values.tie_word_embeddings, **others}
        config = config_class(**attributes, architectures=[architecture.model_class])
        if layer_types and config.get_text_config().layer_types != layer_types:
            raise ValueError(f"it has no layers of the types {layer_types}")
    return config


def takes_several_ends(config_class: type[PreTrainedConfig]) -> bool:
    """Whether a config's `eos_token_id` may be a list. Inkling's may not, though its generation config's may."""
    field = getattr(config_class, "__dataclass_fields__", {}).get("eos_token_id")
    return field is None or "list" in str(field.type)


def skip_config(architecture: Architecture, file: Contents) -> None:
    """Drops the tensors that only hold settings from `file`, for a caller who brings a config."""
    file.take(ROPE_TENSORS)
    values = SimpleNamespace()
    for setting in architecture.settings:
        if isinstance(setting, LayerCount):
            setting.read(file, values)
    if architecture.listed:
        file.tensors |= listed_tensors(architecture, file.metadata, values.num_hidden_layers)


def write_config(
    architecture: Architecture, config: PreTrainedConfig, weights: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata that describes a model, and the tensors besides its `weights` that hold the rest of its settings."""
    if (kinds := getattr(config, "layer_types", None)) and len(kinds) != config.num_hidden_layers:
        raise ValueError(
            f"the config has {len(kinds)} layer_types for {config.num_hidden_layers} layers; if layers were pruned, "
            "drop their types too"
        )
    file = Draft({"vocab_size": config.vocab_size} | projections.keys_of(weights), dict(weights))
    if last := [weights[name] for name in projections.TENSORS if name in weights]:
        file.keys["embedding_length_out"] = len(last[-1])
    for setting in architecture.settings:
        setting.write(config, file)
    is_causal = getattr(config, "is_causal", True) is not False
    if _CAUSAL not in file.keys and (not is_causal or getattr(config, "use_bidirectional_attention", 0) in (1, "all")):
        if not _can_be_bidirectional(config):
            raise ValueError(f"a {architecture.name} file cannot express this model's bidirectional attention")
        file.keys[_CAUSAL] = False
    keys = {f"{architecture.name}.{name}": value for name, value in file.keys.items()}
    return keys, {name: tensor for name, tensor in file.tensors.items() if name not in weights}


@contextlib.contextmanager
def expressing(architecture: Architecture | Projector) -> Iterator[None]:
    """Turns the errors by which transformers rejects a file's settings into `GGUFError`."""
    try:
        yield
    except GGUFError:
        raise
    except (ArithmeticError, AssertionError, RuntimeError, StrictDataclassError, TypeError, ValueError) as error:
        raise GGUFError(f"{architecture.model_class} cannot express the file's settings: {error}") from error


def _can_be_bidirectional(config: Any) -> bool:
    """Whether a decoder has only plain attention. transformers and llama.cpp differ on what a window then sees."""
    kinds = set(getattr(config, "layer_types", None) or ())
    return (
        hasattr(config, "rope_parameters") and kinds <= {"full_attention"} and not getattr(config, "sliding_window", 0)
    )


def _read_vocab_size(file: Contents) -> int:
    # The embedding decides: the key is often absent, and stale where tokens were added later.
    file.skip("vocab_size")
    embedding = file.tensors.get("token_embd.weight")
    if embedding is None or embedding.ndim != 2 or not embedding.numel():
        raise GGUFError("tensor 'token_embd.weight' is missing, or is not a matrix")
    return len(embedding)


def _check_routing(file: Settings) -> None:
    """Checks the counts of experts and their groups.

    transformers would find these faults only in the first forward pass.
    """
    keys = ("expert_count", "expert_used_count", "expert_group_count", "expert_group_used_count")
    experts, chosen, groups, chosen_groups = (file.optional(key, int) or 1 for key in keys)
    if not file.optional("expert_count", int):
        return
    if experts > 1:
        file.positive("expert_used_count", int)
    if experts % groups or chosen_groups > groups or chosen > experts // groups * chosen_groups:
        raise GGUFError(f"a token cannot use {chosen} of {experts} experts, from {chosen_groups} of {groups} groups")


def _is_irrelevant(key: str, value: Any, file: Settings, config: SimpleNamespace) -> bool:
    """Whether a key adjusts something that this model does not have."""
    if key.startswith(("rope.scaling.yarn_", "rope.scaling.original_")):
        return file.optional("rope.scaling.type", str) != "yarn"
    if key.startswith("rope."):
        return not hasattr(config, "rope_parameters")
    if key.startswith(("expert_", "leading_dense_")):
        return not file.optional("expert_count", int)
    if key == "attention.sliding_window":
        return isinstance(value, int) and value >= getattr(config, "max_position_embeddings", value + 1)
    return key.startswith("attention.") and not hasattr(config, "num_attention_heads")


def _refuse_unread(settings: Settings, config: SimpleNamespace) -> None:
    for key, value in settings.unread().items():
        is_neutral = value in _NEUTRAL_VALUES[key] if key in _NEUTRAL_VALUES else not value
        if is_neutral or _IDLE_KEYS.fullmatch(key) or _is_irrelevant(key, value, settings, config):
            continue
        if key.startswith(_MODEL_KEYS) or _is_standard(key):
            raise settings.error(key, f"is {value!r:.50}, a setting that transformers cannot express for this model")
        warnings.warn(f"ignoring the key {settings.prefix + key!r:.200}, which GGUF does not define", stacklevel=2)


def _is_standard(key: str) -> bool:
    from gguf import Keys  # slow to import, and most files leave no key unread

    sections = (section for section in vars(Keys).values() if isinstance(section, type))
    return any(f"{{arch}}.{key}" in vars(section).values() for section in sections)
