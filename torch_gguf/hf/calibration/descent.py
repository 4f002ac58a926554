"""Trains a layer's matrices so that its output nears the original's, as in block-wise reconstruction (BRECQ, AQLM).

It is gradient descent with each matrix's curvature as the preconditioner, as in K-FAC, so one pass is enough. A layer's
output gives hundreds of numbers for each token. The logits give so few that learning from them mostly fits noise.
"""

import torch
from torch import Tensor

from torch_gguf.hf.calibration.layer_pair import LayerPair
from torch_gguf.hf.calibration.matmul_hooks import Matrix, hooked_matmuls
from torch_gguf.hf.calibration.regression import robust_weights
from torch_gguf.hf.calibration.squares import add_gradient, add_square, symmetrized
from torch_gguf.hf.calibration.unrounded import Unrounded
from torch_gguf.quantization.admm import Springs
from torch_gguf.quantization.curvature import COLUMN_SHRINKAGE, ROW_SHRINKAGE, regularized

_BATCH = 8  # chunks
# The first step removes this share of its batch's loss, to first order, and later ones less. As in Polyak's rule, that
# needs no unit of the weights, and steps shrink where gradients are noisy. On SmolLM2-135M, 0.1 did best at four bits
# and 0.2 at two. A rate that followed the gradients' agreement overshot.
_RATE = 0.14
_LONGEST_STEP = 0.1  # of the values' norm. A matrix that hardly affects the loss would go far for its share.
_ROW_DAMPING = 0.5  # a share of the mean, for rows whose correlations were not measured


class _Learner:
    """One matrix's gradient over a batch, and the damped inverses of its curvature's factors."""

    def __init__(self, unrounded: Unrounded) -> None:
        self.unrounded, (columns, rows) = unrounded, unrounded.curvature
        self.gradient = torch.zeros_like(unrounded.values)
        self._columns = Springs(regularized(columns, COLUMN_SHRINKAGE))
        self._rows = Springs(regularized(rows, ROW_SHRINKAGE)) if rows.dim() == 2 else None
        row_units = self._rows.units if self._rows else (rows + _ROW_DAMPING * rows.mean()).sqrt()
        self._units = row_units[:, None], self._columns.units

    def step(self, gain: Tensor) -> None:
        """Moves the values so that the loss falls by `gain`, to first order."""
        rows, columns = self._units
        gradient = self.gradient.div_(rows).div_(columns)
        direction = self._columns(self._rows.down_columns(gradient) if self._rows else gradient)
        if (slope := (direction * gradient).sum()) > 0:
            values, direction = self.unrounded.values, direction.div_(rows).div_(columns)
            length = (gain / slope).clamp_max(_LONGEST_STEP * values.norm() / direction.norm())
            self.unrounded.set(values - direction.mul_(length))
        self.gradient.zero_()


def descend(pair: LayerPair, matrices: list[Unrounded], metric: Tensor, total: int) -> Tensor:
    """Trains `matrices` in one pass over the chunks, and returns the sum of `x x^T` over the first one's inputs.

    An error `e` in the layer's output costs `e @ metric @ e`. The layer has `total` weights.
    """
    learners = {each.matrix.name: _Learner(each) for each in matrices}
    inputs = torch.zeros_like(matrices[0].curvature.columns)

    def observe(matrix: Matrix, x: Tensor, grad: Tensor, experts: Tensor | None) -> None:
        add_gradient(learners[matrix.name].gradient, grad if matrix.rows is None else grad[:, matrix.rows], x)
        if matrix is matrices[0].matrix:
            add_square(inputs, torch.nn.functional.normalize(x))

    batches = torch.tensor(pair.split()[0]).split(_BATCH)
    with hooked_matmuls([each.matrix for each in matrices], observe):
        for done, batch in enumerate(batches):
            loss = torch.stack([_backpropagate(pair, chunk, metric) for chunk in batch.tolist()]).sum()
            for learner in learners.values():
                learner.step(loss * _RATE * (1 - done / len(batches)) * learner.gradient.numel() / total)
    return symmetrized(inputs)


def _backpropagate(pair: LayerPair, chunk: int, metric: Tensor) -> Tensor:
    with torch.enable_grad():
        error = pair.error(chunk)[0]
    gradient = (error @ metric).mul_(robust_weights(error))
    error.backward(gradient)
    return (gradient * error).sum()
