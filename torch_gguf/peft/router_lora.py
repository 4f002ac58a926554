"""LoRA on a router's matrix, on the CPU. PEFT would add the update to the whole matrix for every token."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from torch_gguf.backends import low_rank
from torch_gguf.backends.modes import is_autocast
from torch_gguf.ops.dispatch import is_traced
from torch_gguf.ops.expert_sums import are_plain_float32, with_values
from torch_gguf.peft.factors import factors_of
from torch_gguf.tensor.deferred import Deferred


def adapted_matrix(layer: Any) -> Tensor | None:
    """Adds a `ParamWrapper`'s updates to its dense matrix. None for any other layer, or with no update."""
    if type(layer) is not lora.ParamWrapper or layer.disable_adapters or layer.merged:
        return None
    names, matrix = [name for name in layer.active_adapters if name in layer.lora_A], layer.get_param()
    is_alone = layer.base_layer is layer.get_base_layer()
    if not (names and is_alone and type(matrix) is nn.Parameter and matrix.dim() == 2):
        return None
    updates = [(layer.scaling[name], *factors_of(layer, name)) for name in names]

    def add_up() -> Tensor:
        return matrix + functools.reduce(torch.add, map(layer.get_delta_weight, names))

    tensors = [matrix, *(factor for _, *factors in updates for factor in factors)]
    if is_autocast(matrix) or not are_plain_float32(*tensors):
        return add_up()
    adapted = _AdaptedMatrix(add_up, matrix.shape, matrix)
    adapted.matrix, adapted.updates = matrix, updates
    return adapted


class _AdaptedMatrix(Deferred):
    """A matrix plus its LoRA updates. `F.linear` applies them one by one, and others get their sum."""

    matrix: Tensor
    updates: list[tuple[float, Tensor, Tensor]]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and are_plain_float32(args[0]) and type(args[1]) is cls:
            product = args[1].times(args[0])
            return product if len(args) == 2 or args[2] is None else product + args[2]
        if func is Tensor.type and args[1:] == (torch.float32,):  # as DeepSeek's router asks
            return args[0]
        return super().__torch_function__(func, types, args, kwargs)

    def times(self, x: Tensor) -> Tensor:
        rows = x.detach().reshape(-1, x.shape[-1])
        found = low_rank.shrink(rows, self.matrix.detach(), 1)
        for scale, a, b in self.updates:
            low_rank.expand(found, low_rank.shrink(rows, a.detach(), scale), b.detach())
        found = found.view(*x.shape[:-1], len(self.matrix))
        needs_graph = is_traced(x, self.matrix, *(factor for _, *factors in self.updates for factor in factors))
        return with_values(F.linear(x, self._as_plain()), found) if needs_graph else found

    def _as_plain(self) -> Tensor:
        return self._compute()
