"""The CUDA back end: chooses a Triton kernel by the number of tokens. All are exact, whatever `fast` allows."""

import torch
from torch import Tensor

from torch_gguf.backends.triton import chunked, decode, floats, gemm, gemv
from torch_gguf.backends.triton.unpacker import aligned
from torch_gguf.formats import Format

INTERPRETED = bool(floats.INTERPRETED)

# The most that each kernel takes. docs/backends.md gives the reasons.
GEMV_TOKENS = 4
GEMM_TOKENS = 128
GEMV_SLOTS = 64


def dequantize(blocks: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    return decode.rows(aligned(blocks, format), None, format, dtype)


def gather(blocks: Tensor, ids: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    return decode.rows(aligned(blocks, format), ids, format, dtype)


def linear(x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format, fast: bool) -> Tensor:
    blocks, tokens = aligned(blocks, format), x.numel() // x.shape[-1]
    if tokens <= GEMV_TOKENS:
        return gemv.product(x, blocks, bias, None, format)
    if tokens <= GEMM_TOKENS:
        return gemm.product(x, blocks, bias, None, format, backward=False)
    return chunked.linear(x, blocks, bias, format)


def linear_backward(grad: Tensor, blocks: Tensor, format: Format) -> Tensor:
    blocks = aligned(blocks, format)
    if len(grad) <= GEMM_TOKENS:
        return gemm.product(grad, blocks, None, None, format, backward=True)
    return chunked.linear_backward(grad, blocks, format)


def experts(x: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
    blocks = aligned(blocks, format)
    if ids.numel() <= min(GEMV_SLOTS, 2 * len(blocks)):
        return gemv.product(x, blocks, None, ids, format)
    return gemm.product(x, blocks, None, ids, format, backward=False)


def experts_backward(grad: Tensor, blocks: Tensor, ids: Tensor, format: Format) -> Tensor:
    return gemm.product(grad, aligned(blocks, format), None, ids, format, backward=True)
