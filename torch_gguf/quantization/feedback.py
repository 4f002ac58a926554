"""Quantization with error feedback: the weights that are still to be rounded make up for the errors of the others.

Along a row this is GPTQ (Frantar et al., 2022), in the form of LDLQ. The same is done from row to row, as in YAQA
(Tseng et al., 2025), but between a few bands of rows, each of which is fitted once its turn has come.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from torch_gguf.formats import Format
from torch_gguf.quantization.codes import Rounder, rounder_for, scales_and_offsets, set_symbols
from torch_gguf.quantization.curvature import (
    COLUMN_SHRINKAGE,
    ROW_SHRINKAGE,
    Curvature,
    Elimination,
    eliminate,
    eliminate_in_runs,
    regularized,
)
from torch_gguf.quantization.encoding import encode
from torch_gguf.quantization.polishing import polish
from torch_gguf.quantization.refitting import coupling_of, is_worth_refitting, refit

_PANEL = 64  # columns whose errors reach the later ones in one matmul
_BANDS = 4  # Ten gain 1% more, in twice the time.
_LARGEST_SHIFT = 0.5  # of a row, as a share of its norm. Its scales grow with it, and so would the next rows' shifts.
_BAND_WEIGHTS = 2**22  # the most that are rounded at once, where rows do not depend on each other


@torch.no_grad()
def encode_with_feedback(
    read: Callable[[Tensor], Tensor], rows: int, format: Format, curvature: Curvature, polishes: bool = False
) -> Tensor:
    """Packs a matrix, of which `read` gives any rows as float32, on the curvature's device.

    If it `polishes`, and the curvature has the rows' correlations, it ends with the slow step of `polishing.py`.
    """
    device, width = curvature.columns.device, len(curvature.columns)
    rounder = rounder_for(format, device)
    damped = regularized(curvature.columns, COLUMN_SHRINKAGE)
    columns = eliminate_in_runs(damped, rounder.run)
    coupling = coupling_of(damped, columns.costs_by_index()) if is_worth_refitting(format) else None
    del damped  # 0.8 GB for an 8B model's widest matrix

    def fitted(values: Tensor) -> tuple[Tensor, Tensor]:
        blocks, errors = encode_band(values, format, rounder, columns)
        return (blocks, errors) if coupling is None else refit(values, blocks, errors, format, coupling)

    blocks = torch.empty(rows, format.row_bytes(width), dtype=torch.uint8, device=device)
    if curvature.rows.dim() == 1:
        for band in torch.arange(rows, device=device).split(max(1, _BAND_WEIGHTS // width)):
            blocks[band] = fitted(read(band))[0]
        return blocks

    bands, errors = eliminate_bands(curvature.rows), curvature.columns.new_empty(rows, width)
    for start, end in itertools.pairwise(_band_ends(rows)):
        values = read(band := bands.order[start:end])
        shift = bands.feedback[start:end, :start] @ errors[:start]
        room = _LARGEST_SHIFT * values.norm(dim=1, keepdim=True) / shift.norm(dim=1, keepdim=True)
        aim = values + shift * room.nan_to_num().clamp(max=1)
        blocks[band], missed = fitted(aim)
        errors[start:end] = values - aim + missed
    if not polishes or coupling is None:
        return blocks
    across = coupling_of(regularized(curvature.rows, ROW_SHRINKAGE), bands.costs_by_index())
    return polish(read(torch.arange(rows, device=device)), blocks, format, across, coupling)


def eliminate_bands(rows: Tensor) -> Elimination:
    """Factors a curvature's `rows`, for rounding them band by band."""
    sizes = [end - start for start, end in itertools.pairwise(_band_ends(len(rows)))]
    return eliminate(regularized(rows, ROW_SHRINKAGE), sizes)


def _band_ends(rows: int) -> list[int]:
    """Splits the rows into growing bands. The costliest come first, and gain most from feedback."""
    return sorted({rows * band**2 // _BANDS**2 for band in range(_BANDS + 1)})


def encode_band(values: Tensor, format: Format, rounder: Rounder, columns: Elimination) -> tuple[Tensor, Tensor]:
    """Quantizes some rows with error feedback. Returns their blocks and their errors."""
    blocks = encode(values, format, columns.costs_by_index())
    scales, offsets = scales_and_offsets(blocks, format)
    symbols, errors = _round((values + offsets).T[columns.order], scales.T[columns.order], rounder, columns)
    places = columns.order.argsort()
    set_symbols(blocks, format, symbols[places].T)
    return blocks, errors[places].T


def _round(values: Tensor, scales: Tensor, rounder: Rounder, columns: Elimination) -> tuple[Tensor, Tensor]:
    """Rounds `[columns, rows]` from the first column to the last. Returns the symbols and the errors."""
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
    return symbols, errors
