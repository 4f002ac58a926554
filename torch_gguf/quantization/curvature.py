"""How much a matrix's rounding errors cost, to second order, and the factors that error feedback needs of that."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Added to the diagonal, as a share of its median. A short text never shows some directions, which are not free.
_DAMPING = 0.1
# Of its mean, so that no weight is asked to make up for the error of one that costs millions of times as much.
_OUTLIER_DAMPING = 1e-3
# And as a share of each entry, so that float32's noise in the largest sums cannot make the matrix indefinite.
_SHRINKAGE = 1e-3


class Curvature(NamedTuple):
    """The Fisher information of a weight, as a Kronecker product. With `x` its input and `g` its output's gradient:

    An error `E` costs about `trace(rows @ E @ columns @ E.T) / trace(columns) / 2` of KL.
    """

    columns: Tensor  # the mean of `|g|^2 x x^T`. A stack has one for all its experts, or one for each.
    rows: Tensor  # the mean of `|x|^2 g g^T`, or only its diagonal, which for a stack is `[experts, rows]` flattened

    def row_weights(self) -> Tensor:
        return self.rows.diagonal() if self.rows.dim() == 2 else self.rows

    def to(self, device: torch.device) -> "Curvature":
        return Curvature(self.columns.to(device), self.rows.to(device))


class Elimination(NamedTuple):
    """A matrix as `(I + A) D (I + A)^T`, where `A` is upper triangular and `D` block diagonal, in some order."""

    order: Tensor  # the indices, the costliest first
    feedback: Tensor  # `A^T`: row `i` says how much of each earlier error is added to value `i`
    costs: Tensor  # the diagonal of `D`: what an error costs once the later values have made up for it

    def costs_by_index(self) -> Tensor:
        return self.costs[self.order.argsort()]


def eliminate(matrix: Tensor, sizes: Sequence[int], run: int = 1) -> Elimination:
    """Factors a damped copy of a matrix, for values that are rounded in steps of `sizes`. Each `run` stays together."""
    diagonal = matrix.diagonal()
    starts = diagonal.view(-1, run).sum(1).argsort(descending=True, stable=True) * run
    order = (starts[:, None] + torch.arange(run, device=matrix.device)).flatten()
    backward, seen = order.flip(0), diagonal[diagonal > 0]
    typical = seen.median() if len(seen) else 1.0
    damped = matrix[backward[:, None], backward].div_(typical)
    damped.diagonal().mul_(1 + _SHRINKAGE).add_(_DAMPING + _OUTLIER_DAMPING * diagonal.mean() / typical)
    factor = torch.linalg.cholesky(damped).flip(0, 1).T.contiguous()
    costs = factor.diagonal().square()
    if len(sizes) == len(matrix):
        return Elimination(order, factor.div_(factor.diagonal().clone()[:, None]), costs * typical)
    start = 0
    for rows in factor.split(list(sizes)):
        own = slice(start, start := start + len(rows))
        costs[own] = rows[:, own].square().sum(0)
        rows.copy_(torch.linalg.solve_triangular(rows[:, own], rows, upper=False))
    return Elimination(order, factor, costs * typical)


def eliminate_in_runs(matrix: Tensor, run: int) -> Elimination:
    return eliminate(matrix, [run] * (len(matrix) // run), run)
