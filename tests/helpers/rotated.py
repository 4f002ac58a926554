"""Rotated files, made with whole Hadamard matrices rather than with our operator."""

import functools

import torch


@functools.cache
def _matrix(size):
    half = _matrix(size // 2) if size > 1 else None
    return torch.ones(1, 1).double() if half is None else torch.kron(torch.tensor([[1, 1], [1, -1]]), half) / 2**0.5


def random_signs(width):
    return torch.randint(2, (width,), generator=torch.Generator().manual_seed(width)) * 2.0 - 1


def by_matrix(x, signs, block, inverse=False):
    """The `hadamard` operator, in float64."""
    before, after = (1, 1) if signs is None else (1, signs) if inverse else (signs, 1)
    return ((x.double() * before).unflatten(-1, (-1, block)) @ _matrix(block)).flatten(-2) * after
