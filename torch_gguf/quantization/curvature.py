"""How much a matrix's rounding errors cost, to second order."""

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


class Factor(NamedTuple):
    """A curvature's columns or rows, made positive definite. It is in units of a typical entry of the diagonal."""

    matrix: Tensor
    unit: float
    # What each value's squared error costs once others have made up for it:
    least_costs: Tensor  # all others
    sequential_costs: Tensor  # those that cost less. Their product is about the determinant.


def regularized(measured: Tensor, shrinkage: float) -> Factor:
    """Adds to a measured matrix's diagonal, so that the rounding relies less on its correlations.

    A value's conditional variance is what the others do not predict of it. Unlike the diagonal, it is not inflated by
    the few huge directions that many models have, so errors along those are still cancelled.
    """
    diagonal = measured.diagonal()
    seen = diagonal[diagonal > 0]
    unit = float(seen.median()) if len(seen) else 1.0
    matrix = measured / unit
    matrix.diagonal().mul_(1 + _JITTER).add_(_DAMPING + _OUTLIER_DAMPING * diagonal.mean() / unit)
    order = diagonal.argsort(stable=True)
    cholesky, places = cholesky_in_place(permuted(matrix, order)), order.argsort()
    pivots = cholesky.diagonal().square()[places]
    variances = 1 / torch.cholesky_inverse(cholesky, out=cholesky).diagonal()[places]
    matrix.diagonal().add_(variances, alpha=shrinkage)
    return Factor(matrix, unit, (1 + shrinkage) * variances, pivots + shrinkage * variances)


def permuted(matrix: Tensor, order: Tensor) -> Tensor:
    """A copy with rows and columns in that order."""
    return matrix.index_select(0, order).index_select(1, order)


def cholesky_in_place(matrix: Tensor) -> Tensor:
    """Overwrites a symmetric matrix with its lower Cholesky factor. An 8B model's widest takes 0.8 GB."""
    return torch.linalg.cholesky(matrix.T, out=matrix.T)  # Transposed, it has LAPACK's layout.
