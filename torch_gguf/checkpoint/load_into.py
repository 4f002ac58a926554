"""Putting a file's tensors into a module of any kind."""

import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torch_gguf.checkpoint.diffusion import comfy
from torch_gguf.checkpoint.diffusion.converters import match_diffusers
from torch_gguf.checkpoint.matching import match, some
from torch_gguf.checkpoint.tensors import format_of, map_tensors, stored
from torch_gguf.errors import GGUFError, naming
from torch_gguf.file import GGUFFile
from torch_gguf.internals.of_torch import COMPILED_MODULE, forward_pre_hooks
from torch_gguf.nn.assembled import AssembledLinear, ScaledMatrix, dense
from torch_gguf.nn.first_use import announce_packed_module
from torch_gguf.nn.installing import install, is_plain_linear, place_of, report_packed_size
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.packed import Precision, check_precision

Module = TypeVar("Module", bound=nn.Module)


def load_into(module: Module, path: str | os.PathLike[str], precision: Precision = "exact") -> Module:
    """Loads the tensors of a GGUF file into any module, in place.

    Packed weights stay packed, and their linear layers become `QuantLinear`. Each tensor takes the dtype and the device
    of the one that it replaces; for a module on the meta device, that is the CPU.

    Args:
        module: the module, which may be on the meta device.
        path: a file with the names of the module's `state_dict`, or, for a model of diffusers, with the original
            names of its family. It may have ComfyUI's prefix, reshaped tensors and markers.
        precision: "fast" lets matmuls round their activations to int8; "exact" does not.

    Returns:
        `module` itself.

    Raises:
        GGUFError: if a tensor is missing, left over or of another shape. The module is then unchanged.

    Example:
        >>> network = torch.nn.Sequential(torch.nn.Linear(256, 64), torch.nn.GELU(), torch.nn.Linear(64, 10))
        >>> network = tg.load_into(network, "network.gguf")
    """
    check_precision(precision)
    announce_packed_module()
    root: Any = getattr(module, COMPILED_MODULE, module)
    file, targets = GGUFFile(path), _targets(root)
    tensors = map_tensors(file, precision=precision)
    with naming(file.path):
        tensors = comfy.without_prefix(comfy.in_original_shapes(tensors, file.metadata), targets)
        tensors = comfy.with_norms_as(targets, comfy.without_markers(tensors, targets))
        sources = dict(_sources(root, targets, tensors))
        wanted = {source: targets[name] for name, source in sources.items()}
        tensors, scales = match_diffusers(root, tensors, wanted) or match(tensors, wanted)
        _refuse_empty(root, {name: target for name, target in targets.items() if name not in sources})

    # All are made before the first change, since a device can run out of memory.
    for name, value in dict(_replacements(root, targets, sources, tensors, scales)).items():
        layer, attribute = place_of(root, name)
        if attribute == "weight" and _is_scaled_linear(layer):
            layer.disassemble()
        if isinstance(value, ScaledMatrix):
            AssembledLinear.assemble(layer, value)
        else:
            install(root, name, value)
    report_packed_size(root)
    return module


def _is_scaled_linear(layer: nn.Module) -> bool:
    """Whether this was a plain layer until a file gave it a per-tensor scale."""
    return type(layer) is AssembledLinear and len(layer.parts) == 1 and layer.rows is layer.columns is None


def _targets(module: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, under each of the paths that it had before any file was loaded."""
    targets: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    targets.update(module.named_buffers(remove_duplicate=False))
    for path, layer in module.named_modules(remove_duplicate=False):
        if _is_scaled_linear(layer):
            prefix = f"{path}." if path else ""
            targets[f"{prefix}weight"] = targets.pop(f"{prefix}parts.0.weight")
            del targets[f"{prefix}parts.0.weight_scale"]
    return targets


def _sources(module: nn.Module, targets: Mapping[str, Tensor], present: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each target that is to be loaded, with its name in the file. Any one name serves for tied tensors."""
    saved_as: dict[int, list[str]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():  # whose hooks may have renamed it
        saved_as.setdefault(id(tensor), []).append(name)
    for path, target in targets.items():
        found = next((name for name in (path, *saved_as.get(id(target), ())) if name in present), None)
        if found or id(target) in saved_as or isinstance(target, nn.Parameter):
            yield path, found or path


def _refuse_empty(module: nn.Module, not_loaded: Mapping[str, Tensor]) -> None:
    """Raises if a tensor would stay on the meta device.

    Some operations take a tensor on the meta device without a word, and return garbage.
    """
    empty = [name for name, tensor in not_loaded.items() if tensor.is_meta]
    for path, layer in module.named_modules():
        if not forward_pre_hooks(layer):  # with which weight_norm and pruning compute their attribute for each call
            plain = [name for name, value in vars(layer).items() if isinstance(value, Tensor) and value.is_meta]
            empty += [f"{path}.{name}".lstrip(".") for name in plain]
    if empty:
        raise GGUFError(
            f"tensors are not in the file and would stay on the meta device: {some(empty)}; give them values first, "
            "or build the module under accelerate.init_empty_weights(), which leaves out only parameters"
        )


def _replacements(
    module: nn.Module,
    targets: Mapping[str, Tensor],
    sources: Mapping[str, str],
    tensors: Mapping[str, Tensor],
    scales: Mapping[str, Tensor],
) -> Iterator[tuple[str, Tensor | ScaledMatrix]]:
    """What takes the place of each target. Tied ones stay tied, unless the file gives them different values."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, source in sources.items():
        target, (layer, attribute) = targets[name], place_of(module, name)
        tensor, scale, device = tensors[source], scales.get(source), "cpu" if target.is_meta else target.device
        is_linear = is_plain_linear(layer, attribute) or (attribute == "weight" and _is_scaled_linear(layer))
        other, tied = first.get(id(target), (source, None))
        if is_linear and scale is not None and isinstance(tensor, GGUFTensor):
            yield name, ScaledMatrix(tensor.to(device, target.dtype), scale.to(device))
        elif tied is not None and _are_same(tensors[other], tensor) and _are_same(scales.get(other), scale):
            yield name, tied
        else:
            new = _in_place_of(target, tensor, scale, device)
            first.setdefault(id(target), (source, new))
            yield name, new


def _in_place_of(target: Tensor, tensor: Tensor, scale: Tensor | None, device: torch.device | str) -> Tensor:
    """Converts the file's tensor to the device and dtype of its target.

    A vector does not stay packed: a bias or a norm would be decoded for each use.
    """
    packed = isinstance(tensor, GGUFTensor) and scale is None and target.dim() > 1 and target.is_floating_point()
    tensor = (tensor if packed else dense(tensor, scale, target.dtype)).to(device, target.dtype)
    return nn.Parameter(tensor, target.requires_grad and not packed) if isinstance(target, nn.Parameter) else tensor


def _are_same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first is second:
        return first is second
    return format_of(first) == format_of(second) and torch.equal(stored(first), stored(second))
