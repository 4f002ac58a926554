"""Runs a block that treats each token alone without keeping its activations. Its backward pass goes piece by piece."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_gguf.ops.dispatch import is_transformed

# Values in a piece's widest activation.
CPU_PIECE, GPU_PIECE = 1 << 21, 1 << 23
_FEWEST_PIECES = 2  # With no more than these, a block keeps its activations as usual.

Block = Callable[..., Tensor]  # of rows of the input, and the tensors that all rows share


class Piece(NamedTuple):
    """`block(x[tokens], *shared)`, which is added to those rows of the output."""

    tokens: Tensor
    block: Block


def rows_in_piece(x: Tensor, width: int) -> int:
    return max(1, (CPU_PIECE if x.is_cpu else GPU_PIECE) // max(1, width))  # A shared expert may be empty.


def is_large(x: Tensor, rows: int, width: int) -> bool:
    """Whether activations of `[rows, width]` make enough pieces."""
    return not torch.compiler.is_compiling() and type(x) is Tensor and rows > _FEWEST_PIECES * rows_in_piece(x, width)


def is_worth_recomputing(x: Tensor, rows: int, width: int, shared: Sequence[Tensor]) -> bool:
    """Whether autograd would keep large activations of `[rows, width]`."""
    if not is_large(x, rows, width):
        return False
    return torch.is_grad_enabled() and not is_transformed() and any(each.requires_grad for each in (x, *shared))


def recomputed(whole: Block, pieces: Sequence[Piece], x: Tensor, *shared: Tensor) -> Tensor:
    """Runs `whole(x, *shared)`, and recomputes it piece by piece in the backward pass.

    `whole` must be the sum of the pieces, and draw the same random numbers as they do in turn.
    """
    return _Recomputing.apply(whole, pieces, saved_early(x, *shared), x, *shared)


def saved_early(*tensors: Tensor) -> Tensor:
    """Saves tensors for an autograd function before it runs. It takes the result, whose `grad_fn` holds them.

    A function's own tensors are saved after its work. Checkpointing stops repeating a layer at its last saved tensor,
    so this way it skips that work where the layer ends with it.
    """
    return _Saving.apply(*tensors)


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return (None,) * len(ctx.needs_input_grad)


class _Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Block, pieces: Sequence[Piece], saver: Tensor, *tensors: Tensor) -> Tensor:
        ctx.pieces, ctx.saver, ctx.conditions = pieces, saver.grad_fn, Conditions(tensors[0].device)
        return whole(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        needed, is_differentiable = ctx.needs_input_grad[3:], torch.is_grad_enabled()
        x, *shared = (
            each.view_as(each) if is_differentiable else each.detach().requires_grad_(needs)
            for each, needs in zip(ctx.saver.saved_tensors, needed, strict=True)
        )
        totals = [torch.zeros_like(each) if each.requires_grad else None for each in (x, *shared)]
        trained = [(index, total) for index, total in enumerate(totals) if total is not None]
        with ctx.conditions.random_numbers():
            for tokens, block in ctx.pieces:
                with torch.enable_grad(), ctx.conditions.autocast():
                    inputs = x.index_select(0, tokens), *shared
                    out = block(*inputs)
                sources, grad = [inputs[index] for index, _ in trained], grads[0].index_select(0, tokens).to(out.dtype)
                found = torch.autograd.grad(out, sources, grad, create_graph=is_differentiable, allow_unused=True)
                for (index, total), each in zip(trained, found, strict=True):
                    if each is not None:
                        total.add_(each) if index else total.index_add_(0, tokens, each)
        return None, None, None, *totals


class Conditions:
    """The state that a block's result depends on besides its inputs, saved so that it can run again."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._has_autocast = device, torch.amp.is_autocast_available(device.type)
        is_cast = self._has_autocast and torch.is_autocast_enabled(device.type)
        self._dtype = torch.get_autocast_dtype(device.type) if is_cast else None
        self._random = self._get_random()

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if not self._has_autocast:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, self._dtype, enabled=self._dtype is not None)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with self.random_numbers(), self.autocast():
            yield

    @contextlib.contextmanager
    def random_numbers(self) -> Iterator[None]:
        now = self._get_random()
        self._set_random(self._random)
        try:
            yield
        finally:
            self._set_random(now)

    def _get_random(self) -> Tensor:
        if self._device.type in ("cpu", "meta"):
            return torch.get_rng_state()
        return torch.get_device_module(self._device).get_rng_state(self._device)

    def _set_random(self, state: Tensor) -> None:
        if self._device.type in ("cpu", "meta"):
            return torch.set_rng_state(state)
        return torch.get_device_module(self._device).set_rng_state(state, self._device)
