"""A load without the weights, from a file's header: whether it would succeed, and how much memory it would take."""

import contextlib
import functools
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from torch_gguf.checkpoint.tensors import map_tensors
from torch_gguf.errors import GGUFError, naming
from torch_gguf.file import GGUFFile
from torch_gguf.file.reader import gather_shards, shards_of, with_shard
from torch_gguf.file.shard import Shard
from torch_gguf.hf.architectures import architectures_named_by, model_class_of
from torch_gguf.hf.architectures.dialects import translate
from torch_gguf.hf.architectures.dialects.projectors import holds_towers
from torch_gguf.hf.loading.building import weights_of
from torch_gguf.hf.loading.describing import Description, describe
from torch_gguf.hf.loading.opening import ModelFile, read_model_file, table_of
from torch_gguf.hf.loading.projector import open_projector_of
from torch_gguf.hf.loading.request import LoadRequest
from torch_gguf.sources.hub import RemoteShard
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.fallback import DeferredView


class Preview(NamedTuple):
    description: Description
    state: dict[str, Tensor]  # the model's weights, mostly on the meta device


class _Fetched(DeferredView):
    """A small tensor on the Hub, which is fetched only if it is read. Some hold settings, such as RoPE's factors."""

    @functools.cached_property
    def dense(self) -> Tensor:  # type: ignore[override]
        return self.compute()


def open_header(first: Shard, request: LoadRequest, needs_table: bool = True) -> ModelFile:
    """A model's file, local or on the Hub. An unknown architecture is refused before any other shard is read."""
    with naming(first.path):
        model_class_of(architectures_named_by(translate(first.header.metadata, {})[0])[-1])
    header = gather_shards(first)
    with contextlib.suppress(*() if needs_table else [GGUFError]):
        header = with_shard(header, table) if (table := table_of(header, request)) else header
    tensors = map_tensors(header)
    return read_model_file(header, tensors | _fetched_vectors(header, tensors))


def preview(file: ModelFile, request: LoadRequest) -> Preview:
    """Raises what loading the text model would, short of faults in the weights' values."""
    description = describe(file, None, request)
    hollow = {name: _without_values(name, tensor) for name, tensor in description.tensors.items()}
    weights = weights_of(description._replace(tensors=hollow), request)
    return Preview(description, {name: each for name, each in weights.state.items() if name not in weights.removed})


def check_before_download(request: LoadRequest, first: RemoteShard) -> None:
    """Refuses a model by its header. A projector is small, so it is downloaded first and checked too."""
    # The load itself repeats any warning. A RuntimeError comes from code that needs values, and proves nothing.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
        file = open_header(first, request)
        if request.config is None:  # A caller's own may be the whole model's, with towers.
            preview(file, request)
        if request.mmproj and not holds_towers(file.header.tensors):
            describe(file, open_projector_of(file, request), request)


def _fetched_vectors(header: GGUFFile, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: _Fetched(functools.partial(shard.fetch, name), like.shape, torch.empty(0, dtype=like.dtype, device="cpu"))
        for shard in shards_of(header)
        if isinstance(shard, RemoteShard)
        for name in shard.header.tensors
        if (like := tensors[name]).dim() == 1 and like.numel() and not isinstance(like, GGUFTensor)
    }


def _without_values(name: str, tensor: Tensor) -> Tensor:
    if isinstance(tensor, GGUFTensor):
        return tensor.to("meta")
    # A per-tensor scale is checked to be finite.
    return torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu" if name.endswith(".scale") else "meta")
