"""Rounding with error feedback: the values that are still to be rounded make up for the errors of the others.

This is GPTQ (Frantar et al., 2022), in the form of LDLQ. It chooses codes, under scales that are already fitted.
The same can be done from row to row, as in YAQA (Tseng et al., 2025), but between a few bands of rows.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_gguf import ops
from torch_gguf.formats import Format
from torch_gguf.quantization.codes import Rounder, rounder_for, scales_and_offsets, set_symbols
from torch_gguf.quantization.curvature import cholesky_in_place, permuted

_PANEL = 64  # columns whose errors reach the later ones in one matmul
_BANDS = 4  # Ten gain 1% more, in twice the time.
_LARGEST_SHIFT = 0.5  # of a row, as a share of its norm. Its scales grow with it, and so would the next rows' shifts.


class Elimination(NamedTuple):
    """A matrix as `(I + A) D (I + A)^T`, where `A` is upper triangular and `D` block diagonal, in some order."""

    order: Tensor  # the indices, the costliest first
    feedback: Tensor  # `A^T`: row `i` says how much of each earlier error is added to value `i`
    costs: Tensor  # the diagonal of `D`: what an error costs once the later values have made up for it


def eliminate(matrix: Tensor, run: int) -> Elimination:
    """Factors a positive definite matrix, for values that are rounded `run` neighbours at a time."""
    starts = matrix.diagonal().view(-1, run).sum(1).argsort(descending=True, stable=True) * run
    order = (starts[:, None] + torch.arange(run, device=matrix.device)).flatten()
    factor = cholesky_in_place(permuted(matrix, order.flip(0))).T.flip(0, 1)
    costs = factor.diagonal().square()
    if run == 1:
        return Elimination(order, factor.div_(factor.diagonal().clone()[:, None]), costs)
    for start in range(0, len(factor), run):
        rows = factor[own := slice(start, start + run)]
        costs[own] = rows[:, own].square().sum(0)
        rows.copy_(torch.linalg.solve_triangular(rows[:, own], rows, upper=False))
    return Elimination(order, factor, costs)


def recode(values: Tensor, blocks: Tensor, format: Format, columns: Elimination) -> None:
    """Rounds `values` `[rows, columns]` under the scales of `blocks`, and writes the codes into those."""
    scales, offsets = scales_and_offsets(blocks, format)
    rounder = rounder_for(format, values.device)
    symbols = _round((values + offsets).T[columns.order], scales.T[columns.order], rounder, columns)
    set_symbols(blocks, format, symbols[columns.order.argsort()].T)


def encode_in_bands(values: Tensor, format: Format, rows: Elimination, encode: Callable[[Tensor], Tensor]) -> Tensor:
    """Packs growing bands of rows with `encode`, the costliest first. Each is moved by the errors of those before."""
    blocks, errors = [], torch.empty_like(values)
    for start, end in itertools.pairwise(sorted({len(values) * band**2 // _BANDS**2 for band in range(_BANDS + 1)})):
        own, feedback = values[rows.order[start:end]], rows.feedback[start:end]
        shift = torch.linalg.solve_triangular(feedback[:, start:end], feedback[:, :start] @ errors[:start], upper=False)
        room = _LARGEST_SHIFT * own.norm(dim=1, keepdim=True) / shift.norm(dim=1, keepdim=True)
        blocks.append(encode(own + shift * room.nan_to_num().clamp(max=1)))
        errors[start:end] = own - ops.dequantize(blocks[-1], format.name, torch.float32)
    return torch.cat(blocks)[rows.order.argsort()]


def _round(values: Tensor, scales: Tensor, rounder: Rounder, columns: Elimination) -> Tensor:
    """Rounds `[columns, rows]` from the first column to the last, and returns the symbols."""
    inverses = scales.reciprocal().nan_to_num_(posinf=0, neginf=0)
    symbols, errors = torch.empty_like(values), torch.empty_like(values)
    for start in range(0, len(values), _PANEL):
        panel = slice(start, start + _PANEL)
        aims = torch.addmm(values[panel], columns.feedback[panel, :start], errors[:start])
        parts = (each[panel].split(rounder.run) for each in (values, scales, inverses, columns.costs, symbols, errors))
        shares = columns.feedback[panel, panel].split(rounder.run, 1)
        for aim, share, value, scale, inverse, costs, symbol, error in zip(
            aims.split(rounder.run), shares, *parts, strict=True
        ):
            codes, chosen = rounder(aim * inverse, costs)
            symbol.copy_(chosen)
            aims.addmm_(share, torch.addcmul(value, codes, scale, value=-1, out=error))
    return symbols
