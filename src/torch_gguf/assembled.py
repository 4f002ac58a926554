"""Layers whose weight is more than one packed tensor: it has a side scale, several parts, or its columns reordered."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.fallback import DeferredView
from torch_gguf.tensor.products import autocast, expert_linear


class Product(nn.Module):
    """One tensor of a file, a matrix or a stack of experts, with the scale and the bias that lie beside it."""

    scale_bits: Tensor | None

    def __init__(self, weight: Tensor, scale: Tensor | None = None, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=not isinstance(weight, GGUFTensor))
        self.bias = None if bias is None else nn.Parameter(bias)
        # As integers, which no cast of the model rounds: a scale can be too small for float16.
        self.register_buffer("scale_bits", None if scale is None else scale.float().view(torch.int32))

    def forward(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        if self.scale_bits is None:
            out = self._multiply(x, ids)
        else:
            scale, dtype = self.scale_bits.view(torch.float32), autocast(x).dtype
            with torch.autocast(x.device.type, enabled=False):  # before its scale, a product can overflow float16
                out = self._multiply(x.to(torch.promote_types(dtype, torch.float32)), ids)
            out = (out * (scale if ids is None else scale[ids, None])).to(dtype)
        if self.bias is None:
            return out
        return out + (self.bias if ids is None else self.bias[ids]).to(out.dtype)

    def _multiply(self, x: Tensor, ids: Tensor | None) -> Tensor:
        return F.linear(x, self.weight) if ids is None else expert_linear(x, self.weight, ids)

    def dequantize(self) -> Tensor:
        scale = None if self.scale_bits is None else self.scale_bits.view(torch.float32)
        return dense(self.weight.detach(), scale, self.weight.dtype)

    def extra_repr(self) -> str:
        format = self.weight.format.name if isinstance(self.weight, GGUFTensor) else self.weight.dtype
        return f"{list(self.weight.shape)}, format={format}, scaled={self.scale_bits is not None}"


class AssembledLinear(nn.Linear):
    """An `nn.Linear` whose weight is `cat(parts)[rows]`, and applies to `input[..., columns]`."""

    rows: Tensor | None
    columns: Tensor | None

    def __init__(
        self, parts: Sequence[Product], bias: Tensor | None, rows: Tensor | None = None, columns: Tensor | None = None
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = parts[0].weight.shape[1], sum(len(part.weight) for part in parts)
        self.parts: Any = nn.ModuleList(parts)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias))
        self.register_buffer("rows", rows)
        self.register_buffer("columns", columns)

    def forward(self, input: Tensor) -> Tensor:
        x = input if self.columns is None else input[..., self.columns]
        out = torch.cat([part(x) for part in self.parts], -1) if len(self.parts) > 1 else self.parts[0](x)
        out = out if self.rows is None else out[..., self.rows]
        return out if self.bias is None else out + self.bias.to(out.dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The matrix that a plain layer would hold, for code that bypasses `forward`. Writing to it raises."""
        return DeferredView(self._dequantize, (self.out_features, self.in_features), self.parts[0].weight)

    def _dequantize(self) -> Tensor:
        weight = torch.cat([part.dequantize() for part in self.parts])
        weight = weight if self.rows is None else weight[self.rows]
        return weight if self.columns is None else weight[:, self.columns.argsort()]


def dense(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The values of a packed or plain tensor, times its one scale or one for each expert, rounded once to `dtype`."""
    weight = weight.to(dtype if scale is None else torch.promote_types(dtype, torch.float32))
    values = weight.dequantize() if isinstance(weight, GGUFTensor) else weight
    return values if scale is None else (values * scale.view(-1, *[1] * (weight.dim() - 1))).to(dtype)
