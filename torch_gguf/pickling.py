"""What pickles call our classes and functions, so that code can move and saved models still open.

A pickle names `restore` and a key of `_HOMES`. To move something that is pickled, change its line there. Keys stay.
Only `QuantLinear` and the tensor's `rebuild` are named directly, so that `weights_only=True` can allow them.
"""

import functools
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

_HOMES = {
    "AssembledLinear": "nn.assembled:AssembledLinear",
    "AssembledEmbedding": "nn.tables:AssembledEmbedding",
    "Fp8Embedding": "nn.tables:Fp8Embedding",
    "Fp8Rows": "nn.tables:Fp8Rows",
    "ScaledRows": "nn.tables:ScaledRows",
    "Product": "nn.assembled:ScaledMatrix",
    "PackedExperts": "nn.experts:PackedExperts",
    "ScaledInputExperts": "nn.experts:ScaledInputExperts",
    "Hadamard": "nn.rotated:Hadamard",
    "RotatedLinear": "nn.rotated:RotatedLinear",
    "RotatedEmbedding": "nn.rotated:RotatedEmbedding",
    "RotatedExperts": "nn.rotated:RotatedExperts",
    "FirstToken": "nn.pooling:FirstToken",
    "_StockGlu": "nn.experts:_StockGlu",
    "_Glu": "nn.experts:Glu",
    "FusedGlu": "hf.fused.mlp:FusedGlu",
    "_ClampedSwiGlu": "nn.experts:_ClampedSwiGlu",
    "remember_type": "file.values:remember_type",
    "ParamWrapper": "peft.expert_lora:ParamWrapper",
    "_rewrite": "peft.wrappers:_rewrite",
    "_dequantize_saved_layer": "peft.wrappers:_dequantize_saved_layer",
    "_take_saved_layer": "peft.wrappers:_take_saved_layer",
    "Importance": "hf.calibration.importance:Importance",
    "NoVideos": "hf.loading.processor:NoVideos",
    "Origin": "hf.source_file:SourceFile",
    "OverflowGuard": "hf.fused.overflow:OverflowGuard",
    "Suggested": "hf.loading.sampling:Suggested",
    "PackedNames": "hf.loading.devices:PackedNames",
    "PackedConfig": "hf.loading.registration:PackedConfig",
    "PackedQuantizer": "hf.loading.registration:PackedQuantizer",
    "_Placeholders": "pickling:_Unused",
    "_memory_footprint": "nn.installing:_memory_footprint",
    "_save_only_adapters": "hf.api:save_pretrained",
    "load_adapter": "hf.loading.methods:load_adapter",
    "get_adapter_state_dict": "hf.loading.methods:get_adapter_state_dict",
    "peft_save_pretrained": "hf.loading.peft_model:save_pretrained",
    "peft_load_adapter": "hf.loading.peft_model:load_adapter",
    "image_processor": "hf.tokenizer.image_reading:reading_images",
    "resize_token_embeddings": "hf.loading.methods:resize_token_embeddings",
    "CompiledGenerate": "hf.decoding.compile:CompiledGenerate",
    "_Staged": "hf.decoding.compile:_FirstReleaseDecoder",
    "_Whole": "hf.decoding.compile:_FirstReleaseDecoder",
    "CausalLoss": "hf.fused.loss:CausalLoss",
    "BeforeLabels": "hf.fused.labels:BeforeLabels",
    "AfterLabels": "hf.fused.labels:AfterLabels",
    "fused": "hf.fused:_fused_class",
    "sharing_rotations": "hf.fused.shared_rotation:_sharing",
    "replaying": "hf.decoding.plain_calls:_blank",
    "bind": "pickling:_bind",
}
_KEYS = {f"torch_gguf.{home}": key for key, home in _HOMES.items()}

# Pickles of the first release name those keys directly, in these modules.
_FORMER_MODULES = (
    "assembled",
    "merging",
    "hf.compiled",
    "hf.devices",
    "hf.expert_lora",
    "hf.experts",
    "hf.importance",
    "hf.origin",
    "hf.quantizer",
)


def restore(key: str, *arguments: Any) -> Any:
    """Unpickles one object: the result of a function, or a blank instance of a class or of the one that it makes."""
    if key not in _HOMES:
        raise ValueError(f"this was saved by a later torch_gguf, which has a {key!r:.50}; upgrade torch_gguf")
    found = _find(key)
    found = found if isinstance(found, type) else found(*arguments)
    return object.__new__(found) if isinstance(found, type) else found


def subclass(stock: type, key: str, **methods: Any) -> type:
    """`stock` under the same name, with other `methods`. Unpickling asks the function at `key` to make it again."""

    def reduce(self: Any, protocol: int) -> Any:
        return restore, (key, stock), self.__getstate__()

    for name, method in methods.items():
        method.__signature__ = inspect.signature(getattr(stock, name))
    return type(stock.__name__, (stock,), {**methods, "__reduce_ex__": reduce, "_stock_class": stock})


class PickledByKey:
    """A base for the classes in `_HOMES`. Their subclasses are pickled as usual."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        key = _key_of(type(self))
        return (restore, (key,), self.__getstate__()) if key else super().__reduce_ex__(protocol)


class _Unused(PickledByKey):
    """Takes the place of an object that older pickles hold, and that nothing reads any more."""


class Bound(functools.partial):
    """`functools.partial`, for the functions in `_HOMES`."""

    def __reduce__(self) -> Any:
        return restore, ("bind", _key_of(self.func), *self.args), vars(self)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)


def _bind(key: str, *arguments: Any) -> Bound:
    return Bound(_find(key), *arguments)


def _key_of(thing: Callable[..., Any]) -> str | None:
    return _KEYS.get(f"{thing.__module__}:{thing.__qualname__}")


def _find(key: str) -> Any:
    if key not in _HOMES:
        raise AttributeError(key)
    return pkgutil.resolve_name(f"torch_gguf.{_HOMES[key]}")


for _name in _FORMER_MODULES:
    _module = sys.modules[f"torch_gguf.{_name}"] = types.ModuleType(f"torch_gguf.{_name}")
    _module.__getattr__ = _find  # type: ignore[method-assign]
