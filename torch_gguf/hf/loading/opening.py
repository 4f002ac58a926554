"""The second step of a load: maps a model's file, in llama.cpp's names, and tells its architecture."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig

from torch_gguf.checkpoint.tensors import map_tensors
from torch_gguf.errors import naming
from torch_gguf.file import GGUFFile
from torch_gguf.hf.architectures import architecture_of_file
from torch_gguf.hf.architectures.dialects import translate
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.loading.config import read_config
from torch_gguf.hf.loading.rotation import Rotation, read_rotation
from torch_gguf.tensor.packed import Precision


class ModelFile(NamedTuple):
    header: GGUFFile  # as it is on disk
    metadata: dict[str, Any]  # as llama.cpp's converter writes it today, and so are the tensors
    tensors: dict[str, Tensor]
    architecture: Architecture
    rotation: Rotation

    def contents(self) -> Contents:
        return Contents(self.metadata, self.architecture.name, self.tensors)

    def read_config(self) -> PreTrainedConfig:
        with naming(self.header.path):
            return read_config(self.architecture, self.metadata, self.contents())


def open_model_file(path: Path, precision: Precision = "exact") -> ModelFile:
    header = GGUFFile(path)
    return read_model_file(header, map_tensors(header, precision=precision))


def read_model_file(header: GGUFFile, stored: Mapping[str, Tensor]) -> ModelFile:
    with naming(header.path):
        metadata, tensors = translate(header.metadata, stored)
        architecture = architecture_of_file(metadata, tensors)
        return ModelFile(header, metadata, tensors, architecture, read_rotation(metadata, tensors))
