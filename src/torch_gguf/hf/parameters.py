"""Matches a file's tensors with a model's parameters, one for one."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures import model_class_of
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.rope import ROPE_TENSORS
from torch_gguf.weights import stored


def read_parameters(
    architecture: Architecture, config: PreTrainedConfig, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The state dict of the architecture's own class. Rearranges `tensors` in place where the layouts differ."""
    with torch.device("meta"):
        skeleton = model_class_of(architecture)(config)
    shapes = {architecture.locate(name)[0]: parameter.shape for name, parameter in skeleton.named_parameters()}
    tensors = _split_fused(architecture, tensors, shapes)
    _check_complete(tensors, shapes)

    parameters = {}
    for name, _ in skeleton.named_parameters():
        source, transform = architecture.locate(name)
        parameters[name] = tensor = tensors[source]
        if transform:
            # Copy-on-write swaps the file's pages for private ones. A copy elsewhere would leave both resident.
            stored(tensor).copy_(stored(transform.from_file(tensor, config)))
    return parameters


def _split_fused(
    architecture: Architecture, tensors: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]
) -> dict[str, Tensor]:
    split = dict(tensors)
    for name, tensor in tensors.items():
        parts = architecture.parts(name)
        if len(parts) > 1 and all(part in shapes and part not in tensors for part in parts):
            rows = [shapes[part][0] for part in parts]
            _check_shape(name, tensor, (sum(rows), *shapes[parts[0]][1:]))
            split.update(zip(parts, split.pop(name).split(rows), strict=True))
    return split


def _check_complete(tensors: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]) -> None:
    problems = []
    if missing := [name for name in shapes if name not in tensors]:
        problems.append(f"tensors are missing: {_some(missing)}")
    if unused := [name for name in tensors if name not in shapes and name not in ROPE_TENSORS]:
        scales = " (side scales are not supported)" if any(name.endswith("scale") for name in unused) else ""
        problems.append(f"tensors would be left unused: {_some(unused)}{scales}")
    if problems:
        raise GGUFError("; ".join(problems))
    for name, shape in shapes.items():
        _check_shape(name, tensors[name], tuple(shape))
        if not tensors[name].is_floating_point():
            raise GGUFError(f"tensor {name!r} holds {tensors[name].dtype}, not weights")


def _check_shape(name: str, tensor: Tensor, expected: tuple[int, ...]) -> None:
    if tensor.shape != expected:
        raise GGUFError(f"tensor {name!r} has the shape {tuple(tensor.shape)}, but the config needs {expected}")


def _some(names: Iterable[str], limit: int = 4) -> str:
    names = list(names)
    shown = ", ".join(f"{name!r:.100}" for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
