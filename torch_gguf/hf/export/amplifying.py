"""Checks that calibrated rounding has kept a tuning, and enlarges the update until it does.

A weight moves only once the errors that it makes up for come to half a step. So of a very small update there stays a
part, which is nearest in KL, and yet forgets what was taught.
"""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torch_gguf import ops
from torch_gguf.hf.export.calibrated import Calibration
from torch_gguf.hf.export.tensors import Source
from torch_gguf.hf.export.writing import Plan, all_rows
from torch_gguf.quantization.curvature import Curvature

_ENOUGH = 0.65  # of the update's effect, for the first rounding to stand
_TOLERANCE = 0.12  # around the whole effect, once the update is enlarged
_MORE_PASSES = 5
_GROWTH = 3  # The share that is kept grows about as this power of the gain.


def keeping_the_tuning(plan: Plan, bases: Mapping[str, Source], calibration: Calibration) -> Plan:
    """Scales up the plan's updates over `bases` until they survive rounding. Raises if no gain will do."""
    shares = {1.0: _share_kept(plan, plan, bases, calibration)}
    if shares[1.0] >= _ENOUGH:
        return plan
    for _ in range(_MORE_PASSES):
        gain = _next_gain(shares)
        enlarged = {name: _enlarged(plan.sources[name], base, gain) for name, base in bases.items()}
        tried = plan._replace(sources={**plan.sources, **enlarged})
        shares[gain] = _share_kept(plan, tried, bases, calibration)
        if abs(shares[gain] - 1) <= _TOLERANCE:
            return tried
    raise ValueError(
        "the tuning is too fine for these formats at any effort. Choose a finer preset, such as Q8_0 or F16, ship the "
        'adapter, or accept the loss with effort="high" (--effort high), which reuses these measurements'
    )


def _next_gain(shares: Mapping[float, float]) -> float:
    """Interpolates between the nearest gains that kept too little and too much, once there are both."""
    low = max(gain for gain, share in shares.items() if share < 1)
    if (high := min((gain for gain, share in shares.items() if share > 1), default=None)) is None:
        return low / max(shares[low], 0.02) ** (1 / _GROWTH)
    return low + (high - low) * (1 - shares[low]) / (shares[high] - shares[low])


def _update(tuned: Source, base: Tensor) -> Tensor:
    return all_rows(tuned) - base.to(tuned.like.dtype)  # Loading in 16 bits is no update.


def _enlarged(tuned: Source, base: Source, gain: float) -> Source:
    return Source(tuned.like.float(), functools.partial(_with_gain, tuned, base, gain))


def _with_gain(tuned: Source, base: Source, gain: float) -> Tensor:
    return (values := all_rows(base)) + gain * _update(tuned, values)


@torch.no_grad()
def _share_kept(plan: Plan, tried: Plan, bases: Mapping[str, Source], calibration: Calibration) -> float:
    """Measures how much of the update in `plan` is left after rounding `tried`, by its effect on predictions."""
    kept = whole = 0.0
    for name in tqdm(bases, desc="Rounding", unit=" tensors", disable=None):
        if curvature := calibration.curvature(name):
            blocks = calibration.convert(name, tried.sources[name], format := plan.formats[name])
            update = _update(plan.sources[name], base := all_rows(bases[name]))
            change = ops.dequantize(blocks.cpu(), format.name, torch.float32) - base
            effect = _effect(update, curvature.to(update.device))
            kept += float((effect * change.flatten(0, -2)[: len(effect)]).sum())
            whole += float((effect * update.flatten(0, -2)[: len(effect)]).sum())
    return kept / whole if whole > 0 else 1.0


def _effect(update: Tensor, curvature: Curvature) -> Tensor:
    """Multiplies an update by the Fisher information, for the rows that the model uses."""
    columns, rows = curvature
    effect = (update @ columns).flatten(0, -2)[: len(rows)] / curvature.row_weights().sum().clamp_min(1e-30)
    return rows @ effect if rows.dim() == 2 else rows[:, None] * effect
