"""Gives PEFT dense weights where it has to write: in a layer that it merges into, and in a module that it trains whole.

PEFT has no way to register a quantized layer, and merges with `weight.data += delta`, which packed blocks refuse. So a
hook of torch's tells us when PEFT wraps a packed layer, and only that wrapper is adjusted. No class is patched.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from torch_gguf.nn.assembled import Assembled
from torch_gguf.nn.experts import PackedExperts
from torch_gguf.nn.first_use import on_first_packed_module
from torch_gguf.nn.rotated import make_plain
from torch_gguf.nn.unpacking import unpack
from torch_gguf.peft.merge import remember_base
from torch_gguf.pickling import Bound
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.movement import holds
from torch_gguf.versions import require

# Where PEFT saves the weight under a wrapper along with the adapter.
_SAVED_LAYERS = ("embed_tokens.", "lm_head.")


def _on_new_child(parent: Any, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if name == "base_layer" and type(parent).__name__ == "TrainableTokensLayer":  # it trains a copy of some rows
        make_plain(child)
        _unpack(child)
    elif name == "base_layer" and hasattr(type(parent), "merge"):
        _adjust_wrapper(parent, child.get_base_layer() if hasattr(child, "get_base_layer") else child)  # type: ignore[operator]
    elif name == "modules_to_save" and type(parent).__module__.startswith("peft."):
        vars(child)["_trains_its_members"] = True
    elif "_trains_its_members" in vars(parent):
        make_plain(child)
        _unpack(child)


def _unpack(module: nn.Module) -> None:
    remember_base(module)
    unpack(module)


def _adjust_wrapper(wrapper: nn.Module, layer: Any) -> None:
    if isinstance(layer, PackedExperts):
        require("peft")
        from torch_gguf.peft.expert_lora import take_over  # which imports PEFT

        take_over(wrapper, layer)
    elif isinstance(layer, Assembled) or any(
        isinstance(weight, GGUFTensor) for weight in layer.parameters(recurse=False)
    ):
        require("peft")
        vars(wrapper).update({method: Bound(_rewrite, wrapper, method) for method in ("merge", "unmerge")})
        wrapper.register_state_dict_post_hook(Bound(_dequantize_saved_layer))
        wrapper.register_load_state_dict_pre_hook(Bound(_take_saved_layer))


def _rewrite(wrapper: Any, method: str, *args: Any, **kwargs: Any) -> None:
    layer = wrapper.get_base_layer()
    _unpack(layer)
    with layer.editing() if isinstance(layer, Assembled) else contextlib.nullcontext():
        getattr(type(wrapper), method)(wrapper, *args, **kwargs)


def _dequantize_saved_layer(wrapper: Any, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """Makes a weight dense if PEFT saves it with the adapter. safetensors cannot hold packed blocks."""
    weight = state.get(key := f"{prefix}base_layer.weight")
    is_saved = prefix.endswith(_SAVED_LAYERS) or isinstance(wrapper.base_layer, nn.Embedding)
    if is_saved and isinstance(weight, GGUFTensor):
        state[key] = weight.dequantize()
    elif is_saved and isinstance(wrapper.base_layer, Assembled):
        wrapper.base_layer.join_in_state(state, f"{prefix}base_layer.")


def _take_saved_layer(wrapper: Any, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
    """Prepares a layer for the weight that was saved with an adapter.

    The layer stays packed if the adapter brings its own values back, and takes any others densely.
    """
    values, layer = state.get(f"{prefix}base_layer.weight"), wrapper.base_layer
    is_dense = values is not None and not isinstance(values, GGUFTensor)
    if isinstance(layer, Assembled):
        layer.split_in_state(state, f"{prefix}base_layer.")
    elif is_dense and isinstance(layer.weight, GGUFTensor) and not holds(layer.weight, values):  # type: ignore[arg-type]
        _unpack(layer)


on_first_packed_module(lambda: torch.nn.modules.module.register_module_module_registration_hook(_on_new_child))
