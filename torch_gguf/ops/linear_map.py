"""Derivatives of a packed matmul in forward mode and under `torch.func`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Product = Callable[..., Tensor]


class LinearMap(torch.autograd.Function):
    """`product(x, *constants)`, which is linear in `x`. `adjoint` takes the same constants."""

    generate_vmap_rule = True

    @staticmethod
    def forward(product: Product, adjoint: Product, x: Tensor, *constants: Tensor) -> Tensor:
        return product(x, *constants)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.product, ctx.adjoint, x, *constants = inputs
        ctx.shape = x.shape
        ctx.save_for_backward(*constants)
        ctx.save_for_forward(*constants)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        constants = ctx.saved_tensors  # which checkpointing gives only once
        grad = LinearMap.apply(ctx.adjoint, ctx.product, *grads, *constants)
        return None, None, grad.sum_to_size(ctx.shape), *[None] * len(constants)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return LinearMap.apply(ctx.product, ctx.adjoint, tangents[2], *ctx.saved_tensors)
