"""The torch decoders under `torch.compile`, for devices and installs that have no kernels of ours."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torch_gguf.backends import panels
from torch_gguf.backends.decoders import decode, table_on
from torch_gguf.formats import FORMATS, Format

FUSED_TOKENS = 4  # The fused matmul decodes the matrix once per token; beyond this, decoding it to memory is cheaper.

# Dynamo counts every format, dtype and device as a recompilation of one function, and stops at eight.
_allow_every_variant = torch._dynamo.config.patch(recompile_limit=4096, accumulated_recompile_limit=4096)


def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # Left to guess, Dynamo makes a block's field offsets symbolic once it sees a second format, and gets them wrong.
    return torch.no_grad()(_allow_every_variant(torch.compile(function, fullgraph=True, dynamic=False)))


def _any_size(tensor: Tensor, *dims: int) -> Tensor:
    """Lets one graph serve every size of `dims`, while the layout of a block stays constant."""
    tensor = tensor.detach()  # Dynamo also specializes on the shape of a view's base.
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


@_compile
def _decode(blocks: Tensor, format: Format, table: Tensor | None, dtype: torch.dtype) -> Tensor:
    return decode(blocks, format, table).to(dtype)


@_compile
def _decode_and_dot(x: Tensor, blocks: Tensor, format: Format, table: Tensor | None) -> Tensor:
    """Multiplies and sums, which Inductor fuses with the decoder. It would not fuse a matmul."""
    weights = decode(blocks, format, table)
    return (weights * x.view(weights.shape[1:])).sum((2, 3))


@_compile
def _decode_and_dot_experts(x: Tensor, blocks: Tensor, ids: Tensor, format: Format, table: Tensor | None) -> Tensor:
    """The same for each slot and its expert, whose bytes Inductor reads where they lie."""
    weights = decode(blocks[ids], format, table)
    return (weights * x.view(len(x), 1, *weights.shape[2:])).sum((3, 4))


@functools.cache
def runs_on_cpu() -> bool:
    """Compiles one decoder, which takes seconds unless it is in Inductor's cache."""
    format = FORMATS["Q8_0"]
    try:
        dequantize(torch.zeros(2, format.block_bytes, dtype=torch.uint8, device="cpu"), format, torch.float32)
    except torch._dynamo.exc.BackendCompilerFailed:
        return False
    return True


def dequantize(blocks: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    each = _any_size(blocks.view(-1, format.block_bytes), 0)
    return _decode(each, format, table_on(blocks.device, format), dtype).reshape(len(blocks), -1)


def gather(blocks: Tensor, ids: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    return dequantize(blocks.index_select(0, ids), format, dtype)


def linear(x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format, fast: bool) -> Tensor:
    if x.shape[:-1].numel() > FUSED_TOKENS:
        return panels.linear(dequantize, x, blocks, bias, format)
    each = _any_size(blocks.view(len(blocks), -1, format.block_bytes), 0, 1)
    table = table_on(blocks.device, format)
    tokens = x.float().view(-1, each.shape[1], format.block_size)
    out = torch.stack([_decode_and_dot(_any_size(token, 0), each, format, table).sum(1) for token in tokens])
    return (out if bias is None else out + bias).to(x.dtype).view(*x.shape[:-1], -1)


def linear_backward(grad: Tensor, blocks: Tensor, format: Format, fast: bool) -> Tensor:
    return panels.linear_backward(dequantize, grad, blocks, format)


def experts(x: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
    if ids.numel() > FUSED_TOKENS * len(blocks):
        return panels.experts_in_batches(dequantize, x, blocks, ids, format, backward=False)
    each = _any_size(blocks.unflatten(2, (-1, format.block_bytes)), 0, 1, 2)
    slots = _any_size(x.float().expand(*ids.shape, -1).contiguous().view(ids.numel(), -1, format.block_size), 0, 1)
    out = _decode_and_dot_experts(slots, each, _any_size(ids.view(-1), 0), format, table_on(blocks.device, format))
    return out.sum(2).to(x.dtype).view(*ids.shape, -1)


def experts_backward(grad: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
    return panels.experts_in_batches(dequantize, grad, blocks, ids, format, backward=True)
