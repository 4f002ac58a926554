"""The torch decoders, run eagerly: slow, and the standard that the other back ends are held to."""

import torch
from torch import Tensor

from torch_gguf.backends import panels
from torch_gguf.backends.decoders import decode, table_on
from torch_gguf.formats import Format


def dequantize(blocks: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    out = blocks.new_empty(len(blocks), format.columns(blocks.shape[1]), dtype=dtype)
    table = table_on(blocks.device, format)
    for rows in panels.row_panels(blocks, format):  # The decoders' temporaries are several times their result.
        out[rows] = decode(blocks[rows].unflatten(1, (-1, format.block_bytes)), format, table).flatten(1)
    return out


def gather(blocks: Tensor, ids: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    return dequantize(blocks.index_select(0, ids), format, dtype)


def linear(x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format, fast: bool) -> Tensor:
    return panels.linear(dequantize, x, blocks, bias, format)


def linear_backward(grad: Tensor, blocks: Tensor, format: Format, fast: bool) -> Tensor:
    return panels.linear_backward(dequantize, grad, blocks, format)


def experts(x: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
    return panels.experts_in_batches(dequantize, x, blocks, ids, format, backward=False)


def experts_backward(grad: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
    return panels.experts_in_batches(dequantize, grad, blocks, ids, format, backward=True)
