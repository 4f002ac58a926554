"""Ridge regression of errors on a matrix's inputs, with the ridge that does best on held-out tokens."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_gguf.hf.calibration.squares import add_gradient, add_square, symmetrized

# Ridges are powers of this, as shares of the inputs' variances.
_RIDGE_BASE = 2.5
_POWERS, _USUAL_POWER = range(-5, 6), -1
_CAUTION = 0.5  # is added to the best power. Other kinds of text want a stronger ridge than the held-out tokens do.


class Sums(NamedTuple):
    """Sums over tokens, of an input `x` and an error `e`."""

    inputs: Tensor  # x x^T
    products: Tensor  # e x^T


def sums_of(samples: Iterable[tuple[Tensor, Tensor]]) -> Sums:
    """Takes pairs of inputs `[tokens, columns]` and errors `[tokens, rows]`."""
    sums = None
    for x, error in samples:
        roots = robust_weights(error).sqrt_()
        x, error = x * roots, error * roots
        sums = sums or Sums(x.new_zeros(x.shape[1], x.shape[1]), x.new_zeros(error.shape[1], x.shape[1]))
        add_square(sums.inputs, x)
        add_gradient(sums.products, error, x)
    assert sums is not None
    return Sums(symmetrized(sums.inputs), sums.products)


def robust_weights(errors: Tensor) -> Tensor:
    """A weight for each token, which falls as its error grows, since most of a large error is noise."""
    squares = errors.square().sum(1, keepdim=True)
    return (squares / squares.mean()).nan_to_num_(1).add_(0.1).rsqrt_()


def best_fit(fitted: Sums, judged: Sums, metric: Tensor) -> Tensor | None:
    """The map from inputs to errors that gains most on the `judged` tokens, or None if none gains.

    An error `e` costs `e @ metric @ e`. The search goes uphill from the usual ridge.
    """
    variances = (fitted.inputs.diagonal() + fitted.inputs.diagonal().median()) / 2

    def fit(power: float) -> Tensor | None:
        damped = fitted.inputs.clone()
        damped.diagonal().add_(variances, alpha=_RIDGE_BASE**power)
        factor, failed = torch.linalg.cholesky_ex(damped)
        return None if failed else torch.cholesky_solve(fitted.products.T, factor).T

    @functools.cache
    def gain(power: int) -> float:
        if (found := fit(power)) is None:
            return -torch.inf
        total = (metric @ found).mul_(2 * judged.products - found @ judged.inputs).sum()
        return float(total) if total.isfinite() else -torch.inf

    power = _USUAL_POWER
    while (uphill := max((each for each in (power, power - 1, power + 1) if each in _POWERS), key=gain)) != power:
        power = uphill
    return fit(power + _CAUTION) if gain(power) > 0 else None
