"""The matmul for many tokens: dequantize a chunk of the matrix, and hand it to cuBLAS."""

import torch
from torch import Tensor

from torch_gguf.backends.triton import decode
from torch_gguf.formats import Format

SCRATCH_BYTES = 192 << 20


def _chunks(length: int, bytes_each: int) -> list[slice]:
    """Equal ranges that fit the scratch space, in multiples of 256 so that they hold whole blocks and cuBLAS tiles."""
    count = -(-length // max(256, SCRATCH_BYTES // bytes_each // 256 * 256))
    step = -(-length // (256 * count)) * 256
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def linear(x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format) -> Tensor:
    out = x.new_empty((*x.shape[:-1], len(blocks)))
    x, flat = x.view(-1, x.shape[-1]), out.view(-1, len(blocks))
    for rows in _chunks(len(blocks), x.shape[1] * x.itemsize):
        weights = decode.rows(blocks[rows], None, format, x.dtype)
        if bias is None:
            torch.mm(x, weights.T, out=flat[:, rows])
        else:
            torch.addmm(bias[rows], x, weights.T, out=flat[:, rows])
        del weights  # or two chunks would be alive at once
    return out


def linear_backward(grad: Tensor, blocks: Tensor, format: Format) -> Tensor:
    """`grad @ W` through cuBLAS. Chunks of columns, so that each sum is whole and is rounded once."""
    out = grad.new_empty((len(grad), format.columns(blocks.shape[1])))
    for columns in _chunks(out.shape[1], len(blocks) * grad.itemsize):
        chunk = blocks[:, format.row_bytes(columns.start) : format.row_bytes(columns.stop)]
        torch.mm(grad, decode.rows(chunk, None, format, grad.dtype), out=out[:, columns])
    return out
