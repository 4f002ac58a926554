"""PEFT's LoRA over a packed matrix on the CPU, with kernels for its thin matmuls and as one step of autograd.

PEFT's own arithmetic makes six passes over tensors as large as the layer's input and output. Here they are updated in
place.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from torch_gguf import ops
from torch_gguf.backends import heap, low_rank
from torch_gguf.backends.modes import without_autocast
from torch_gguf.backends.selection import is_native
from torch_gguf.hf.fused.rebinding import twin_of
from torch_gguf.hf.fused.stock import package_of
from torch_gguf.internals.of_torch import own_children, own_parameters, with_children, with_parameters
from torch_gguf.nn import QuantLinear
from torch_gguf.nn.recomputing import saved_early
from torch_gguf.nn.shared_input import operands
from torch_gguf.ops.dispatch import is_traced, is_transformed
from torch_gguf.ops.matmul import Operands


def adapted_children(module: nn.Module) -> dict[str, Any]:
    return {name: child for name, child in own_children(module).items() if package_of(child) == "peft"}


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
    from torch_gguf.peft.factors import plain_adapters  # These import PEFT.
    from torch_gguf.peft.router_lora import adapted_matrix

    is_plain = not (args or kwargs) and type(x) is Tensor and is_native(x) and not (is_traced() or is_transformed())
    if is_plain and (matrix := adapted_matrix(layer)) is not None:
        # PEFT would parametrize the router for each call, and a model that changes is not replayed.
        return with_parameters(layer.base_layer, own_parameters(layer.base_layer) | {layer.parameter_name: matrix})(x)
    names = plain_adapters(layer) if is_plain else None
    base = operands(layer.base_layer) if names and len(names) == 1 and type(layer.base_layer) is QuantLinear else None
    if not (names and base) or (base[1] is not None and (base[1].requires_grad or base[1].dtype != x.dtype)):
        return layer.forward(x, *args, **kwargs)
    a, b, dropout = layer.lora_A[names[0]].weight, layer.lora_B[names[0]].weight, layer.lora_dropout[names[0]]
    if (
        not {type(a), type(b)} <= {nn.Parameter, Tensor}
        or a.dtype != b.dtype
        or a.dtype not in (x.dtype, torch.float32)
    ):
        return layer.forward(x)
    dropped, scale = dropout(x.to(a.dtype)), layer.scaling[names[0]]
    if not torch.is_grad_enabled():
        return _updated(layer.base_layer(x), low_rank.shrink(_rows(dropped), a, scale), b)
    with torch.no_grad():
        inner = low_rank.shrink(_rows(dropped), a, scale)
    saver = saved_early(dropped, a, b, inner)
    # After dropout or a cast, the adapter has an input of its own.
    return _Lora.apply(saver, base, scale, inner, x, None if dropped is x else dropped, a, b)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _updated(out: Tensor, inner: Tensor, b: Tensor) -> Tensor:
    low_rank.expand((wide := out.to(b.dtype)).view(-1, len(b)), inner, b)
    return wide.to(out.dtype)


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, saver: Tensor, base: Operands, scale: float, inner: Tensor, x: Tensor, *rest: Any) -> Tensor:
        ctx.saver, ctx.base, ctx.scale, ctx.has_own_input = saver.grad_fn, base, scale, rest[0] is not None
        heap.release_holes(x)
        return _updated(ops.call_linear(x, *base, True), inner, rest[-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (dropped, a, b, inner), (blocks, _, format) = ctx.saver.saved_tensors, ctx.base
        needs_x, needs_dropped, needs_a, needs_b = ctx.needs_input_grad[4:]
        heap.release_holes(grads[0])
        grad, rows = _rows(grads[0]).to(b.dtype), _rows(dropped)
        with without_autocast(grad):
            to_x = ops.call_linear_backward(_rows(grads[0]), blocks, format) if needs_x else None
            if is_plain := not (torch.is_grad_enabled() or is_traced(grad) or is_transformed()):
                to_inner, outer = low_rank.shrink(grad, b.T, ctx.scale), low_rank.outer
            else:  # as for a second derivative
                inner, to_inner, outer = rows @ a.T * ctx.scale, grad @ b * ctx.scale, lambda inner, x: inner.T @ x
            to_a, to_b = outer(to_inner, rows) if needs_a else None, outer(inner, grad).T if needs_b else None
            if to_x is not None and not ctx.has_own_input:
                to_x = _updated(to_x, to_inner, a.T) if is_plain else to_x + to_inner @ a
            to_dropped = to_inner @ a if needs_dropped else None
        to_inputs = (each if each is None else each.view(dropped.shape) for each in (to_x, to_dropped))
        return None, None, None, None, *to_inputs, to_a, to_b
