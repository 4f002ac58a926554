"""The matmul for many tokens: dequantize a chunk of the matrix, and hand it to cuBLAS."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_gguf.backends import Layer
from torch_gguf.backends.triton import decode
from torch_gguf.backends.triton.launch import allocator
from torch_gguf.backends.triton.unpacker import table_on
from torch_gguf.formats import Format

SCRATCH_BYTES = 192 << 20


def _chunks(length: int, bytes_each: int) -> list[slice]:
    """Equal ranges that fit the scratch space, in multiples of 256 so that they hold whole blocks and cuBLAS tiles."""
    count = -(-length // max(256, SCRATCH_BYTES // bytes_each // 256 * 256))
    step = -(-length // (256 * count)) * 256
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


class Plan:
    """Multiplies inputs like `x` by one layer's matrix. A prompt's time is mostly the host's, so a call does little."""

    def __init__(self, x: Tensor, layers: Sequence[Layer], ids: None, fast: bool) -> None:
        ((blocks, _, format),) = layers
        columns, self._table = x.shape[-1], table_on(x.device, format)
        self._new_out = allocator((*x.shape[:-1], len(blocks)), x.dtype, x.device)
        self._chunks = [
            (
                rows,
                allocator((rows.stop - rows.start, columns), x.dtype, x.device),
                decode.plan(blocks[rows], self._table, None, format=format),
            )
            for rows in _chunks(len(blocks), columns * x.itemsize)
        ]

    def __call__(
        self, x: Tensor, blocks: tuple[Tensor, ...], biases: tuple[Tensor | None, ...], ids: None
    ) -> tuple[Tensor, ...]:
        out = self._new_out()
        x, whole = x.view(-1, x.shape[-1]), (blocks[0], biases[0], out.view(-1, out.shape[-1]))
        for rows, new_weights, dequantize in self._chunks:
            packed, bias, target = whole if len(self._chunks) == 1 else _cut(rows, *whole)
            dequantize(packed, self._table, None, weights := new_weights())
            torch.mm(x, weights.T, out=target) if bias is None else torch.addmm(bias, x, weights.T, out=target)
            del weights  # or two chunks would be alive at once
        return (out,)


def _cut(rows: slice, blocks: Tensor, bias: Tensor | None, out: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    return blocks[rows], bias if bias is None else bias[rows], out[:, rows]


def linear_backward(grad: Tensor, blocks: Tensor, format: Format) -> Tensor:
    """`grad @ W` through cuBLAS. Chunks of columns, so that each sum is whole and is rounded once."""
    out = grad.new_empty((len(grad), format.columns(blocks.shape[1])))
    for columns in _chunks(out.shape[1], len(blocks) * grad.itemsize):
        chunk = blocks[:, format.row_bytes(columns.start) : format.row_bytes(columns.stop)]
        torch.mm(grad, decode.rows(chunk, None, format, grad.dtype), out=out[:, columns])
    return out
