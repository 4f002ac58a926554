"""Invertible rearrangements between a file's tensors and a model's parameters. They keep packed tensors packed."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedConfig


class Transform(Protocol):
    def from_file(self, tensor: Tensor, config: PreTrainedConfig) -> Tensor: ...

    def to_file(self, tensor: Tensor, config: PreTrainedConfig) -> Tensor: ...


@dataclass(frozen=True)
class InterleavedHeads:
    """The file keeps each pair of rows that RoPE rotates side by side; transformers keeps them half a head apart."""

    heads: str  # the config's attribute that counts them

    def from_file(self, tensor: Tensor, config: PreTrainedConfig) -> Tensor:
        return _transpose_rows(tensor, getattr(config, self.heads), -1, 2)

    def to_file(self, tensor: Tensor, config: PreTrainedConfig) -> Tensor:
        return _transpose_rows(tensor, getattr(config, self.heads), 2, -1)


def _transpose_rows(tensor: Tensor, *grid: int) -> Tensor:
    order = torch.arange(len(tensor), device=tensor.device).view(grid).transpose(1, 2)
    return tensor.index_select(0, order.flatten())
