"""Runs a whole model on the GPUs, though some of its weights do not fit there. Those stay in the file's map."""

import collections
import re
from collections.abc import Collection, Iterator
from typing import Any

import accelerate
import torch
from torch import Tensor, nn

from torch_gguf.backends.visits import Visits
from torch_gguf.internals.of_transformers import unmoved_arguments, unsplittable_classes
from torch_gguf.nn.assembled import ScaledMatrix
from torch_gguf.nn.experts import PackedExperts
from torch_gguf.nn.installing import install, place_of
from torch_gguf.tensor import GGUFTensor, half_precision
from torch_gguf.tensor.visiting import VisitingTensor

# Of the GPUs' memory, for visiting layers, activations, adapters, an optimizer and the KV cache.
_FREE_SHARE = 0.25
# Experts are the cheapest weights to leave out, so they make more room: enough to train LoRA on all of Qwen3-30B-A3B.
_FREE_BYTES_BESIDE_EXPERTS = 7 * 10**9


def cuda_device(place: Any) -> torch.device | None:
    """The CUDA device that a value of a device map names, if it names one."""
    if not torch.cuda.is_available() or not (isinstance(place, int) or str(place).startswith("cuda")):
        return None
    return torch.empty(0, device=place).device


def make_room(model: Any, budgets: dict[Any, Any]) -> tuple[dict[Any, Any], list[str]]:
    """If a model does not fit the GPUs, returns their budgets less working room, and the experts to leave mapped."""
    gpus = [place for place in budgets if cuda_device(place)]
    available, needed = sum(budgets[gpu] for gpu in gpus), _size(model)
    parts = [module for module in model.modules() if type(module).__name__ in unsplittable_classes(model)]
    reserved = max([*map(_size, parts), *(weight.nbytes for weight in model.parameters())])  # by transformers
    if not gpus or needed + reserved <= available:
        return budgets, []
    left_out, limit = [], available - max(_FREE_SHARE * available, _FREE_BYTES_BESIDE_EXPERTS)
    for path, module in reversed(list(model.named_modules())):
        if isinstance(module, PackedExperts) and needed > limit:
            left_out.append(path)
            needed -= _size(module)
    # If the rest fits now, it need only be spread. What is still left over lies in the map, and so needs no room.
    share = 1 - _FREE_SHARE * (1 if needed > (1 - _FREE_SHARE) * available else 1 - 1 / len(gpus))
    return budgets | {gpu: int(share * budgets[gpu]) for gpu in gpus} | {"cpu": 2**62}, left_out


def _size(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())


def needs_hosting(device_map: dict[str, Any], left_out: Collection[str]) -> bool:
    on_gpu = [cuda_device(place) is not None for place in device_map.values()]
    is_known = all(cuda_device(place) or str(place) in ("cpu", "disk") for place in device_map.values())
    return is_known and any(on_gpu) and (bool(left_out) or not all(on_gpu))


def host(model: Any, device_map: dict[str, Any], left_out: Collection[str]) -> None:
    """Places a model that was loaded on the CPU.

    A module that `device_map` leaves off the GPUs, or is `left_out`, joins the GPU before it, but for its matrices.
    """
    order = {path: index for index, (path, _) in enumerate(model.named_modules())}
    gpu, gpus = next(filter(None, map(cuda_device, device_map.values()))), {}
    for path in sorted(device_map, key=lambda path: order.get(path, order.get(path.rpartition(".")[0], 0))):
        gpus[path] = gpu = cuda_device(device_map[path]) or gpu
    places = {path: place if cuda_device(place) else torch.device("cpu") for path, place in device_map.items()}
    places |= dict.fromkeys(left_out, torch.device("cpu"))

    names = collections.defaultdict(list)  # A tied weight has several.
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[weight].append(name)
    staying = {
        tuple(own): packed
        for weight, own in names.items()
        if not any(cuda_device(_entry(places, name)) for name in own) and (packed := _packed(model, own[0])) is not None
    }
    for own, visitor in _visitors(model, staying, gpus):
        weight = nn.Parameter(visitor, requires_grad=False)
        for name in own:
            install(model, name, weight)
    accelerate.dispatch_model(model, gpus, skip_keys=unmoved_arguments(model))
    model.hf_device_map = places


def _entry(device_map: dict[str, Any], name: str) -> Any:
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    return device_map[name]


def _packed(model: Any, name: str) -> GGUFTensor | None:
    """A parameter as a packed tensor, if it is one or is a 16-bit matrix."""
    module, attribute = place_of(model, name)
    weight = getattr(module, attribute).detach()
    if weight.dim() < 2 or not weight.numel() or isinstance(weight, GGUFTensor):
        return weight if isinstance(weight, GGUFTensor) and weight.numel() else None
    is_matrix = type(module) in (nn.Linear, ScaledMatrix) or isinstance(module, nn.Embedding)
    is_stack = isinstance(module, PackedExperts) and weight.dim() == 3
    if (is_matrix or is_stack) and weight.dtype in half_precision.NAMES and weight.is_contiguous():
        return half_precision.as_packed(weight, model.config.quantization_config.precision).to(weight.dtype)  # type: ignore[return-value]
    return None


def _visitors(
    model: nn.Module, weights: dict[tuple[str, ...], GGUFTensor], gpus: dict[str, torch.device]
) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    """Matrices and stacks of experts visit from different numbers of tokens on, so each kind has its own turns."""
    kinds = collections.defaultdict(list)
    for names, weight in weights.items():
        kinds[_entry(gpus, names[-1]), weight.dim()].append(names)
    for (gpu, _), members in kinds.items():
        layers = collections.defaultdict(list)
        for names in sorted(members, key=len):  # A tied head comes last.
            if not isinstance(place_of(model, names[-1])[0], nn.Embedding):  # whose rows are looked up on the CPU
                layers[re.sub(r"(\.\d+)\..*", r"\1", names[-1])].append(weights[names].blocks)
        visits = Visits(gpu, list(layers.values()))
        yield from ((names, VisitingTensor.of(weights[names], visits)) for names in members)
