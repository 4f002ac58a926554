"""Layers whose weight is more than one packed tensor: with a per-tensor scale, in parts, or reordered."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_gguf.internals.of_torch import own_buffers, own_parameters
from torch_gguf.nn.unpacking import set_values
from torch_gguf.pickling import PickledByKey
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.fallback import DeferredView
from torch_gguf.tensor.matmul import autocast, expert_linear, linear


class ScaledMatrix(PickledByKey, nn.Module):
    """One matrix of a file, with the scale that lies beside it."""

    weight: Tensor
    weight_scale: Tensor | None

    def __init__(self, weight: Tensor, scale: Tensor | None = None) -> None:
        super().__init__()
        hold(self, "weight", weight, scale)

    def forward(self, x: Tensor) -> Tensor:
        weight = own_parameters(self).get("weight")
        if isinstance(weight, GGUFTensor) and own_buffers(self)["weight_scale"] is None:
            return linear(x, weight)
        return scaled_matmul(x, self.weight, self.weight_scale)

    def extra_repr(self) -> str:
        return summarize_weight(self, "weight")


class Assembled(PickledByKey, nn.Module):
    """A layer whose weight is `cat(parts)[rows]`, with its columns in the order `columns`."""

    parts: Any
    rows: Tensor | None
    columns: Tensor | None
    _stock: type[nn.Module] = nn.Linear  # the class that it stands in for
    _keeps_columns = False  # whether `columns` is known to change nothing, as for a Qwen3.5 with ungrouped heads

    def disassemble(self) -> None:
        """Makes this a plain layer around its first part, as that is stored. It is about to get another weight."""
        weight = self.parts[0].weight
        del self.parts, self.rows, self.columns
        self.__class__ = self._stock  # type: ignore[assignment]
        self.weight = weight  # type: ignore[misc]

    def become_stock(self) -> nn.Parameter:
        """Makes this a plain layer with a dense weight, in place. Returns that weight."""
        weight = nn.Parameter(self._dequantize().contiguous())
        self.disassemble()
        self.weight = weight  # type: ignore[misc]
        return weight

    def _take(self, parts: Sequence[nn.Module], rows: Tensor | None, columns: Tensor | None) -> None:
        self.parts = nn.ModuleList(parts).train(self.training)
        self.register_buffer("rows", rows)
        self.register_buffer("columns", columns)
        if columns is not None and not columns.is_meta:
            self._keeps_columns = torch.equal(columns, torch.arange(len(columns), device=columns.device))

    @property
    def weight(self) -> Tensor:
        """The matrix that a plain layer would hold, for code that bypasses `forward`. Writing to it raises."""
        if draft := vars(self).get("_draft"):
            return draft[0]
        shape = sum(len(part.weight) for part in self.parts), self.parts[0].weight.shape[1]
        view = DeferredView(self._dequantize, shape, first := self.parts[0].weight)
        vars(view)["data_ptr"] = first.data_ptr  # by which PEFT tells whether a head is still tied
        return view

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
            self._set_part_values(part, rows)

    def holds(self, values: Tensor) -> bool:
        """Whether these are the weight's own values."""
        return torch.equal(self._dequantize().to(values), values)

    def join_in_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Replaces this layer's entries in a state dict with those of the stock layer."""
        for name in self.state_dict(prefix=prefix).keys() - {f"{prefix}bias"}:
            del state[name]
        state[f"{prefix}weight"] = self._dequantize()

    def split_in_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Prepares to load such entries. The layer stays as it is if they bring its own values back."""
        if (values := state.get(f"{prefix}weight")) is None:
            return
        if self.holds(values):
            del state[f"{prefix}weight"]
            state.update(self.state_dict(prefix=prefix) | state)
        else:
            self.become_stock().requires_grad_(False)

    def _dequantize(self) -> Tensor:
        weight = torch.cat([self._part_values(part) for part in self.parts])
        weight = weight if self.rows is None else weight[self.rows]
        return weight if self.columns is None else weight[:, self.columns.argsort()]

    def _part_values(self, part: ScaledMatrix) -> Tensor:
        return held_values(part, "weight")

    def _set_part_values(self, part: ScaledMatrix, values: Tensor) -> None:
        set_held_values(part, "weight", values)


class AssembledLinear(Assembled, nn.Linear):  # type: ignore[override]
    """An `nn.Linear` whose weight is `cat(parts)[rows]`, and applies to `input[..., columns]`."""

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

    def forward(self, input: Tensor) -> Tensor:
        rows, columns, bias = own_buffers(self)["rows"], own_buffers(self)["columns"], self.bias
        out = self._multiply(input if columns is None or self._keeps_columns else input[..., columns])
        out = out if rows is None else out[..., rows]
        return out if bias is None else out + bias.to(out.dtype)

    def _multiply(self, x: Tensor) -> Tensor:
        first, *others = (part(x) for part in self.parts)
        return torch.cat([first, *others], -1) if others else first


def held_weight(layer: Any) -> Tensor:
    """Returns a layer's stored tensor. A head and an embedding are tied if theirs is the same object."""
    return layer.parts[0].weight if isinstance(layer, Assembled) else layer.weight


def hold(module: nn.Module, name: str, weight: Tensor, scale: Tensor | None) -> None:
    """Registers a weight and its per-tensor scale on a module.

    The scale is kept as the bits of its float32, which no cast rounds: it can be too small for float16.
    """
    module.register_parameter(name, nn.Parameter(weight, requires_grad=not isinstance(weight, GGUFTensor)))
    module.register_buffer(f"{name}_scale", None if scale is None else scale.float().view(torch.int32))


def held_values(module: nn.Module, name: str, dtype: torch.dtype | None = None) -> Tensor:
    weight, bits = getattr(module, name).detach(), getattr(module, f"{name}_scale")
    return dense(weight, None if bits is None else bits.view(torch.float32), dtype or weight.dtype)


def set_held_values(module: nn.Module, name: str, values: Tensor) -> None:
    bits = getattr(module, f"{name}_scale")
    set_values(module, name, values if bits is None else dense(values, 1 / bits.view(torch.float32), torch.float32))


def summarize_weight(module: nn.Module, name: str) -> str:
    weight, is_scaled = getattr(module, name), getattr(module, f"{name}_scale") is not None
    format = weight.format.name if isinstance(weight, GGUFTensor) else weight.dtype
    return f"{name}={'scaled ' if is_scaled else ''}{format}{list(weight.shape)}"


def scaled_matmul(x: Tensor, weight: Tensor, scale_bits: Tensor | None, ids: Tensor | None = None) -> Tensor:
    """Multiplies by a matrix, or by the experts `ids` of a stack, and then by the per-tensor scale."""
    if scale_bits is None:
        return F.linear(x, weight) if ids is None else expert_linear(x, weight, ids)
    scale, dtype = scale_bits.view(torch.float32), autocast(x).dtype
    wide = torch.promote_types(dtype, torch.float32)  # before its scale, a matmul can overflow float16
    with torch.autocast(x.device.type, enabled=False):
        out = scaled_matmul(x.to(wide), weight if isinstance(weight, GGUFTensor) else weight.to(wide), None, ids)
    return (out * (scale if ids is None else scale[ids, None])).to(dtype)


def dense(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Dequantizes a tensor and applies its scale, or each expert's. The result is rounded once to `dtype`."""
    weight = weight.to(dtype if scale is None else torch.promote_types(dtype, torch.float32))
    values = weight.dequantize() if isinstance(weight, GGUFTensor) else weight
    return values if scale is None else (values * scale.view(-1, *[1] * (weight.dim() - 1))).to(dtype)
