"""Deferred logits, which a loss computes for a few tokens at a time, in the forward and the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_gguf.backends import allocation, heap
from torch_gguf.backends.modes import without_autocast
from torch_gguf.tensor.deferred import Deferred

# Logits in a chunk. On the CPU that is 128 tokens of Qwen's vocabulary, which repay unpacking the head.
CPU_CHUNK, GPU_CHUNK = 20 << 20, 128 << 20

Step = Callable[[Tensor], Tensor]
# From some tokens' indices and logits to a tensor that follows from those logits, and its gradient.
Seed = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Head(NamedTuple):
    """How to compute logits: `sum(x @ w.T) + bias`, and then each of `steps`.

    Attributes:
        inputs: each `[tokens, width]`. The first is the hidden states, and any others are an adapter's inner values.
        weights: a `[vocabulary, width]` for each input.
        bias: `[vocabulary]`, or None.
        steps: what the model does to each token's logits, such as a scale or a soft cap.
        layer: a frozen layer that computes the first product and adds its own bias, if its weight is no one tensor.
    """

    inputs: Sequence[Tensor]
    weights: Sequence[Tensor]
    bias: Tensor | None
    steps: tuple[Step, ...] = ()
    layer: Step | None = None

    def tensors(self) -> list[Any]:
        return [*self.inputs, *self.weights, self.bias]

    def save(self, ctx: Any) -> None:
        """Saves the head in an autograd function's `ctx`, so that its tensors are freed after the backward pass."""
        ctx.head = self._replace(inputs=(), weights=self.weights[:1])
        ctx.save_for_backward(*self.inputs, *self.weights[1:])

    @staticmethod
    def saved(ctx: Any) -> "Head":
        tensors = ctx.saved_tensors
        count = len(tensors) // 2 + 1
        return ctx.head._replace(inputs=tensors[:count], weights=(*ctx.head.weights, *tensors[count:]))

    def has_one_gradient(self) -> bool:
        """Whether the hidden states alone need a gradient."""
        return self.inputs[0].requires_grad and not any(_is_trained(each) for each in self.tensors()[1:])

    def logits(self) -> Tensor:
        with without_autocast(self.inputs[0]):
            out = self.layer(self.inputs[0]) if self.layer else F.linear(self.inputs[0], self.weights[0], self.bias)
            for inner, weight in zip(self.inputs[1:], self.weights[1:], strict=True):
                out = (out + F.linear(inner, weight)).to(out.dtype)
            for step in self.steps:
                out = step(out)
        return out

    def chunks(self, tokens: Tensor | None = None) -> Sequence[Tensor]:
        """Splits the indices of these tokens, or of all, into runs whose logits are small."""
        hidden = self.inputs[0]
        tokens = torch.arange(len(hidden), device=hidden.device) if tokens is None else tokens.to(hidden.device)
        return tokens.split(tokens_in_chunk(hidden, len(self.weights[0]))) if len(tokens) else ()

    def of_tokens(self, tokens: Tensor) -> "Head":
        heap.release_holes(self.inputs[0])
        return self._replace(inputs=[each[tokens] for each in self.inputs])

    @allocation.recycling()
    def pull_back(self, seed: Seed, tokens: Tensor | None = None) -> list[Tensor | None]:
        """Backpropagates through the head in chunks, for these tokens or all. Returns the gradients of `tensors`."""
        totals = [torch.zeros_like(each, dtype=_wide(each)) if _is_trained(each) else None for each in self.tensors()]
        trained = [index for index, total in enumerate(totals) if total is not None]
        is_differentiable = torch.is_grad_enabled()
        for chunk in self.chunks(tokens):
            with torch.enable_grad():
                part = self.of_tokens(chunk)
                result, grad = seed(chunk, part.logits())
                sources = [part.tensors()[index] for index in trained]
                found = torch.autograd.grad(result, sources, grad, create_graph=is_differentiable)
            for index, each in zip(trained, found, strict=True):
                total: Any = totals[index]
                total.index_add_(0, chunk, each.to(total.dtype)) if index < len(self.inputs) else total.add_(each)
        return totals


def tokens_in_chunk(hidden: Tensor, vocabulary: int) -> int:
    tokens = max(1, (CPU_CHUNK if hidden.is_cpu else GPU_CHUNK) // vocabulary)
    return tokens - tokens % 32 or tokens  # whole vectors of tokens, for the kernels


def _is_trained(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


class Logits(Deferred):
    """A head's output that is computed only if it is read. Scales, soft caps and casts keep it deferred."""

    head: Head

    @classmethod
    def of(cls, head: Head, leading: Sequence[int], sample: Tensor) -> "Logits":
        """Makes the deferred logits of `head`. `sample` has no tokens, and shows their width, dtype and device."""
        return _Projecting.apply(head, leading, sample, *head.tensors())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (args and type(args[0]) is cls and _acts_on_each_token(func, [*args[1:], *(kwargs or {}).values()])):
            return super().__torch_function__(func, types, args, kwargs)
        (logits, *settings), options = args, kwargs or {}
        if logits.is_computed:
            return super().__torch_function__(func, types, args, kwargs)

        def step(values: Tensor) -> Tensor:
            return func(values, *settings, **options)

        before = torch.empty(0, logits.shape[-1], dtype=logits.dtype, device=logits.device)
        if (after := step(before)) is before:
            return logits
        with torch.set_grad_enabled(torch.is_grad_enabled() and logits.requires_grad):
            return cls.of(logits.head._replace(steps=(*logits.head.steps, step)), logits.shape[:-1], after)


_SCALES = Tensor.mul, Tensor.div, Tensor.__mul__, Tensor.__rmul__, Tensor.__truediv__
_ELEMENTWISE = {*_SCALES, torch.tanh, Tensor.tanh, Tensor.float, Tensor.to, Tensor.clone}


def _acts_on_each_token(func: Any, settings: list[Any]) -> bool:
    if func is Tensor.__getitem__:  # which cuts the padding off a vocabulary
        return type(settings[0]) is tuple and list(map(type, settings[0])) == [type(...), slice]
    return func in _ELEMENTWISE and all(isinstance(each, int | float | torch.dtype | torch.device) for each in settings)


class LogitsGradient(Deferred):
    """The deferred gradient of `Logits`. Unless somebody reads it, the head takes `of_head()` instead."""

    of_head: Callable[[], list[Tensor | None]]


class _Projecting(torch.autograd.Function):
    """Links deferred logits to the head's tensors in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, head: Head, leading: Sequence[int], sample: Tensor, *tensors: Any) -> Logits:
        head.save(ctx)
        ctx.set_materialize_grads(False)
        shape = *leading, sample.shape[1]
        logits = Logits(lambda: head.logits().reshape(shape), shape, sample)
        logits.head = head
        return logits

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (grad,) = grads
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if type(grad) is LogitsGradient and not grad.is_computed:
            return None, None, None, *grad.of_head()
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            None,
            None,
            None,
            *Head.saved(ctx).pull_back(lambda tokens, logits: (logits, rows[tokens.to(rows.device)])),
        )
