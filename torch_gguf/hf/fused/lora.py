"""PEFT's LoRA over a packed matrix as one step of autograd, while a model trains on the CPU.

PEFT's own arithmetic makes six passes over tensors as large as the layer's input and output. Here they are updated in
place, to the same bits in the forward pass.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_gguf import ops
from torch_gguf.backends import heap
from torch_gguf.backends.selection import is_native
from torch_gguf.hf.fused.rebinding import twin_of
from torch_gguf.hf.fused.stock import package_of
from torch_gguf.internals.of_torch import own_children, with_children
from torch_gguf.nn import QuantLinear
from torch_gguf.nn.recomputing import saved_early
from torch_gguf.nn.shared_input import operands
from torch_gguf.ops.dispatch import is_traced
from torch_gguf.ops.matmul import Operands

FEWEST_VALUES = 1 << 16  # in an input for which this repays its Python
_FAST_RANK = 16  # MKL takes three times as long for a product of 8 columns, so zeros fill it up.


def with_fused_adapters(module: Any) -> Any:
    """A twin of a module in which only stock code runs. Its LoRA layers take the shorter way where they can."""
    children = {name: child for name, child in own_children(module).items() if package_of(child) == "peft"}
    twins = {name: twin_of(child, forward=functools.partial(_forward, child)) for name, child in children.items()}
    return with_children(module, own_children(module) | twins) if twins else module


def _forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    from torch_gguf.peft.factors import plain_adapters  # which imports PEFT

    is_plain = (
        torch.is_grad_enabled() and not (args or kwargs) and type(x) is Tensor and is_native(x) and not is_traced()
    )
    names = plain_adapters(layer) if is_plain and x.numel() >= FEWEST_VALUES else None
    base = operands(layer.base_layer) if names and len(names) == 1 and type(layer.base_layer) is QuantLinear else None
    if not (names and base) or (base[1] is not None and (base[1].requires_grad or base[1].dtype != x.dtype)):
        return layer.forward(x, *args, **kwargs)
    a, b, dropout = layer.lora_A[names[0]].weight, layer.lora_B[names[0]].weight, layer.lora_dropout[names[0]]
    if not {type(a), type(b)} <= {nn.Parameter, Tensor} or not a.dtype == b.dtype == x.dtype:
        return layer.forward(x)
    dropped = dropout(x)
    with torch.no_grad():
        inner = F.linear(dropped, a)
    saver = saved_early(dropped, a, b, inner)
    return _Lora.apply(saver, base, layer.scaling[names[0]], inner, x, None if dropped is x else dropped, a, b)


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, saver: Tensor, base: Operands, scale: float, inner: Tensor, x: Tensor, *rest: Any) -> Tensor:
        ctx.saver, ctx.base, ctx.scale, ctx.has_dropout = saver.grad_fn, base, scale, rest[0] is not None
        heap.release_holes(x)
        update = F.linear(inner, rest[-1])
        return ops.call_linear(x, *base, True).add_(update if scale == 1 else update.mul_(scale))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (dropped, a, b, inner), (blocks, _, format) = ctx.saver.saved_tensors, ctx.base
        needs_x, needs_dropped, needs_a, needs_b = ctx.needs_input_grad[4:]
        heap.release_holes(grads[0])
        grad, rows = grads[0].reshape(-1, len(b)), dropped.reshape(-1, a.shape[1])
        with torch.autocast("cpu", enabled=False):
            inner = F.linear(rows, a) if torch.is_grad_enabled() else inner.view(-1, len(a))  # for a second derivative
            to_inner = (grad @ F.pad(b, (0, max(_FAST_RANK - len(a), 0))))[:, : len(a)] * ctx.scale
            to_a, to_b = to_inner.T @ rows if needs_a else None, (inner.T @ grad).T * ctx.scale if needs_b else None
            to_dropped = (to_inner @ a).view(dropped.shape) if needs_dropped else None
            to_x = ops.linear_backward(grad, blocks, format, True) if needs_x else None
            if to_x is not None:
                to_x = (to_x if ctx.has_dropout else to_x.addmm_(to_inner, a)).view(dropped.shape)
        return None, None, None, None, to_x, to_dropped, to_a, to_b
