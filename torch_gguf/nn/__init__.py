"""Modules over packed weights. `QuantLinear` is defined here, since pickles name it by this module."""

from typing import Any

import torch
from torch import Tensor

from torch_gguf.formats import get_format
from torch_gguf.internals.of_torch import own_parameters
from torch_gguf.nn.first_use import announce_packed_module
from torch_gguf.nn.shared_input import shared_result
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.matmul import linear


class QuantLinear(torch.nn.Linear):
    """An `nn.Linear` whose frozen weight is a `GGUFTensor`.

    A new layer starts as `nn.Linear` does, with uniform random weights, but packed as Q8_0. `from_weight` makes one
    around a weight that you have.

    Args:
        in_features: the width of the input, a multiple of 32.
        out_features: the width of the output.
        bias, device, dtype: as in `nn.Linear`.

    Raises:
        ValueError: if `in_features` is no multiple of 32.

    Example:
        >>> tg.QuantLinear(256, 4)
        QuantLinear(in_features=256, out_features=4, bias=True, format=Q8_0, precision=exact)
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> "QuantLinear":
        announce_packed_module()  # here, so that it holds for an unpickled layer too
        return super().__new__(cls)

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        torch.nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        bound = max(in_features, 1) ** -0.5
        self.weight = torch.nn.Parameter(_uniform(out_features, in_features, bound, device, dtype), False)
        values = torch.empty(out_features, device=device, dtype=dtype).uniform_(-bound, bound)
        self.register_parameter("bias", torch.nn.Parameter(values) if bias else None)

    @classmethod
    def from_weight(cls, weight: GGUFTensor, bias: Tensor | None = None) -> "QuantLinear":
        """Makes a layer that shares the memory of `weight` and `bias`. A parameter is kept as it is, so ties hold.

        Args:
            weight: a packed matrix `[out_features, in_features]`.
            bias: `[out_features]`, if the layer has one.

        Returns:
            The layer.

        Raises:
            TypeError: if `weight` is not packed.
            ValueError: if it is no matrix, or `bias` does not fit it.

        Example:
            >>> layer = tg.QuantLinear.from_weight(tg.quantize(torch.randn(4, 256), "Q4_K"))
        """
        if not isinstance(weight, GGUFTensor):
            raise TypeError(f"the weight must be a GGUFTensor, not {type(weight).__name__}")
        if weight.dim() != 2:
            raise ValueError(f"the weight must be a matrix, not {list(weight.shape)}")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"a weight of {list(weight.shape)} cannot take a bias of {list(bias.shape)}")
        layer = cls(0, 0, bias is not None, device="meta")  # the weight's rows need not be whole Q8_0 blocks
        layer.out_features, layer.in_features = weight.shape
        layer.weight = weight if isinstance(weight, torch.nn.Parameter) else torch.nn.Parameter(weight, False)
        if bias is not None:
            layer.bias = bias if isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        if (shared := shared_result(self, input)) is not None:
            return shared
        own = own_parameters(self)
        weight, bias = (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (self.weight, self.bias)
        if isinstance(weight, GGUFTensor):
            return linear(input, weight, bias)  # what F.linear does, less the cost of __torch_function__
        return super().forward(input)

    def extra_repr(self) -> str:
        if not isinstance(self.weight, GGUFTensor):
            return super().extra_repr()
        return f"{super().extra_repr()}, format={self.weight.format.name}, precision={self.weight.precision}"


def _uniform(rows: int, columns: int, bound: float, device: Any, dtype: torch.dtype | None) -> GGUFTensor:
    """A Q8_0 matrix of random values between `-bound` and `bound`."""
    format = get_format("Q8_0")
    shape = rows, format.row_bytes(columns) // format.block_bytes, format.block_bytes
    blocks = torch.randint(-127, 128, shape, dtype=torch.int8, device=device)
    blocks[..., format.fields["d"]] = blocks.new_full([1], bound / 127, dtype=torch.float16).view(torch.int8)
    return GGUFTensor.from_blocks(blocks.view(torch.uint8).flatten(1), format, dtype or torch.get_default_dtype())
