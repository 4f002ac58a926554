"""Refits a whole matrix, so that each block makes up for the errors of other rows as well as of its own.

Feedback between rows lets only later bands make up for earlier ones. This is the softened descent of `refitting.py`
under both factors of the curvature. It saves about 5% more of the cost, and doubles the time of a matrix.

Where neighbouring values are strongly correlated, as they often are in attention's `V` and output, it gains nothing.
"""

import math

import torch
from torch import Tensor

from torch_gguf import ops
from torch_gguf.formats import Format
from torch_gguf.quantization.encoding import encode
from torch_gguf.quantization.refitting import Coupling, column_groups

_OVERSTATING = 0.2, 0.2, 0.15, 0.1, 0.05, 0.0  # in each pass, as in `refitting.py`
# A pass goes through tiles, whose values do not see each other move. With larger ones the descent often diverges.
_TILES, _STEPS = 128, 16  # in the matrix, and along a row if it has so many blocks
_REACH = 1.25  # of an aim, over the largest value of its row. A descent that diverges then stays in the format's range.


def polish(values: Tensor, blocks: Tensor, format: Format, rows: Coupling, columns: Coupling) -> Tensor:
    """Blocks for `values` `[rows, columns]` that cost no more than `blocks`."""
    errors = values - ops.dequantize(blocks, format.name, torch.float32)
    before, polished = _cost(errors, rows, columns), torch.empty_like(blocks)
    # The costly rows are the most alike, so they are dealt out to different bands.
    order = rows.curvature.diagonal().argsort(descending=True, stable=True)
    count = min(len(order), math.ceil(_TILES / len(column_groups(values.shape[1], format, _STEPS))))
    bands = [order[first::count] for first in range(count)]
    for overstating in _OVERSTATING:
        for band in bands:
            shares = rows.shares[band]
            polished[band], errors[band] = _refit_band(
                values[band], errors[band], shares @ errors, shares[:, band], format, columns, overstating
            )
    return polished if _cost(errors, rows, columns) < before else blocks


def _refit_band(
    values: Tensor, errors: Tensor, others: Tensor, among: Tensor, format: Format, columns: Coupling, overstating: float
) -> tuple[Tensor, Tensor]:
    """One pass over some rows. Returns their blocks and their overstated errors.

    `others` holds each row's shares of all other rows' errors, and `among` are the shares within the band.
    """
    blocks, reach = [], _REACH * values.abs().amax(1, keepdim=True)
    for group in column_groups(values.shape[1], format, _STEPS):
        aim = torch.addmm(values[:, group] + others[:, group], errors + others, columns.shares[group].T)
        blocks.append(encode(aim.clamp_(-reach, reach), format, columns.importance[group]))
        held = ops.dequantize(blocks[-1], format.name, torch.float32)
        stated = torch.add(values[:, group] - held, aim.sub_(held), alpha=overstating)
        others[:, group].addmm_(among, stated - errors[:, group])
        errors[:, group] = stated
    return torch.cat(blocks, 1), errors


def _cost(errors: Tensor, rows: Coupling, columns: Coupling) -> Tensor:
    return (rows.curvature @ errors).mul_(errors @ columns.curvature).sum()
