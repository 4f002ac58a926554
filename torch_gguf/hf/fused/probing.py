"""Runs a stock class or function on a small input, to confirm that it computes what one of our operators does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def sample(*shape: int, seed: int = 1) -> Tensor:
    """Makes a test input without the random generator. Its values reach 30, and so would show a clamp."""
    return 30 * torch.arange(1, torch.Size(shape).numel() + 1, dtype=torch.float32).square().mul(seed).sin().view(shape)


def stand_in(stock: type[nn.Module], **attributes: Any) -> Any:
    """Makes an instance with only these attributes, so that a `forward` which depends on any other fails."""
    module = object.__new__(stock)
    nn.Module.__init__(module)
    vars(module).update(attributes)
    return module


def agrees(stock: Callable[[], Any], *expected: Tensor) -> bool:
    """Whether `stock` runs, and gives these tensors."""
    try:
        found = stock()
        pairs = list(zip(found if isinstance(found, tuple) else [found], expected, strict=True))
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False
    return all(a.shape == b.shape and (a - b).norm() <= 1e-4 * b.norm() for a, b in pairs)
