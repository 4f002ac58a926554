"""The second step of a load: maps a model's file, in llama.cpp's names, and tells its architecture."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig

from torch_gguf.checkpoint.tensors import map_tensors
from torch_gguf.errors import naming
from torch_gguf.file import GGUFFile
from torch_gguf.file.reader import with_shard
from torch_gguf.file.shard import Shard
from torch_gguf.hf.architectures import architecture_of_file
from torch_gguf.hf.architectures.dialects import translate
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.loading.config import read_config
from torch_gguf.hf.loading.request import LoadRequest
from torch_gguf.hf.loading.rotation import Rotation, read_rotation
from torch_gguf.sources.hub import RemoteShard
from torch_gguf.sources.tables import find_table, lacks_table
from torch_gguf.tensor.packed import Precision


class ModelFile(NamedTuple):
    header: GGUFFile  # as it is on disk
    metadata: dict[str, Any]  # This and the tensors are translated into llama.cpp's current names.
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


def open_requested(path: Path, request: LoadRequest) -> ModelFile:
    """Opens a model's file, and the separate file of its per-layer embedding if there is one."""
    header = GGUFFile(path)
    if table := table_of(header, request):
        header = with_shard(header, Shard(table.file.download()) if isinstance(table, RemoteShard) else table)
    return read_model_file(header, map_tensors(header, precision=request.precision))


def table_of(header: GGUFFile, request: LoadRequest) -> Shard | None:
    """The file with the model's per-layer embedding, if it needs one or the request names one."""
    is_apart = request.ple is not None or lacks_table(header)
    return find_table(request.source, header, request.ple, request.hub) if is_apart else None


def read_model_file(header: GGUFFile, stored: Mapping[str, Tensor]) -> ModelFile:
    with naming(header.path):
        metadata, tensors = translate(header.metadata, stored)
        architecture = architecture_of_file(metadata, tensors)
        return ModelFile(header, metadata, tensors, architecture, read_rotation(metadata, tensors))
