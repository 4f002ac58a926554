"""The linear layer over a packed weight."""

from typing import Any

import torch
from torch import Tensor

from torch_gguf.nn.first_use import announce_packed_module
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.products import linear


class QuantLinear(torch.nn.Linear):
    """An `nn.Linear` whose frozen weight is a `GGUFTensor`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "QuantLinear":
        announce_packed_module()  # here, so that it holds for an unpickled layer too
        return super().__new__(cls)

    @classmethod
    def from_weight(cls, weight: GGUFTensor, bias: Tensor | None = None) -> "QuantLinear":
        """Shares the memory of `weight` and `bias`. A parameter is kept as it is, so ties to it hold."""
        if not isinstance(weight, GGUFTensor):
            raise TypeError(f"the weight must be a GGUFTensor, not {type(weight).__name__}")
        if weight.dim() != 2:
            raise ValueError(f"the weight must be a matrix, not {list(weight.shape)}")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"a weight of {list(weight.shape)} cannot take a bias of {list(bias.shape)}")
        layer = cls(weight.shape[1], weight.shape[0], bias is not None, device="meta")
        layer.weight = weight if isinstance(weight, torch.nn.Parameter) else torch.nn.Parameter(weight, False)
        if bias is not None:
            layer.bias = bias if isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if isinstance(weight, GGUFTensor):
            return linear(input, weight, self.bias)  # what F.linear does, less the cost of __torch_function__
        return super().forward(input)

    def extra_repr(self) -> str:
        if not isinstance(self.weight, GGUFTensor):
            return super().extra_repr()
        return f"{super().extra_repr()}, format={self.weight.format.name}, precision={self.weight.precision}"
