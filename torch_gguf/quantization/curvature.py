"""How much a matrix's rounding errors cost, to second order, and the factors that error feedback needs of that."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Shares of each value's conditional variance that are added to the diagonal. A sample's correlations are partly
# chance, and another kind of text has others. These did best on kinds that were not sampled; the optimum is flat.
COLUMN_SHRINKAGE = 0.7
ROW_SHRINKAGE = 1.5
# A share of the diagonal's median. A short text never shows some directions, which are not free.
_DAMPING = 0.02
# Of its mean, so that no weight is asked to make up for the error of one that costs millions of times as much.
_OUTLIER_DAMPING = 1e-3
# And of each entry, so that float32's noise in the largest sums cannot make the matrix indefinite.
_JITTER = 1e-3


class Curvature(NamedTuple):
    """The Fisher information of a weight, as a Kronecker product. With `x` its input and `g` its output's gradient:

    An error `E` costs about `trace(rows @ E @ columns @ E.T) / trace(columns) / 2` of KL.
    """

    columns: Tensor  # a weighted mean of `|g|^2 x x^T`. A stack has one for all its experts, or one for each.
    rows: Tensor  # that of `|x|^2 g g^T`, or only its diagonal, which for a stack is `[experts, rows]` flattened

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


def regularized(matrix: Tensor, shrinkage: float) -> Tensor:
    """A positive definite copy of a measured matrix, which relies less on its correlations.

    A value's conditional variance is what the others do not predict of it. Unlike the diagonal, it is not inflated by
    the few huge directions that many models have, so feedback can still cancel errors along those.
    """
    diagonal = matrix.diagonal()
    seen = diagonal[diagonal > 0]
    typical = seen.median() if len(seen) else 1.0
    damped = matrix / typical
    damped.diagonal().mul_(1 + _JITTER).add_(_DAMPING + _OUTLIER_DAMPING * diagonal.mean() / typical)
    precisions = torch.cholesky_inverse(torch.linalg.cholesky(damped)).diagonal()
    damped.diagonal().add_(shrinkage / precisions)
    return damped.mul_(typical)


def eliminate(matrix: Tensor, sizes: Sequence[int], run: int = 1) -> Elimination:
    """Factors a `regularized` matrix, for values that are rounded in steps of `sizes`. Each `run` stays together."""
    diagonal = matrix.diagonal()
    starts = diagonal.view(-1, run).sum(1).argsort(descending=True, stable=True) * run
    order = (starts[:, None] + torch.arange(run, device=matrix.device)).flatten()
    backward, typical = order.flip(0), diagonal.median()
    factor = torch.linalg.cholesky(matrix[backward[:, None], backward].div_(typical)).flip(0, 1).T.contiguous()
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
