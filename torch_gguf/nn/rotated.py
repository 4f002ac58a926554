"""Layers whose packed weight is stored rotated, as `W D H`: with signs `D` and a block Hadamard matrix `H`.

`D H` is orthogonal, so a layer gives the product with `W` by rotating its input in the same way. Everything outside
these layers sees `W`: their inputs and outputs, `weight`, and what is merged into it.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_gguf.internals.of_torch import own_buffers
from torch_gguf.nn.assembled import Assembled, AssembledLinear, ScaledMatrix, held_values, set_held_values
from torch_gguf.nn.expert_updates import Update
from torch_gguf.nn.experts import PackedExperts, Stack
from torch_gguf.nn.shared_input import SharedInput, shared_result, shared_rotation
from torch_gguf.nn.tables import AssembledEmbedding, ScaledRows
from torch_gguf.ops.layers import call_hadamard
from torch_gguf.pickling import PickledByKey


class Hadamard(PickledByKey, nn.Module):
    """Multiplies the last dimension by `D H`, or by its inverse."""

    sign_bits: Tensor | None  # of float32 values, which no cast of the model may change

    def __init__(self, block: int, signs: Tensor | None) -> None:
        super().__init__()
        self.block = block
        self.register_buffer("sign_bits", None if signs is None else signs.float().view(torch.int32))
        # Equal for equal transforms, whose layers may then share one result.
        self.key = block, None if signs is None else hashlib.sha256((signs > 0).numpy().tobytes()).hexdigest()

    def forward(self, x: Tensor, inverse: bool = False) -> Tensor:
        bits = own_buffers(self)["sign_bits"]
        return call_hadamard(x, None if bits is None else bits.view(torch.float32).to(x.device), self.block, inverse)

    def restored(self, module: nn.Module, name: str) -> Tensor:
        """Undoes the rotation of a module's weight. The values are rounded once to its dtype."""
        dtype = getattr(module, name).dtype
        wide = held_values(module, name, torch.promote_types(dtype, torch.float32))
        return Hadamard.forward(self, wide, inverse=True).to(dtype)

    def add(self, module: nn.Module, name: str, update: Tensor) -> None:
        """Adds to the true values of a module's rotated weight, which becomes dense. Where it is zero, none changes."""
        wide = torch.promote_types(update.dtype, torch.float32)
        set_held_values(module, name, held_values(module, name, wide) + Hadamard.forward(self, update.to(wide)))

    def extra_repr(self) -> str:
        return f"block={self.block}, signs={self.sign_bits is not None}"


class Rotated(Assembled):
    """A layer whose parts are all rotated by its `hadamard`."""

    hadamard: Hadamard

    def disassemble(self) -> None:
        del self.hadamard
        super().disassemble()

    def _part_values(self, part: ScaledMatrix) -> Tensor:
        return self.hadamard.restored(part, "weight")

    def _set_part_values(self, part: ScaledMatrix, values: Tensor) -> None:
        self.hadamard.add(part, "weight", values - self._part_values(part))


class RotatedLinear(Rotated, AssembledLinear):  # type: ignore[override]
    """An `nn.Linear` over rotated parts. The order of `columns` applies before the rotation."""

    def __init__(self, hadamard: Hadamard, parts: Sequence[ScaledMatrix], bias: Tensor | None, **orders: Any) -> None:
        super().__init__(parts, bias, **orders)
        self.hadamard = hadamard

    def _multiply(self, x: Tensor) -> Tensor:
        x = shared_rotation(self.hadamard, x)
        return super()._multiply(x) if (shared := shared_result(self, x)) is None else shared


class RotatedEmbedding(Rotated, AssembledEmbedding):  # type: ignore[override]
    """An `nn.Embedding` that looks rotated rows up, and turns them back."""

    def __init__(self, hadamard: Hadamard, part: ScaledRows, padding_idx: int | None) -> None:
        super().__init__(part, padding_idx)
        self.hadamard = hadamard

    def forward(self, input: Tensor) -> Tensor:
        return self.hadamard(super().forward(input), inverse=True)


class RotatedExperts(PackedExperts):
    """Packed experts, of which the stacks that are named in `hadamards` are rotated."""

    hadamards: Any

    def __init__(self, stock: Any, stacks: Mapping[str, Stack], hadamards: Mapping[str, Hadamard]) -> None:
        super().__init__(stock, stacks)
        self.hadamards = nn.ModuleDict({f"of_{stack}": hadamard for stack, hadamard in hadamards.items()})

    def hadamard_of(self, stack: str) -> Hadamard | None:
        # Under the stack's own name, PEFT would take it for one of the linear layers that it is to adapt.
        return getattr(self.hadamards, f"of_{stack}", None)

    def inner(self, hidden_states: Tensor, ids: Tensor, updates: Sequence[Update] = ()) -> Tensor:
        if torch.compiler.is_compiling():
            return super().inner(hidden_states, ids, updates)
        with SharedInput(()):  # so that gate and up share one transform
            return super().inner(hidden_states, ids, updates)

    def stock_values(self, parameter: str) -> Tensor:
        return self._joined([self._true_values(stack) for stack in self._stacks(parameter)])

    def set_stock_values(self, parameter: str, values: Tensor) -> None:
        stacks = self._stacks(parameter)
        for stack, run in zip(stacks, self._halves(values, 1) if len(stacks) > 1 else [values], strict=True):
            if hadamard := self.hadamard_of(stack):
                hadamard.add(self, stack, run - self._true_values(stack))
            else:
                set_held_values(self, stack, run)

    def _true_values(self, stack: str) -> Tensor:
        hadamard = self.hadamard_of(stack)
        return hadamard.restored(self, stack) if hadamard else held_values(self, stack)

    def _project(self, stack: str, x: Tensor, ids: Tensor) -> Tensor:
        hadamard = self.hadamard_of(stack)
        return super()._project(stack, shared_rotation(hadamard, x) if hadamard else x, ids)


def make_plain(module: nn.Module) -> None:
    """Turns each rotated linear layer and embedding in `module` into the stock one, with its true and dense weight."""
    for layer in list(module.modules()):
        if isinstance(layer, Rotated):
            layer.become_stock().requires_grad_(False)
