"""The back end for F16 and BF16 matrices whose activations have another dtype, on every device.

torch would convert a whole matrix for each matmul. With few tokens, our kernels convert in registers instead.
"""

from functools import partial

import torch
from torch import Tensor

from torch_gguf.backends import panels
from torch_gguf.backends.extension import run
from torch_gguf.backends.selection import kernels_for, layer_kernels
from torch_gguf.formats import PLAIN_TYPES, Format

# For each matrix. More repay converting a panel for torch's GEMM.
KERNEL_TOKENS = {"native": 32, "triton": 4, "metal": 4}


def _values(blocks: Tensor, format: Format) -> Tensor:
    return blocks.view(PLAIN_TYPES[format.name].dtype)


def dequantize(blocks: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    return _values(blocks, format).to(dtype, copy=True)


def gather(blocks: Tensor, ids: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    return _values(blocks, format).index_select(0, ids).to(dtype)


def _on_kernels(x: Tensor, weights: Tensor, bias: Tensor | None, ids: Tensor | None) -> Tensor | None:
    leading, matrices = (x.shape[:-1], 1) if ids is None else (ids.shape, len(weights))
    if not (name := kernels_for(x)) or leading.numel() > KERNEL_TOKENS[name] * matrices:
        return None
    out = x.new_empty((*leading, weights.shape[-2]))
    flat = out.view(-1, out.shape[-1]), x.view(-1, x.shape[-1])
    if name == "native":
        run("dense_linear", *flat, weights, bias, ids)
    else:
        layer_kernels(name).half_linear(*flat, weights, bias, ids)
    return out


def linear(x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format, fast: bool) -> Tensor:
    out = _on_kernels(x, _values(blocks, format), bias, None)
    return panels.linear(dequantize, x, blocks, bias, format) if out is None else out


def linear_backward(grad: Tensor, blocks: Tensor, format: Format, fast: bool) -> Tensor:
    return panels.linear_backward(dequantize, grad, blocks, format)


def experts(x: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
    if (out := _on_kernels(x, _values(blocks, format), None, ids)) is not None:
        return out
    if x.is_cpu:
        return panels.by_expert(partial(linear, bias=None, format=format, fast=fast), x, blocks, ids)
    return panels.experts_in_batches(dequantize, x, blocks, ids, format, backward=False)


def experts_backward(grad: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
    if grad.is_cpu:
        return panels.by_expert(partial(linear_backward, format=format, fast=fast), grad, blocks, ids)
    return panels.experts_in_batches(dequantize, grad, blocks, ids, format, backward=True)
