"""What we need from transformers' private API. Nothing here imports it, so every layer may use this module."""

from collections.abc import Collection
from typing import Any

# Arguments that transformers passes to the functions that `enable` wraps.
ADAPTER_FOLDER = "_adapter_model_path"  # among `adapter_kwargs`, if the name was that of an adapter
PIPELINE_TASK = "_from_pipeline"
RAISES_IF_MISSING = "_raise_exceptions_for_missing_entries"  # of `cached_file`


def attention_of(config: Any) -> str:
    """The attention in use, such as "sdpa". The public API can only set it."""
    return config._attn_implementation


def was_quantized(config: Any) -> bool:
    """Whether a quantizer loaded the model. Falcon-Mamba then calls `dt_proj`, even after `dequantize()`."""
    return hasattr(config, "_is_quantized")


def runs_on_static_cache(model: Any) -> bool:
    """Whether transformers vouches that a class's forward has no branch on its tensors' values."""
    return model._can_compile_fullgraph


def unsplittable_classes(model: Any) -> Collection[str]:
    """The names of the classes whose modules a device map keeps whole."""
    return model._no_split_modules or ()


def unmoved_arguments(model: Any) -> Any:
    """The arguments, such as the cache, that accelerate must not move between devices."""
    return model._skip_keys_device_placement


def mark_initialized(thing: Any) -> None:
    """Keeps `from_pretrained` from filling a module or a tensor with random numbers."""
    thing._is_hf_initialized = True


def untie(model: Any, names: Collection[str]) -> None:
    """Makes a model forget that these weights are tied, so that `tie_weights` leaves them alone.

    T5's class ties its head whatever the config says. `tie_weights` goes by the class's list, not by the public one.
    """
    if own := (model._tied_weights_keys or {}).keys() & set(names):
        for attribute in ("_tied_weights_keys", "all_tied_weights_keys"):
            setattr(model, attribute, {name: tie for name, tie in getattr(model, attribute).items() if name not in own})


def restore_ties(model: Any) -> None:
    """Undoes `untie`."""
    vars(model).pop("_tied_weights_keys", None)
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def gate_of(experts: Any) -> Any:
    """The method by which a class of experts makes the input of `down_proj`. Llama 4's has none."""
    return getattr(experts, "_apply_gate", None)
