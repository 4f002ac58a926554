"""Invertible changes between a file's tensors and a model's parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

Config = Any  # a transformers config, or the attributes that have been read for one so far


class Transform(Protocol):
    def from_file(self, tensor: Tensor, config: Config) -> Tensor: ...

    def to_file(self, tensor: Tensor, config: Config) -> Tensor: ...


@dataclass(frozen=True)
class Reordered:
    """Rows or columns in another order. Reordering rows keeps a packed tensor packed."""

    arrange: Callable[[Tensor, Config], Tensor]  # puts a vector of the model's indices in the file's order
    dim: int = 0

    def file_order(self, length: int, config: Config, device: torch.device | None = None) -> Tensor:
        return self.arrange(torch.arange(length, device=device), config).flatten()

    def from_file(self, tensor: Tensor, config: Config) -> Tensor:
        order = self.file_order(tensor.shape[self.dim], config, torch.device("cpu"))
        is_in_order = torch.equal(order, torch.arange(tensor.shape[self.dim], device="cpu"))  # as ungrouped heads are
        return tensor if is_in_order else tensor.index_select(self.dim, order.argsort().to(tensor.device))

    def to_file(self, tensor: Tensor, config: Config) -> Tensor:
        return tensor.index_select(self.dim, self.file_order(tensor.shape[self.dim], config, tensor.device))


def ungrouped(rows: Tensor, groups: int, sizes: Sequence[int]) -> Tensor:
    """Reorders rows from groups that each mix the kinds, such as Q, K and V, to one kind after another."""
    return torch.cat([kind.flatten() for kind in rows.view(groups, -1).split(list(sizes), 1)])


class Transposed:
    """A matrix that the file holds transposed.

    A packed tensor becomes a transposed view, which products read in the file's layout.
    """

    def from_file(self, tensor: Tensor, config: Config) -> Tensor:
        return tensor.mT

    to_file = from_file


@dataclass(frozen=True)
class Recoded:
    """A change to the values or the shape of a small tensor, which is made on its dequantized values."""

    decode: Callable[[Tensor], Tensor]
    encode: Callable[[Tensor, Config], Tensor]

    def from_file(self, tensor: Tensor, config: Config) -> Tensor:
        return self.decode(tensor.float())

    def to_file(self, tensor: Tensor, config: Config) -> Tensor:
        return self.encode(tensor.float(), config)


@dataclass(frozen=True)
class Padded:
    """A matrix of which the file holds more rows, which repeat the first. A packed one stays packed."""

    used: str  # the config's attributes for the two numbers of rows
    held: str

    def from_file(self, tensor: Tensor, config: Config) -> Tensor:
        return tensor[: getattr(config, self.used)]

    def to_file(self, tensor: Tensor, config: Config) -> Tensor:
        rows = torch.arange(getattr(config, self.held), device=tensor.device)
        return tensor.index_select(0, rows.where(rows < len(tensor), 0))


class Indices:
    """A table of integers, which ggml holds in 32 bits."""

    def from_file(self, tensor: Tensor, config: Config) -> Tensor:
        return tensor.long()

    def to_file(self, tensor: Tensor, config: Config) -> Tensor:
        return tensor.int()


def scaled(factor: float | Sequence[Sequence[float]]) -> Recoded:
    """Makes the transform for a tensor that the file holds times a number, or times one for each row."""

    def beside(tensor: Tensor) -> Tensor:
        return torch.as_tensor(factor, device=tensor.device)

    return Recoded(lambda stored: stored / beside(stored), lambda weight, c: weight * beside(weight))


TRANSPOSED = Transposed()
UNPACKED = Recoded(lambda stored: stored, lambda weight, c: weight)  # for a matrix that no matmul takes
PLUS_ONE = Recoded(lambda stored: stored - 1, lambda weight, c: weight + 1)
NEGATIVE_EXPONENTIAL = Recoded(lambda stored: (-stored).log(), lambda weight, c: -weight.exp())
DEPTHWISE_KERNEL = Recoded(lambda stored: stored.unsqueeze(1), lambda weight, c: weight.squeeze(1))


@dataclass(frozen=True)
class Cut:
    """A parameter that the file holds as several tensors, each with a run of its rows."""

    sizes: Callable[[Config], Sequence[int]] | None = None  # halves by default
    dim: int = 0

    def runs(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Shapes the file's tensors as slices of the parameter. Packed ones stay packed."""
        return tensors

    def restore(self, index: int, shape: torch.Size, run: Tensor) -> Tensor:
        """Turns one of the `runs` back into the file's tensor."""
        return run.view(shape)

    def to_file(self, tensor: Tensor, config: Config) -> Sequence[Tensor]:
        return tensor.split(list(self.sizes(config)), self.dim) if self.sizes else tensor.chunk(2, self.dim)
