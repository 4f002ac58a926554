"""Sums of products over tokens, such as `x.T @ x`. Of symmetric ones, only the lower triangles are computed."""

import torch
from torch import Tensor

from torch_gguf import ops
from torch_gguf.formats import FORMATS

_PANEL = 192  # rows of the sums that are computed at once, each only up to the diagonal
_LEAST_PACKED_WIDTH = 512  # Narrower sums do not repay the packing.
_Q8_0 = FORMATS["Q8_0"]
_LARGEST_SCALE = 1024  # of a column's blocks, which leaves float16 room for those of far smaller tokens


def add_square(sums: Tensor, x: Tensor) -> None:
    """Adds `x.T @ x`. On a CPU, wide inputs are first rounded to eight bits, which multiply several times as fast."""
    if not _repays_packing(x):
        return add_product(sums, x, x)
    rounded, blocks, units = _packed(x)
    for start in range(0, len(sums), _PANEL):
        end = start + _PANEL
        product = ops.call_linear(rounded[start:end], blocks[:end], None, _Q8_0.name, True)
        sums[start:end, :end].addcmul_(product, units[:end])


def add_product(sums: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left.T @ right`, which must be symmetric."""
    for start in range(0, len(sums), _PANEL):
        end = start + _PANEL
        sums[start:end, :end].addmm_(left[:, start:end].T, right[:, :end])


def add_gradient(sums: Tensor, grad: Tensor, x: Tensor) -> None:
    """Adds `grad.T @ x`, in eight bits where `add_square` would use those."""
    if _repays_packing(x):
        _, blocks, units = _packed(x)
        sums.addcmul_(ops.call_linear(grad.T.contiguous(), blocks, None, _Q8_0.name, True), units)
    else:
        sums.addmm_(grad.T, x)


def symmetrized(sums: Tensor) -> Tensor:
    """Fills the upper triangle from the lower, in place."""
    return sums.tril_().add_(sums.tril(-1).T)


def _repays_packing(x: Tensor) -> bool:
    return x.is_cpu and x.shape[1] >= _LEAST_PACKED_WIDTH and not len(x) % _Q8_0.block_size


def _packed(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rounds `x.T` to Q8_0. Returns its values, its blocks, and the unit of each row's blocks.

    Every block reaches the code 127, so the kernel's own rounding of the rows changes nothing. Both sides of the
    product are then the same, and the sums stay positive semidefinite.
    """
    rows = x.T.clone(memory_format=torch.contiguous_format)
    values = rows.unflatten(1, (-1, _Q8_0.block_size))
    steps = values.abs().amax(2, keepdim=True).div_(127).clamp_min_(1e-30)
    units = steps.amax(1, keepdim=True) / _LARGEST_SCALE
    scales = (steps / units).half()
    codes = values.div_(steps).round_()
    blocks = torch.cat([scales.view(torch.uint8), codes.to(torch.int8).view(torch.uint8)], 2)
    codes.mul_(scales * units)
    return rows, blocks.flatten(1), units.flatten()
