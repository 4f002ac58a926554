"""Gives PEFT dense weights where it has to write: in a layer that it merges into, and in a module that it trains whole.

PEFT has no way to register a quantized layer, and merges with `weight.data += delta`, which packed blocks refuse. So a
hook of torch's tells us when PEFT wraps a packed layer, and only that wrapper is adjusted. No class is patched.
"""

import contextlib
import functools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torch_gguf.encoders import encode
from torch_gguf.formats import get_format
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.movement import holds
from torch_gguf.tensor.packed import wrap

Module = TypeVar("Module", bound=nn.Module)

# Where PEFT saves the weight under a wrapper along with the adapter.
_SAVED_LAYERS = ("embed_tokens.", "lm_head.")


@functools.cache
def watch_for_adapters() -> None:
    """Called once a packed layer exists. The hook leaves every other module alone."""
    torch.nn.modules.module.register_module_module_registration_hook(_on_new_child)


def set_values(module: nn.Module, name: str, values: Tensor) -> None:
    """Replaces a parameter, which unties it. The format of a packed one is noted, for `requantize`."""
    if getattr(getattr(module, "_hf_hook", None), "offload", False):  # its next forward would bring the old one back
        raise RuntimeError("an offloaded packed weight cannot be merged into or trained; load the model on one device")
    if isinstance(old := module.get_parameter(name), GGUFTensor):
        vars(module).setdefault("_packed_as", {})[name] = old._encoding
    setattr(module, name, nn.Parameter(values.to(old.dtype).contiguous(), requires_grad=False))


def unpack(module: nn.Module) -> None:
    for part in module.modules():
        for name, weight in list(part.named_parameters(recurse=False)):
            if isinstance(weight, GGUFTensor):
                set_values(part, name, weight.dequantize())


def requantize(model: Module) -> Module:
    """Packs every weight that a merge made dense into its former format, and returns `model`.

    This loses much of a small update, which is why merging does not do it.
    """
    for module in model.modules():
        for name, encoding in list(vars(module).get("_packed_as", {}).items()):
            weight = module.get_parameter(name).detach()
            blocks = encode(weight.mT if encoding.transposed else weight, get_format(encoding.format))
            setattr(
                module, name, nn.Parameter(wrap(blocks, encoding._replace(dtype=weight.dtype)), requires_grad=False)
            )
            del vars(module)["_packed_as"][name]
    return model


def _on_new_child(parent: Any, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if name == "base_layer" and type(parent).__name__ == "TrainableTokensLayer":  # it trains a copy of some rows
        unpack(child)
    elif name == "base_layer" and hasattr(type(parent), "merge"):
        _adjust_wrapper(parent, child.get_base_layer() if hasattr(child, "get_base_layer") else child)  # type: ignore[operator]
    elif name == "modules_to_save" and type(parent).__module__.startswith("peft."):
        vars(child)["_trains_its_members"] = True
    elif "_trains_its_members" in vars(parent):
        unpack(child)


def _adjust_wrapper(wrapper: nn.Module, layer: Any) -> None:
    if hasattr(layer, "adjust_wrapper"):
        layer.adjust_wrapper(wrapper)
    elif hasattr(layer, "editing") or any(isinstance(weight, GGUFTensor) for weight in layer.parameters(recurse=False)):
        vars(wrapper).update({method: functools.partial(_rewrite, wrapper, method) for method in ("merge", "unmerge")})
        wrapper.register_state_dict_post_hook(_dequantize_saved_layer)
        wrapper.register_load_state_dict_pre_hook(_take_saved_layer)


def _rewrite(wrapper: Any, method: str, *args: Any, **kwargs: Any) -> None:
    layer = wrapper.get_base_layer()
    unpack(layer)
    with layer.editing() if hasattr(layer, "editing") else contextlib.nullcontext():
        getattr(type(wrapper), method)(wrapper, *args, **kwargs)


def _dequantize_saved_layer(wrapper: Any, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """safetensors cannot hold packed blocks."""
    weight = state.get(key := f"{prefix}base_layer.weight")
    is_saved = prefix.endswith(_SAVED_LAYERS) or isinstance(wrapper.base_layer, nn.Embedding)
    if is_saved and isinstance(weight, GGUFTensor):
        state[key] = weight.dequantize()


def _take_saved_layer(wrapper: Any, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
    """The layer stays packed if the adapter brings its own values back, and takes any others densely."""
    values, layer = state.get(f"{prefix}base_layer.weight"), wrapper.base_layer
    is_dense = values is not None and not isinstance(values, GGUFTensor)
    if is_dense and isinstance(layer.weight, GGUFTensor) and not holds(layer.weight, values):  # type: ignore[arg-type]
        unpack(layer)
