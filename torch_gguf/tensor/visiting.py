"""A packed weight that belongs to a GPU, but whose bytes stay in the file's map."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_gguf import ops
from torch_gguf.backends import staging
from torch_gguf.backends.visits import Visits
from torch_gguf.internals.of_torch import TO_COPY, tree_map_only
from torch_gguf.ops.linear_map import LinearMap
from torch_gguf.tensor.addresses import without_memory
from torch_gguf.tensor.packed import GGUFTensor, wrap

aten = torch.ops.aten

# The fewest rows of input for which a weight visits the GPU. The first is llama.cpp's threshold. A stack has a row for
# each token and each of its experts, and visits whole, though the CPU would read only the chosen experts.
MATRIX_ROWS, STACK_ROWS = 32, 512

_LOOKUPS = aten.embedding.default, aten.index_select.default, aten.index.Tensor


class VisitingTensor(GGUFTensor):
    """A packed weight whose `blocks` are on the CPU, but whose `device` is the GPU.

    PEFT therefore puts adapters on the GPU, and trainers leave the weight alone.
    A matmul of few tokens runs on the CPU. For more, the bytes visit the GPU, and again in the backward pass.
    """

    visits: Visits

    @classmethod
    def of(cls, weight: GGUFTensor, visits: Visits) -> "VisitingTensor":
        visitor = without_memory(cls, weight.shape, weight.stride(), dtype=weight.dtype, device=visits.device)
        vars(visitor).update(blocks=weight.blocks, _encoding=weight._encoding, _is_part=weight._is_part, visits=visits)
        return visitor

    def at_home(self) -> GGUFTensor:
        return wrap(self.blocks, self._encoding)

    def dequantize(self) -> Tensor:
        return wrap(staging.to_device(self.blocks, self.device), self._encoding).dequantize()

    def applied_to(self, x: Tensor, ids: Tensor | None, on_cpu: Callable[..., Tensor]) -> Tensor:
        """`x @ self.T`, or the same with the experts `ids` of a stack. `on_cpu(x, weight, ids)` serves few tokens."""
        is_few = x.shape[:-1].numel() < MATRIX_ROWS if ids is None else ids.numel() < STACK_ROWS
        if is_few or self._encoding.folded:
            self.visits.release()
            return on_cpu(x.cpu(), self.at_home(), ids if ids is None else ids.cpu()).to(x.device)
        visits, blocks, name, fast = self.visits, self.blocks, self._encoding.format, self.precision == "fast"
        if ids is not None:
            return LinearMap.apply(
                lambda x, ids: ops.experts(x, visits.fetch(blocks), ids, name, fast),
                lambda grad, ids: ops.experts_backward(grad, visits.fetch(blocks), ids, name, fast),
                x,
                ids,
            )
        fast = fast and not self._encoding.transposed
        ways = [
            lambda x: ops.linear(x, visits.fetch(blocks), None, name, fast),
            lambda grad: ops.linear_backward(grad, visits.fetch(blocks), name, fast),
        ]
        return LinearMap.apply(*(reversed(ways) if self._encoding.transposed else ways), x)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = dict(kwargs or {}), args[0][0] if func is aten.cat.default else args[0]
        if not isinstance(first, cls) or func is aten.copy_.default:
            return GGUFTensor.__torch_dispatch__(func, types, args, kwargs)
        if func is TO_COPY:
            if (kwargs.get("device") or first.device) != first.device:
                return func(first.at_home(), **kwargs)
            return cls.of(func(first.at_home(), **kwargs | {"device": first.blocks.device}), first.visits)
        if func in _LOOKUPS:  # Only the chosen rows travel.
            rest = tree_map_only(Tensor, Tensor.cpu, args[1:])
            return func(first.at_home(), *rest, **kwargs).to(first.device)
        if func is aten.new_zeros.default:
            kwargs["device"] = kwargs.get("device") or first.device
        result = GGUFTensor.__torch_dispatch__(func, types, args, kwargs)
        with torch.inference_mode(first.is_inference()):  # A view is an inference tensor only if its base is.
            return tree_map_only(GGUFTensor, lambda packed: cls.of(packed, first.visits), result)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = VisitingTensor.of(wrap(self.blocks.clone(), self._encoding), self.visits)
        return torch.nn.Parameter(twin, False) if isinstance(self, torch.nn.Parameter) else twin
