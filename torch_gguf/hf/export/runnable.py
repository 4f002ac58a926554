"""The check that llama.cpp will run a planned file as the model that it was made from."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_gguf.formats import Format, PlainType
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.export.limits import obstacles, toy_shape
from torch_gguf.hf.source_file import source_file_of

_FOR_ACTIVATIONS = {"Q8_1", "Q8_K"}  # ggml rounds a matmul's input to these, and has no kernel for such a weight
_WAY_OUT = "To write the file all the same, for torch_gguf, pass torch_only=True, or --torch-only to the command."


def check_format(tensor: str, format: Format | PlainType) -> None:
    if format.name in _FOR_ACTIVATIONS:
        raise ValueError(f"llama.cpp crashes on {tensor} in {format.name}; give it Q8_0 instead. {_WAY_OUT}")


def check_runnable(
    model: Any,
    metadata: Mapping[str, Any],
    shapes: Mapping[str, Sequence[int]],
    formats: Mapping[str, Format | PlainType],
) -> None:
    """Raises a ValueError if llama.cpp would refuse the file, or compute another model from it.

    What already kept llama.cpp from running the model's own file only warns, so any file can be requantized.
    """
    for tensor, format in formats.items():
        check_format(tensor, format)
    name, source_file = metadata["general.architecture"], source_file_of(model)
    file = Contents(metadata, name, {tensor: torch.empty(shape, device="meta") for tensor, shape in shapes.items()})
    if need := toy_shape(name, file):
        warnings.warn(f"llama.cpp will not load this model: in a {name} file, it {need}", stacklevel=2)
        return
    if not (found := list(obstacles(name, file))):
        return
    is_same_kind = bool(source_file.tensors) and source_file.metadata["general.architecture"] == name
    inherited = (
        set(obstacles(name, Contents(source_file.metadata, name, source_file.tensors))) if is_same_kind else set()
    )
    if new := [each for each in found if each not in inherited]:
        raise ValueError(f"llama.cpp would not run this model: in a {name} file, it {'; it '.join(new)}. {_WAY_OUT}")
    warnings.warn(f"as with the model's own file, llama.cpp {'; it '.join(found)}", stacklevel=2)
