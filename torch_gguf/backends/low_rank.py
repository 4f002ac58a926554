"""The thin matmuls of LoRA on the CPU, without gradients. MKL spends most of such a product copying its input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_gguf.backends.extension import Call, run

_MOST_RANK, _FEW_TOKENS = 32, 64  # Beyond both, MKL's copy is a small part of its work.
_COPIED_ROWS = 64  # at a time, which stay in the L2 cache while they are transposed

Copies = dict[tuple[Any, ...], Tensor]  # of stacks, by the originals' places in memory


def shrink(x: Tensor, a: Tensor, scale: float) -> Tensor:
    """`scale * x @ a.T`, from `[tokens, width]` to `[tokens, rank]`."""
    if not _fits(x, len(a)) or x.shape[1] != a.shape[1]:
        return F.linear(x, a).mul_(scale)
    out = x.new_empty(len(x), len(a))
    run("shrink_rank", out, x.contiguous(), a.contiguous(), float(scale))
    return out


def expand(out: Tensor, inner: Tensor, b: Tensor) -> None:
    """Adds `inner @ b.T` to the contiguous `[tokens, width]`."""
    if _fits(inner, b.shape[1]) and len(b) % 16 == 0:
        run("expand_rank", out, inner, b.contiguous())
    else:
        out.addmm_(inner, b.T)


def outer(inner: Tensor, x: Tensor) -> Tensor:
    """`inner.T @ x`, from `[tokens, rank]` and `[tokens, width]`."""
    if not _fits(x, inner.shape[1]) or x.shape[1] % 16:
        return inner.T @ x
    out = x.new_empty(inner.shape[1], x.shape[1])
    run("sum_outer_products", out, inner, x.contiguous())
    return out


def experts(x: Tensor, stack: Tensor, ids: Tensor) -> Tensor:
    """`out[t, s] = stack[ids[t, s]] @ x[t, s]` in float32, where the slots of a token may share one row of `x`."""
    out = x.new_empty(*ids.shape, stack.shape[1])
    flat, chosen = out.flatten(0, 1), ids.contiguous().view(-1)
    if stack.stride(2) == 1:
        run("dense_linear", flat, x.contiguous().flatten(0, 1), stack, None, chosen)
    else:
        run("strided_experts", flat, x.expand(*ids.shape, -1).contiguous().flatten(0, 1), stack, chosen)
    return out


def strided_stack(call: Any) -> Tensor | None:
    """The stack of a call by `experts`, if the experts' values are interleaved, so that it reads nearly all of them."""
    return call[3] if isinstance(call, tuple) and call[0] == "strided_experts" else None


def on_a_copy(call: Call, copies: Copies) -> Call:
    """Such a call with the same result, from a copy in which each expert's columns lie together."""
    name, out, x, stack, ids = call
    if (key := (stack.data_ptr(), stack.shape, stack.stride())) not in copies:
        copies[key] = stack.new_empty(stack.mT.shape).mT
        for target, source in zip(copies[key].split(_COPIED_ROWS, 1), stack.split(_COPIED_ROWS, 1), strict=True):
            target.copy_(source)
    return name, out, x, copies[key], ids


def _fits(x: Tensor, rank: int) -> bool:
    return x.dtype == torch.float32 and x.numel() > 0 and (rank <= _MOST_RANK or len(x) <= _FEW_TOKENS)
