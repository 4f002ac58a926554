"""Block coordinate descent: encodes each block again, to make up for the errors of all others in its row.

Error feedback moves values after their scales were fitted, and lets only later ones make up for earlier ones.
The gain grows with the blocks in a row, and three gain almost nothing.
"""

import torch
from torch import Tensor

from torch_gguf import ops
from torch_gguf.formats import Format
from torch_gguf.quantization.encoding import encode

_PASSES = 3  # The first gains 4% of the cost, and the next two 2% together.
_MOST_BITS = 7  # for each weight. Finer formats lose too little to repay the time.


def refit(blocks: Tensor, errors: Tensor, format: Format, columns: Tensor) -> None:
    """Lowers each row's cost, `error @ columns @ error`, by changing `blocks` and `errors` in place.

    Args:
        blocks: `[rows, row_bytes]`
        errors: `[rows, columns]`, the wanted values less those that the blocks hold.
        format: that of the blocks.
        columns: a `regularized` curvature.
    """
    if format.bits_per_weight > _MOST_BITS:
        return
    size, typical = format.block_size, columns.diagonal().median()
    within = columns.view(-1, size, len(columns) // size, size).diagonal(0, 0, 2).permute(2, 0, 1) / typical
    # A batch's `inverse()` fails in MKL once `torch.set_num_threads` has been called.
    inverses = torch.cholesky_inverse(torch.linalg.cholesky(within))
    parts = blocks.split(format.block_bytes, 1), errors.split(size, 1), columns.split(size), within, inverses
    for _ in range(_PASSES):
        for block, error, with_all, own, inverse in zip(*parts, strict=True):
            held, pull = _decoded(block, format), (errors @ with_all.T).div_(typical)
            fitted = encode(torch.addmm(held, pull, inverse), format, own.diagonal())
            change = held - _decoded(fitted, format)
            is_better = torch.addmm(pull, change, own, beta=2).mul_(change).sum(1, keepdim=True) < 0
            block.copy_(fitted.where(is_better, block))
            error += change * is_better


def _decoded(blocks: Tensor, format: Format) -> Tensor:
    return ops.dequantize(blocks.contiguous(), format.name, torch.float32)
