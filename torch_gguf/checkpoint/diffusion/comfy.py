"""How the files of ComfyUI and stable-diffusion.cpp store any model: under a prefix, reshaped, and with markers."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from torch_gguf.errors import GGUFError
from torch_gguf.file.header import MAX_DIMENSIONS
from torch_gguf.tensor.packed import reshaped

SHAPE_KEY = "comfy.gguf.orig_shape."  # followed by a tensor's name
PREFIX = "model.diffusion_model."
_MARKER = re.compile(r"__\w+__")  # such as __index_timestep_zero__
_NORM = re.compile(r"(.*\.(?:query|key)_norm)\.(scale|weight)")


def in_original_shapes(tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> dict[str, Tensor]:
    """Gives reshaped tensors their own shapes back.

    ComfyUI's converter cuts a tensor into rows of 256 where its own rows could not be quantized.
    """
    shapes = {
        name: _shape(name, tensors[name], metadata[key]) for name in tensors if (key := SHAPE_KEY + name) in metadata
    }
    return {name: reshaped(tensor, shapes[name]) if name in shapes else tensor for name, tensor in tensors.items()}


def without_prefix(tensors: Mapping[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
    """Takes the diffusion model out of a whole checkpoint, which may also hold text encoders and a VAE."""
    inner = {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items() if name.startswith(PREFIX)}
    return inner if inner and not any(name.startswith(PREFIX) for name in wanted) else dict(tensors)


def without_markers(tensors: Mapping[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
    """Drops the tensors by whose names ComfyUI tells one variant of a model from another."""
    return {name: tensor for name, tensor in tensors.items() if name in wanted or not _MARKER.fullmatch(name)}


def with_norms_as(wanted: Collection[str], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Renames norms to the spelling that is `wanted`.

    Flux's query and key norms have a `scale` in the original code and a `weight` in ComfyUI's. Files have either.
    """
    spelled = {norm[1]: name for name in wanted if (norm := _NORM.fullmatch(name)) and name not in tensors}
    return {
        spelled.get(norm[1], name) if name not in wanted and (norm := _NORM.fullmatch(name)) else name: tensor
        for name, tensor in tensors.items()
    }


def _shape(name: str, tensor: Tensor, shape: Any) -> list[int]:
    if not isinstance(shape, list) or len(shape) > MAX_DIMENSIONS or not all(map(_is_size, shape)):
        problem = f"must list at most {MAX_DIMENSIONS} positive integers"
    elif math.prod(shape) != tensor.numel():
        problem = f"must multiply to the tensor's {tensor.numel()} values"
    else:
        return [int(size) for size in shape]
    shown = shape[: MAX_DIMENSIONS + 1] if isinstance(shape, list | str) else shape
    raise GGUFError(f"{SHAPE_KEY + name!r:.200} {problem}, but is {shown!r:.200}")


def _is_size(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
