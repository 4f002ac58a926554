"""An adapter's low-rank updates of packed experts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_gguf.backends import low_rank
from torch_gguf.backends.modes import is_autocast
from torch_gguf.backends.panels import by_expert
from torch_gguf.backends.selection import is_native
from torch_gguf.ops.dispatch import is_traced, is_transformed
from torch_gguf.ops.expert_sums import with_values
from torch_gguf.tensor.matmul import expert_linear

_FEW_SLOTS = 8  # for each expert. More repay a copy of the factors, and a matmul for each.


class Update(NamedTuple):
    """A term `scale * b @ a`, for each expert, of one of the stock class's two parameters."""

    parameter: str
    scale: float
    a: Tensor
    b: Tensor
    matmul: Callable[[Tensor, Tensor, Tensor], Tensor] = expert_linear

    def prepared_for(self, x: Tensor, ids: Tensor) -> "Update":
        """Converts the update to its fastest form for one call, whose pieces then all get the same bits."""
        is_plain = type(x) is Tensor and all(type(each) in (Tensor, nn.Parameter) for each in (self.a, self.b))
        if is_traced() or is_transformed() or not (is_plain and is_native(x) and self.a.is_cpu):
            return self
        if ids.numel() > _FEW_SLOTS * len(self.a):
            return self._replace(a=_by_expert_in_memory(self.a), b=_by_expert_in_memory(self.b))
        fits = self.a.dtype == self.b.dtype == torch.float32 and ids.dtype == torch.int64 and ids.numel()
        return self._replace(matmul=_on_kernels) if fits and not is_autocast(x) else self


def terms(updates: Sequence[Update], parameter: str, x: Tensor, ids: Tensor) -> list[Tensor]:
    """Computes what each update of one parameter adds to its product with `x`."""
    own = [update for update in updates if update.parameter == parameter]
    return [matmul(matmul(x.to(a.dtype), a, ids) * scale, b, ids).to(x.dtype) for _, scale, a, b, matmul in own]


def _by_expert_in_memory(stack: Tensor) -> Tensor:
    """Makes each expert's values contiguous. PEFT interleaves them, and torch copies faster in 2-D."""
    return stack.flatten(1).contiguous().view(stack.shape)


def _on_kernels(x: Tensor, stack: Tensor, ids: Tensor) -> Tensor:
    found = low_rank.experts(x.detach(), stack.detach(), ids)
    return with_values(by_expert(F.linear, x, stack, ids), found) if is_traced(x, stack) else found
