"""Training through a layer of experts a few experts at a time, so that no activation has a row for every choice."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_gguf.nn.recomputing import Piece, recomputed, rows_in_piece
from torch_gguf.ops.expert_sums import mixed

# From `x[tokens, width]`, `ids[tokens, slots]` and an adapter's factors to `[tokens, slots, width]`.
Experts = Callable[[Tensor, Tensor, Sequence[Tensor]], Tensor]


def mix_in_pieces(experts: Experts, x: Tensor, ids: Tensor, weights: Tensor, factors: Sequence[Tensor]) -> Tensor:
    """Sums each token's experts' outputs, times their `weights`, a few experts at a time."""
    slots, rows = ids.shape[1], rows_in_piece(x, x.shape[1])
    runs = _runs_of_experts(ids.flatten(), rows)

    def outputs_of(choices: Tensor, inputs: Tensor, factors: Sequence[Tensor]) -> Tensor:
        return experts(inputs, ids.reshape(-1, 1)[choices], factors)[:, 0]

    def weighted(choices: Tensor, inputs: Tensor, weights: Tensor, *factors: Tensor) -> Tensor:
        return outputs_of(choices, inputs, factors) * weights.reshape(-1, 1)[choices]

    def whole(x: Tensor, weights: Tensor, *factors: Tensor) -> Tensor:
        """Runs all pieces, and sums each token's outputs in slot order, which gives the bits of inference."""
        outputs = x.new_empty(0)
        for choices in runs:
            found = outputs_of(choices, x.index_select(0, choices // slots), factors)
            outputs = outputs if len(outputs) else found.new_empty(ids.numel(), found.shape[1])
            outputs.index_copy_(0, choices, found)
        total = x.new_empty(len(x), outputs.shape[1])
        parts = (each.split(max(1, rows // slots)) for each in (total, outputs.view(*ids.shape, -1), weights))
        for part, out, weight in zip(*parts, strict=True):
            part.copy_(mixed(out, weight))
        return total

    pieces = [Piece(choices // slots, functools.partial(weighted, choices)) for choices in runs]
    return recomputed(whole, pieces, x, weights, *factors)


def _runs_of_experts(ids: Tensor, length: int) -> Sequence[Tensor]:
    """Sorts the indices of `ids` by expert, and splits them into runs of about `length`.

    On the CPU a run ends with an expert, whose matmul is then that of inference. A GPU would have to be waited for.
    """
    experts, order = ids.sort(stable=True)
    if not ids.is_cpu:
        return order.tensor_split(-(-len(ids) // length))
    ends = torch.searchsorted(experts, experts[length - 1 :: length].contiguous(), right=True).unique()
    return [run for run in order.tensor_split(ends) if len(run)]
