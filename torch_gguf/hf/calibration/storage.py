"""The files that a calibration keeps between its steps. Each is whole or absent, however a run ends."""

import os
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    unfinished = path.with_name(f".{path.name}.part")
    try:
        safetensors.torch.save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, unfinished)
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def names_in(path: Path) -> list[str]:
    with _opened(path) as file:
        return file.keys()


def load_tensors(path: Path, *names: str) -> dict[str, Tensor]:
    """Reads the tensors with these names from a file, or all of them."""
    with _opened(path) as file:
        return {name: file.get_tensor(name) for name in names or file.keys()}


def _opened(path: Path) -> safetensors.safe_open:
    try:
        return safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}); delete its folder, and it is made anew") from None
