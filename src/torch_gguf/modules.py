"""Putting a file's tensors into a module: what has to match, the side scales, and `load_into`."""

import os
from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from torch_gguf.assembled import AssembledLinear, Product, dense
from torch_gguf.errors import GGUFError, naming
from torch_gguf.file import GGUFFile
from torch_gguf.merging import watch_for_adapters
from torch_gguf.nn import QuantLinear
from torch_gguf.tensor import GGUFTensor
from torch_gguf.weights import map_tensors

Module = TypeVar("Module", bound=nn.Module)


def load_into(module: Module, path: str | os.PathLike[str]) -> Module:
    """Gives `module` the tensors of a file that uses the names of its `state_dict`, and returns it.

    Packed tensors stay packed, and their linear layers become `QuantLinear`. Each tensor takes the dtype and the device
    of the one that it replaces; for a module on the meta device, that is the CPU.

    Raises:
        GGUFError: if a tensor is missing, left over or of another shape. The module is then unchanged.
    """
    watch_for_adapters()
    file = GGUFFile(path)
    tensors, targets = map_tensors(file), module.state_dict(keep_vars=True)
    present = {id(target): name for name, target in targets.items() if name in tensors}
    sources = {name: name if name in tensors else present.get(id(target), name) for name, target in targets.items()}
    with naming(file.path):
        tensors, scales = match(tensors, {source: targets[source] for source in sources.values()})

    loaded: dict[str, Tensor] = {}  # tied names get one parameter
    for name, source in sources.items():
        target, scale, (owner, _, attribute) = targets[name], scales.get(source), name.rpartition(".")
        tensor = tensors[source].to("cpu" if target.is_meta else target.device)
        scale, layer = None if scale is None else scale.to(tensor.device), module.get_submodule(owner)
        if scale is not None and isinstance(tensor, GGUFTensor) and owner and is_plain_linear(layer, attribute):
            module.set_submodule(owner, AssembledLinear([Product(tensor.to(target.dtype), scale)], layer.bias))  # type: ignore[arg-type]
            continue
        if source not in loaded:
            tensor = tensor.to(target.dtype) if scale is None else dense(tensor, scale, target.dtype)
            trainable = target.requires_grad and not isinstance(tensor, GGUFTensor)
            loaded[source] = nn.Parameter(tensor, trainable) if isinstance(target, nn.Parameter) else tensor
        install(module, name, loaded[source])
    return module


def install(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Replaces a parameter or a buffer. A linear layer that gets a packed weight becomes a `QuantLinear`."""
    path, _, attribute = name.rpartition(".")
    layer = model.get_submodule(path)
    if path and isinstance(tensor, GGUFTensor) and is_plain_linear(layer, attribute):
        model.set_submodule(path, QuantLinear.from_weight(tensor, layer.bias).train(layer.training))  # type: ignore[arg-type]
    else:
        setattr(layer, attribute, tensor)


def is_plain_linear(layer: nn.Module, attribute: str) -> bool:
    """Whether this is the weight of a layer that can be replaced. A subclass may compute something else."""
    return attribute == "weight" and type(layer) in (nn.Linear, QuantLinear)


def match(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The tensors in the shapes of the `wanted` ones, and the side scale of each that has one. None may be left."""
    left, scales = dict(tensors), {}
    for name in wanted.keys() & tensors.keys():
        stem = name.removesuffix("weight")
        if stem != name and f"{stem}input_scale" not in wanted:
            left.pop(f"{stem}input_scale", None)  # calibrates kernels that round their input to 4 or 8 float bits
        if stem != name and f"{stem}scale" in left and f"{stem}scale" not in wanted:
            scales[name] = _side_scale(f"{stem}scale", left.pop(f"{stem}scale"), wanted[name])
    problems = []
    if missing := [name for name in wanted if name not in left]:
        problems.append(f"tensors are missing: {_some(missing)}")
    if unused := [name for name in left if name not in wanted]:
        problems.append(f"tensors would be left unused: {_some(unused)}")
    if problems:
        raise GGUFError("; ".join(problems))
    return {name: shaped(name, left[name], like) for name, like in wanted.items()}, scales


def shaped(name: str, tensor: Tensor, like: Tensor) -> Tensor:
    """Sizes of 1 are free: ggml drops the leading ones whenever it rewrites a file."""
    if [size for size in tensor.shape if size != 1] != [size for size in like.shape if size != 1]:
        raise GGUFError(f"tensor {name!r} has the shape {tuple(tensor.shape)}, but the model needs {tuple(like.shape)}")
    if like.is_floating_point() and not tensor.is_floating_point():
        raise GGUFError(f"tensor {name!r} holds {tensor.dtype}, not weights")
    return tensor if tensor.shape == like.shape else tensor.view(like.shape)


def _side_scale(name: str, scale: Tensor, weight: Tensor) -> Tensor:
    count = len(weight) if weight.dim() == 3 else 1
    if scale.numel() not in (1, count) or not scale.is_floating_point():
        raise GGUFError(f"tensor {name!r} must hold one scale, or one for each expert, not {tuple(scale.shape)}")
    scale = dense(scale, None, torch.float32).flatten().expand(count).contiguous()
    if not scale.isfinite().all():
        raise GGUFError(f"tensor {name!r} holds a scale that is not finite")
    return scale


def _some(names: Iterable[str], limit: int = 4) -> str:
    names = list(names)
    shown = ", ".join(f"{name!r:.100}" for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
