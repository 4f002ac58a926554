"""Coordinate descent: encodes each block again, scales and all, to make up for the other errors in its row.

Error feedback moves values after their scales were fitted, and lets only later ones make up for earlier ones. Plain
descent from there soon stalls, so two things loosen it. The other errors count as uncertain, as in expectation
propagation. And each is overstated by part of what its last rounding missed, as by the dual variable of ADMM.

The gain grows with the blocks in a row, and two or three may gain nothing. Nor does attention's output gain, whose
correlations lie within a head, and so within a step.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_gguf import ops
from torch_gguf.formats import Format
from torch_gguf.quantization.encoding import encode

# The share that is overstated in each pass. Six passes save about 9% of the cost, and twice as many 1% more.
_OVERSTATING = 0.3, 0.3, 0.2, 0.2, 0.1, 0.0
_STIFFNESS = 6.0  # What it costs to move another value, over what its error costs. The optimum is flat.
_STEPS = 8  # in a pass. The values of one step do not see each other move.
_MOST_BITS = 7  # for each weight. Finer formats lose too little to repay the time.


class Coupling(NamedTuple):
    """How the errors in a row, or in a column, act on each other."""

    curvature: Tensor  # a `regularized` one, by which a row's error costs `error @ curvature @ error`
    shares: Tensor  # Row `i` says how much of each other error is added to value `i`.
    importance: Tensor  # of each value's distance from that sum

    def row_costs(self, errors: Tensor) -> Tensor:
        return (errors @ self.curvature).mul_(errors).sum(1, keepdim=True)


def is_worth_refitting(format: Format) -> bool:
    return format.bits_per_weight <= _MOST_BITS


def coupling_of(curvature: Tensor, costs: Tensor) -> Coupling:
    """Takes a `regularized` curvature, which it rescales in place, and its elimination's `costs_by_index`."""
    typical = curvature.diagonal().median()
    springs, matrix = _STIFFNESS * costs / typical, curvature.div_(typical).clone()
    matrix.diagonal().add_(springs)
    # Transposed, it has LAPACK's layout and is inverted in place. An 8B model's widest takes 0.8 GB.
    torch.cholesky_inverse(torch.linalg.cholesky(matrix.T, out=matrix.T), out=matrix.T)
    # With S the springs, the curvature in series with them is `S - S (curvature + S)^-1 S`.
    matrix.mul_(springs).mul_(-springs[:, None])
    importance = matrix.diagonal() + springs
    return Coupling(curvature, matrix.div_(importance[:, None]).fill_diagonal_(0), importance)


def column_groups(width: int, format: Format, steps: int) -> list[slice]:
    """Cuts a row into about `steps` runs of whole blocks."""
    size = format.block_size * max(1, width // format.block_size // steps)
    return [slice(start, min(start + size, width)) for start in range(0, width, size)]


def refit(values: Tensor, blocks: Tensor, errors: Tensor, format: Format, coupling: Coupling) -> tuple[Tensor, Tensor]:
    """Blocks for `values` in which no row costs more than in `blocks`, and their errors.

    Args:
        values: `[rows, columns]`
        blocks: `[rows, row_bytes]`
        errors: `[rows, columns]`, the values less those that the blocks hold.
        format: that of the blocks.
        coupling: of the columns.
    """
    left, stated = torch.empty_like(errors), errors.clone()
    for overstating in _OVERSTATING:
        fitted = []
        for group in column_groups(values.shape[1], format, _STEPS):
            aim = torch.addmm(values[:, group], stated, coupling.shares[group].T)
            fitted.append(encode(aim, format, coupling.importance[group]))
            held = ops.dequantize(fitted[-1], format.name, torch.float32)
            error = torch.sub(values[:, group], held, out=left[:, group])
            torch.add(error, aim.sub_(held), alpha=overstating, out=stated[:, group])
    is_better = coupling.row_costs(left) < coupling.row_costs(errors)
    return torch.cat(fitted, 1).where(is_better, blocks), left.where(is_better, errors)
