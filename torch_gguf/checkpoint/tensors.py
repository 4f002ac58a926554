"""Loading and saving the tensors of a GGUF file by name, with no model around them."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import torch

from torch_gguf.backends.staging import to_device
from torch_gguf.checkpoint.diffusion.comfy import SHAPE_KEY
from torch_gguf.file import GGUFFile, PendingTensor, write_file
from torch_gguf.file.reader import map_stored
from torch_gguf.formats import PLAIN_TYPES, Format, PlainType
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.half_precision import as_plain

_PLAIN_TYPE_OF = {plain.dtype: plain for plain in PLAIN_TYPES.values()}
_PLAIN_CLASSES = torch.Tensor, torch.nn.Parameter
_TIE_KEY = "tied_weights."  # followed by a name, and holds that of the tensor which is stored


def load_file(path: str | os.PathLike[str], device: torch.device | str | int = "cpu") -> dict[str, torch.Tensor]:
    """Loads the tensors of any GGUF file, with no model around them.

    On the CPU they are mapped: nothing is read until it is used, and writes never reach the file.

    Args:
        path: the file, or any shard of a split model.
        device: where to put the tensors.

    Returns:
        The tensors by name: a `GGUFTensor` for each block format, and plain tensors for the rest.

    Raises:
        GGUFError: if the file is not GGUF, is damaged, or lacks a shard.

    Example:
        >>> embedding = tg.load_file("model.gguf")["token_embd.weight"]
    """
    return {name: to_device(tensor, torch.device(device)) for name, tensor in map_tensors(GGUFFile(path)).items()}


def save_file(tensors: Mapping[str, torch.Tensor], path: str | os.PathLike[str], metadata: Mapping[str, Any]) -> None:
    """Writes tensors to a GGUF file as they are: packed ones byte for byte, and plain ones in their dtype.

    A matrix that several names share is written once, unless the names are llama.cpp's.
    An existing file is replaced only once the new one is complete, so it may be mapped.

    Args:
        tensors: by their names in the file.
        path: the file to write.
        metadata: numbers, strings and lists by key. It must hold "general.architecture".

    Raises:
        TypeError: if GGUF has no type for a tensor or a value.
        ValueError: if the architecture is missing, or a packed tensor is a transposed view.

    Example:
        >>> weight = tg.quantize(torch.randn(8, 32), "Q8_0")
        >>> tg.save_file({"weight": weight}, "layer.gguf", {"general.architecture": "layer"})
    """
    if not isinstance(metadata.get("general.architecture"), str):
        raise ValueError('metadata must hold a string under "general.architecture"')
    pending = {name: _pending(name, tensor) for name, tensor in tensors.items()}
    ties = {} if "token_embd.weight" in tensors else _ties(tensors)  # llama.cpp needs every name
    keys = {key: value for key, value in metadata.items() if not key.startswith(_TIE_KEY)}
    keys |= {_TIE_KEY + name: first for name, first in ties.items()}
    keys |= {SHAPE_KEY + name: list(t.shape) for name, t in tensors.items() if pending[name].shape != t.shape}
    write_file(path, keys, {name: tensor for name, tensor in pending.items() if name not in ties})


def _ties(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Maps the name of each matrix that shares its memory with an earlier one to that one's name."""
    first: dict[tuple[Any, ...], str] = {}
    ties = {}
    for name, tensor in tensors.items():
        if tensor.dim() > 1 and tensor.numel() and type(held := stored(tensor)) in _PLAIN_CLASSES and not held.is_meta:
            identity = held.device, held.data_ptr(), held.stride(), tensor.shape, format_of(tensor).name
            if (other := first.setdefault(identity, name)) != name:
                ties[name] = other
    return ties


def map_tensors(file: GGUFFile, **options: Any) -> dict[str, torch.Tensor]:
    """Every tensor in a new map of `file`. `options` go to `GGUFTensor.from_blocks`."""
    tensors = map_stored(file)
    for name, info in file.tensors.items():
        if isinstance(info.format, Format):
            tensors[name] = GGUFTensor.from_blocks(tensors[name], info.format, **options)
    for key, first in file.metadata.items():
        if key.startswith(_TIE_KEY) and isinstance(first, str) and first in tensors:
            tensors.setdefault(key.removeprefix(_TIE_KEY), tensors[first])
    return tensors


def stored(tensor: torch.Tensor) -> torch.Tensor:
    """What a file holds of a tensor: its blocks if it is packed, or else itself."""
    return tensor.blocks if isinstance(tensor, GGUFTensor) else tensor


def format_of(tensor: torch.Tensor) -> Format | PlainType:
    return tensor.format if isinstance(tensor, GGUFTensor) else _PLAIN_TYPE_OF[tensor.dtype]


def _pending(name: str, tensor: torch.Tensor) -> PendingTensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name!r} is a {type(tensor).__name__}, not a tensor")
    if (tensor := as_plain(tensor)).dtype not in _PLAIN_TYPE_OF:
        raise TypeError(f"GGUF has no type for {name!r}, which is {tensor.dtype}")
    if isinstance(tensor, GGUFTensor) and tensor._encoding.transposed:
        raise ValueError(f"{name!r} is a transposed view, but a file's blocks run along rows; save the original")
    shape = tuple(tensor.shape)
    if isinstance(tensor, GGUFTensor) and tensor._encoding.folded:  # A file's rows are whole blocks.
        shape = len(tensor.blocks), tensor.format.columns(tensor.blocks.shape[1])
    return PendingTensor(format_of(tensor), shape, functools.partial(stored, tensor))
