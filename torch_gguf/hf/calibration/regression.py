"""Ridge regression of errors on a matrix's inputs, with the ridge that does best on held-out tokens."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_gguf.hf.calibration.fisher import add_square

# Ridges are powers of this, as shares of the inputs' variances.
_RIDGE_BASE = 2.5
_POWERS = range(-5, 6)


class Sums(NamedTuple):
    """Sums over tokens, of an input `x` and an error `e`."""

    inputs: Tensor  # x x^T
    products: Tensor  # e x^T


def sums_of(samples: Iterable[tuple[Tensor, Tensor]]) -> Sums:
    """Takes pairs of inputs `[tokens, columns]` and errors `[tokens, rows]`."""
    sums = None
    for x, error in samples:
        sums = sums or Sums(x.new_zeros(x.shape[1], x.shape[1]), x.new_zeros(error.shape[1], x.shape[1]))
        add_square(sums.inputs, x)
        sums.products.addmm_(error.T, x)
    assert sums is not None
    sums.inputs.tril_().add_(sums.inputs.tril(-1).T)
    return sums


def best_fit(fitted: Sums, judged: Sums, metric: Tensor, power: int) -> tuple[Tensor | None, int]:
    """The map from inputs to errors that gains most on the `judged` tokens, or None if none gains, and its ridge.

    An error `e` costs `e @ metric @ e`. The search goes uphill from the ridge `_RIDGE_BASE ** power`.
    """
    variances = (fitted.inputs.diagonal() + fitted.inputs.diagonal().median()) / 2
    most, best = 0.0, None

    @functools.cache
    def gain(power: int) -> float:
        nonlocal most, best
        damped = fitted.inputs.clone()
        damped.diagonal().add_(variances, alpha=_RIDGE_BASE**power)
        factor, failed = torch.linalg.cholesky_ex(damped)
        fit = torch.cholesky_solve(fitted.products.T, factor).T
        found = (metric @ fit).mul_(2 * judged.products - fit @ judged.inputs).sum()
        if failed or not found.isfinite():
            return -torch.inf
        if found > most:
            most, best = float(found), fit
        return float(found)

    while (uphill := max((each for each in (power, power - 1, power + 1) if each in _POWERS), key=gain)) != power:
        power = uphill
    return best, power
