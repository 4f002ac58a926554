"""Quantizes a matrix so that its errors cancel each other, by the alternating direction method of multipliers (ADMM).

Two steps take turns. One encodes every block, scales and all, for a target near the weights. The other moves the
targets, as if each hung on a spring, to where the errors cost least. What an encoding missed is added to its next
target. So blocks keep trading errors, along rows and between them, until they are cooled to a halt, as in annealing.

That leaves errors along a few very costly directions, such as a massive activation's. Error feedback then cancels them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_gguf import ops
from torch_gguf.formats import FORMATS, Format
from torch_gguf.quantization.codes import rounder_for
from torch_gguf.quantization.curvature import (
    COLUMN_SHRINKAGE,
    ROW_SHRINKAGE,
    Curvature,
    Factor,
    cholesky_in_place,
    regularized,
)
from torch_gguf.quantization.encoding import encode
from torch_gguf.quantization.feedback import Elimination, eliminate, encode_in_bands, recode

STEPS = {"high": 14, "max": 48}  # for each effort. The latter saves about 2% more of the loss.

# These were searched on matrices of SmolLM2-135M and pythia-160m. Their optimum is flat.
_STIFFNESS = 1.1  # of the springs, over the geometric mean of a factor's eigenvalues
_STEP_SIZE = 2.25  # With 2, a step is exact for a typical eigenvalue.
# A step's heat is how far the errors moved, as a share of their size. It is steered from this down to 0, by the
# inertia: how far each target is drawn to its last encoding. No fixed schedule suits both flat and steep spectra.
_FIRST_HEAT, _STEERING = 0.9, 0.38
_FIRST_INERTIA, _LEAST_INERTIA, _MOST_INERTIA = 0.05, -0.2, 0.8
_FORGETTING = 0.4  # times the inertia, is the share of what an encoding missed that is dropped

_STEEP = 4  # ADMM between rows did better than bands up to 6, and lost by half or more from 10.
_REACH = 1.25  # of a target, over the largest value of its row. A row of zeros then stays one.
_BAND_WEIGHTS = 2**22  # the most that are rounded at once, where rows do not depend on each other
_Q8_0 = FORMATS["Q8_0"]


class Springs:
    """Moves errors to where their cost under a factor, plus that of a spring to where they were, is least.

    Errors are measured in `units`, in which every spring is equally stiff. With `H` the factor in those units, a call
    multiplies each row by `(1 + H)^-1`. The springs are added to the factor's matrix, in place.
    """

    def __init__(self, factor: Factor) -> None:
        springs = (factor.least_costs * factor.matrix.diagonal()).sqrt()
        springs *= _STIFFNESS * (factor.sequential_costs / springs).log().mean().exp()
        self.units = springs.sqrt()
        factor.matrix.diagonal().add_(springs)
        cholesky = cholesky_in_place((factor.matrix / self.units).div_(self.units[:, None]))
        inverse = torch.cholesky_inverse(cholesky, out=cholesky).T
        # Without its diagonal, eight bits are enough for it, and a CPU multiplies by those several times as fast.
        self._diagonal = inverse.diagonal().clone()
        self._others = inverse.fill_diagonal_(0)
        if inverse.is_cpu and not len(inverse) % _Q8_0.block_size:
            self._others = encode(inverse, _Q8_0)

    def __call__(self, errors: Tensor) -> Tensor:
        if self._others.is_floating_point():
            return (errors @ self._others).addcmul_(errors, self._diagonal)
        return ops.call_linear(errors, self._others, None, _Q8_0.name, True).addcmul_(errors, self._diagonal)

    def down_columns(self, errors: Tensor) -> Tensor:
        return self(errors.T.contiguous()).T


@torch.no_grad()
def encode_with_admm(
    read: Callable[[Tensor], Tensor], count: int, format: Format, curvature: Curvature, steps: int
) -> Tensor:
    """Packs a matrix of `count` rows, of which `read` gives any as float32, on the curvature's device."""
    device, width = curvature.columns.device, len(curvature.columns)
    columns = Springs(factor := regularized(curvature.columns, COLUMN_SHRINKAGE))
    elimination = eliminate(factor.matrix, rounder_for(format, device).run)
    del factor

    def pack(values: Tensor, rows: Springs | None = None) -> Tensor:
        return encode_band(values, format, columns, rows, elimination, steps)

    numbers = torch.arange(count, device=device)
    if curvature.rows.dim() == 1:
        return torch.cat([pack(read(band)) for band in numbers.split(max(1, _BAND_WEIGHTS // width))])
    factor = regularized(curvature.rows, ROW_SHRINKAGE)
    if is_steep(factor):
        return encode_in_bands(read(numbers), format, eliminate(factor.matrix, 1), pack)
    return pack(read(numbers), Springs(factor))


def is_steep(rows: Factor) -> bool:
    """Whether a few directions hold most of the cost, as in pythia's keys. Bands of rows cancel those best."""
    return bool(rows.matrix.trace() > _STEEP * rows.sequential_costs.sum())


def encode_band(
    values: Tensor, format: Format, columns: Springs, rows: Springs | None, elimination: Elimination, steps: int
) -> Tensor:
    """Packs some rows. The `elimination` is of the columns' matrix, once that has their springs."""
    blocks = _anneal(values, format, columns, rows, steps)
    # Held by the springs, and aimed at where those come to rest, feedback changes only the codes that repay it.
    aims = columns(_errors(blocks, values, format, columns.units)).div_(columns.units).add_(values)
    recode(aims, blocks, format, elimination)
    return blocks


def _anneal(values: Tensor, format: Format, columns: Springs, rows: Springs | None, steps: int) -> Tensor:
    """Runs the steps of ADMM, and returns the last one's blocks. `missed` is its scaled dual variable."""
    units = rows.units[:, None] * columns.units if rows else columns.units
    importance, reach = columns.units.square(), _REACH * values.abs().amax(1, keepdim=True)
    errors = _errors(blocks := encode(values, format, importance), values, format, units)
    missed, inertia = -errors, _FIRST_INERTIA
    for wanted_heat in torch.linspace(_FIRST_HEAT, 0, steps).tolist():
        missed.mul_(1 - _FORGETTING * inertia)
        aims = missed.sub_(_descent(errors, missed, columns, rows), alpha=_STEP_SIZE).add_(errors)
        targets = aims.lerp(errors, inertia).div_(units).add_(values).clamp_min_(-reach).clamp_max_(reach)
        last, errors = errors, _errors(blocks := encode(targets, format, importance), values, format, units)
        missed = aims.sub_(errors)
        heat = float((last.sub_(errors).norm() / errors.norm()).nan_to_num())
        inertia = min(max(inertia + _STEERING * (heat - wanted_heat), _LEAST_INERTIA), _MOST_INERTIA)
    return blocks


def _descent(errors: Tensor, missed: Tensor, columns: Springs, rows: Springs | None) -> Tensor:
    """The gradient `R errors C + missed` of the curvature's factors, times `(1 + R)^-1` and `(1 + C)^-1`.

    Those two stand for the inverse of `1 + R ⊗ C`, which has no factors. As `(1 + C)^-1 C` is `1 - (1 + C)^-1`, only
    the springs' own products are needed. Without `rows`, `R` is 1.
    """
    if rows is None:
        return columns(missed - errors).add_(errors).div_(2)
    is_tall = len(rows.units) > len(columns.units)
    short, long = (columns, rows.down_columns) if is_tall else (rows.down_columns, columns)
    return (errors - short(errors)).sub_(long(errors - short(errors + missed)))


def _errors(blocks: Tensor, values: Tensor, format: Format, units: Tensor) -> Tensor:
    return ops.dequantize(blocks, format.name, torch.float32).sub_(values).mul_(units)
