"""Layers whose weight is more than one packed tensor: with a per-tensor scale, in parts, or reordered."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_gguf.nn.unpacking import set_values
from torch_gguf.pickling import PickledByKey
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.fallback import DeferredView
from torch_gguf.tensor.matmul import autocast, expert_linear


class ScaledMatrix(PickledByKey, nn.Module):
    """One matrix of a file, with the scale that lies beside it."""

    weight: Tensor
    weight_scale: Tensor | None

    def __init__(self, weight: Tensor, scale: Tensor | None = None) -> None:
        super().__init__()
        hold(self, "weight", weight, scale)

    def forward(self, x: Tensor) -> Tensor:
        return scaled_matmul(x, self.weight, self.weight_scale)

    def extra_repr(self) -> str:
        return summarize_weight(self, "weight")


class AssembledLinear(PickledByKey, nn.Linear):
    """An `nn.Linear` whose weight is `cat(parts)[rows]`, and applies to `input[..., columns]`."""

    parts: Any
    rows: Tensor | None
    columns: Tensor | None
    _keeps_columns = False  # whether `columns` is known to change nothing, as for a Qwen3.5 with ungrouped heads

    def __init__(
        self,
        parts: Sequence[ScaledMatrix],
        bias: Tensor | None,
        rows: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = parts[0].weight.shape[1], sum(len(part.weight) for part in parts)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias))
        self._take(parts, rows, columns)

    @classmethod
    def assemble(cls, layer: Any, part: ScaledMatrix) -> None:
        """Turns a plain layer into one of these in place, so that its hooks and every reference to it hold."""
        del layer.weight
        layer.__class__ = cls
        layer._take([part], None, None)

    def disassemble(self) -> None:
        """Undoes `assemble`, all but the scale: the layer is about to get another weight."""
        weight = self.parts[0].weight
        del self.parts, self.rows, self.columns
        self.__class__ = nn.Linear  # type: ignore[assignment]
        self.register_parameter("weight", weight)

    def _take(self, parts: Sequence[ScaledMatrix], rows: Tensor | None, columns: Tensor | None) -> None:
        self.parts = nn.ModuleList(parts).train(self.training)
        self.register_buffer("rows", rows)
        self.register_buffer("columns", columns)
        self._keeps_columns = columns is not None and not columns.is_meta and bool((columns.diff() == 1).all())

    def forward(self, input: Tensor) -> Tensor:
        x = input if self.columns is None or self._keeps_columns else input[..., self.columns]
        out = torch.cat([part(x) for part in self.parts], -1) if len(self.parts) > 1 else self.parts[0](x)
        out = out if self.rows is None else out[..., self.rows]
        return out if self.bias is None else out + self.bias.to(out.dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The matrix that a plain layer would hold, for code that bypasses `forward`. Writing to it raises."""
        if draft := vars(self).get("_draft"):
            return draft[0]
        return DeferredView(self._dequantize, (self.out_features, self.in_features), self.parts[0].weight)

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """Makes the weight writable for a while.

        Meanwhile `weight` is a plain parameter. What is written to it goes to the parts, which become dense.
        """
        self._draft = [draft := nn.Parameter(self._dequantize(), requires_grad=False)]
        try:
            yield
        finally:
            del self._draft
        weight = draft if self.columns is None else draft[:, self.columns]
        weight = weight if self.rows is None else weight[self.rows.argsort()]
        for part, rows in zip(self.parts, weight.split([len(part.weight) for part in self.parts]), strict=True):
            set_held_values(part, "weight", rows)

    def _dequantize(self) -> Tensor:
        weight = torch.cat([held_values(part, "weight") for part in self.parts])
        weight = weight if self.rows is None else weight[self.rows]
        return weight if self.columns is None else weight[:, self.columns.argsort()]


def hold(module: nn.Module, name: str, weight: Tensor, scale: Tensor | None) -> None:
    """Registers a weight and its per-tensor scale on a module.

    The scale is kept as the bits of its float32, which no cast rounds: it can be too small for float16.
    """
    module.register_parameter(name, nn.Parameter(weight, requires_grad=not isinstance(weight, GGUFTensor)))
    module.register_buffer(f"{name}_scale", None if scale is None else scale.float().view(torch.int32))


def held_values(module: nn.Module, name: str) -> Tensor:
    weight, bits = getattr(module, name).detach(), getattr(module, f"{name}_scale")
    return dense(weight, None if bits is None else bits.view(torch.float32), weight.dtype)


def set_held_values(module: nn.Module, name: str, values: Tensor) -> None:
    bits = getattr(module, f"{name}_scale")
    set_values(module, name, values if bits is None else dense(values, 1 / bits.view(torch.float32), torch.float32))


def summarize_weight(module: nn.Module, name: str) -> str:
    weight, is_scaled = getattr(module, name), getattr(module, f"{name}_scale") is not None
    format = weight.format.name if isinstance(weight, GGUFTensor) else weight.dtype
    return f"{name}={'scaled ' if is_scaled else ''}{format}{list(weight.shape)}"


def scaled_matmul(x: Tensor, weight: Tensor, scale_bits: Tensor | None, ids: Tensor | None = None) -> Tensor:
    """A matmul times its per-tensor scale: with a matrix, or with the experts `ids` of a stack."""
    if scale_bits is None:
        return F.linear(x, weight) if ids is None else expert_linear(x, weight, ids)
    scale, dtype = scale_bits.view(torch.float32), autocast(x).dtype
    wide = torch.promote_types(dtype, torch.float32)  # before its scale, a matmul can overflow float16
    with torch.autocast(x.device.type, enabled=False):
        out = scaled_matmul(x.to(wide), weight if isinstance(weight, GGUFTensor) else weight.to(wide), None, ids)
    return (out * (scale if ids is None else scale[ids, None])).to(dtype)


def dense(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The values of a packed or plain tensor, times its one scale or one for each expert, rounded once to `dtype`."""
    weight = weight.to(dtype if scale is None else torch.promote_types(dtype, torch.float32))
    values = weight.dequantize() if isinstance(weight, GGUFTensor) else weight
    return values if scale is None else (values * scale.view(-1, *[1] * (weight.dim() - 1))).to(dtype)
