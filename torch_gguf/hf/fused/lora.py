"""PEFT's LoRA over a packed matrix on the CPU, as one kernel for few tokens and as one step of autograd.

PEFT's own arithmetic makes six passes over tensors as large as the layer's input and output. Here they are updated in
place. For many tokens the forward pass has PEFT's very bits.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_gguf import ops
from torch_gguf.backends import heap, native_layers
from torch_gguf.backends.selection import is_native
from torch_gguf.hf.fused.rebinding import twin_of
from torch_gguf.internals.of_torch import own_children, with_children
from torch_gguf.nn import QuantLinear
from torch_gguf.nn.recomputing import saved_early
from torch_gguf.nn.shared_input import operands
from torch_gguf.ops.dispatch import is_traced, is_transformed
from torch_gguf.ops.matmul import Operands

FEWEST_VALUES = 1 << 16  # in an input for which the step of autograd repays its Python
_FAST_RANK = 16  # MKL takes three times as long for a product of 8 columns, so zeros fill it up.


def adapted_children(module: nn.Module) -> dict[str, Any]:
    return {name: child for name, child in own_children(module).items() if type(child).__module__.startswith("peft.")}


def with_fused_adapters(module: Any) -> Any:
    """A twin of a module in which only stock code runs. Its LoRA layers take the shorter way where they can."""
    twins = {
        name: twin_of(
            child, forward=functools.partial(_forward, child), shares_as=own_children(child).get("base_layer")
        )
        for name, child in adapted_children(module).items()
    }
    return with_children(module, own_children(module) | twins)


def _forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    from torch_gguf.peft.factors import plain_adapters  # which imports PEFT

    is_plain = not (args or kwargs) and type(x) is Tensor and is_native(x) and not (is_traced() or is_transformed())
    names = plain_adapters(layer) if is_plain else None
    base = operands(layer.base_layer) if names and len(names) == 1 and type(layer.base_layer) is QuantLinear else None
    if not (names and base) or (base[1] is not None and (base[1].requires_grad or base[1].dtype != x.dtype)):
        return layer.forward(x, *args, **kwargs)
    a, b, dropout = layer.lora_A[names[0]].weight, layer.lora_B[names[0]].weight, layer.lora_dropout[names[0]]
    if not {type(a), type(b)} <= {nn.Parameter, Tensor} or not a.dtype == b.dtype == x.dtype:
        return layer.forward(x)
    scale, is_few = layer.scaling[names[0]], native_layers.fits_low_rank(x, a, b)
    if not torch.is_grad_enabled():
        return native_layers.add_low_rank(layer.base_layer(x), dropout(x), a, b, scale) if is_few else layer.forward(x)
    if not is_few and x.numel() < FEWEST_VALUES:
        return layer.forward(x)
    dropped = dropout(x)
    with torch.no_grad():
        inner = F.linear(dropped, a)
    saver = saved_early(dropped, a, b, inner)
    return _Lora.apply(saver, base, scale, inner, x, None if dropped is x else dropped, a, b)


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, saver: Tensor, base: Operands, scale: float, inner: Tensor, x: Tensor, *rest: Any) -> Tensor:
        dropped, a, b = rest
        ctx.saver, ctx.base, ctx.scale, ctx.has_dropout = saver.grad_fn, base, scale, dropped is not None
        heap.release_holes(x)
        out = ops.call_linear(x, *base, True)
        if native_layers.fits_low_rank(x, a, b):
            return native_layers.add_low_rank(out, x if dropped is None else dropped, a, b, scale)
        update = F.linear(inner, b)
        return out.add_(update if scale == 1 else update.mul_(scale))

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
