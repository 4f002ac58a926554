"""Puts each fused layer operation behind its proof, with the torch code that replaces it. See `proving`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_gguf.backends import reference_layers as reference
from torch_gguf.backends.triton import proofs
from torch_gguf.backends.triton.layers import convolution, kv_cache, norm, rotation
from torch_gguf.backends.triton.layers.attention import attention as _attention
from torch_gguf.backends.triton.layers.cross_entropy import cross_entropy as _cross_entropy
from torch_gguf.backends.triton.layers.cross_entropy import cross_entropy_backward as _cross_entropy_backward
from torch_gguf.backends.triton.layers.delta_rule import delta_rule as _delta_rule
from torch_gguf.backends.triton.layers.gated import gated as _gated
from torch_gguf.backends.triton.layers.gated import gated_backward as _gated_backward
from torch_gguf.backends.triton.layers.half_linear import half_linear as _half_linear
from torch_gguf.backends.triton.proving import is_close, proven, unrecorded

_rehearsed: set[Any] = set()


def _like(definition: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """For an operation whose whole result is cheap to compute again."""
    return proven(lambda found, *arguments: is_close(found, definition(*arguments)), definition)(function)


def _gradients(definition: Callable[..., Tensor], count: int) -> Callable[..., tuple[Tensor, ...]]:
    """The backward pass of a definition, for its first `count` arguments."""

    def backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in arguments[:count]]
            return torch.autograd.grad(definition(*inputs, *arguments[count:]), inputs, grad)

    return backward


def _rotate_each(inputs: Sequence[Tensor], *settings: Any) -> list[Tensor]:
    return [reference.rotate(x, *settings) for x in inputs]


def _attends(out: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Any, sinks: Any, *settings: Any) -> bool:
    """The last query of the first row, as a prompt's scores would fill the card."""
    scale, softcap, causal = settings
    seen = slice(query.shape[2] if causal else None)
    mask = mask if mask is None else mask[(None,) * (4 - mask.dim())][:1, :, -1:, seen]
    query, key, value = query[:1, :, -1:].float(), key[:1, :, seen].float(), value[:1, :, seen].float()
    if mask is not None and mask.is_floating_point():
        mask = mask.float().masked_fill(mask <= torch.finfo(mask.dtype).min, -torch.inf)
    return is_close(out[:1, -1:], reference.attention(query, key, value, mask, sinks, scale, softcap, False))


def _is_stored(_: None, caches: Sequence[Tensor], states: Sequence[Tensor], slots: Tensor | None) -> bool:
    return is_close([cache if slots is None else cache.index_select(2, slots) for cache in caches], list(states))


def _multiply_halves(out: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None, ids: Tensor | None) -> None:
    chosen = weights[None] if ids is None else weights[ids.flatten()]
    products = chosen.float() @ x.repeat_interleave(len(out) // len(x), 0).float()[..., None]
    out.copy_(products[..., 0] if bias is None else products[..., 0] + bias)


def _multiplies_halves(_: None, out: Tensor, x: Tensor, weights: Tensor, bias: Any, ids: Tensor | None) -> bool:
    rows, matrix = proofs.few(out.shape[1]), weights if ids is None else weights[int(ids.flatten()[-1])]
    added = bias if bias is None else bias[rows]
    return proofs.is_product(out[-1:, rows], x[-1:].cpu().double(), matrix[rows].cpu().double(), added)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, history: Tensor | None = None) -> Tensor:
    if history is None:
        return reference.causal_conv(x, weight, bias, silu)
    joined = torch.cat([history.to(x.dtype), x], -1)
    history.copy_(joined[..., -history.shape[-1] :])
    return reference.causal_conv(joined, weight, bias, silu)[..., -x.shape[-1] :]


def _recur(*arguments: Any) -> tuple[Tensor, Tensor]:
    return reference.delta_rule(*arguments[:6])


def _overwriting(state_at: int, definition: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """For an operation that may overwrite one argument, so that a proof has to be a rehearsal on a copy of that."""

    def on_copy(run: Callable[..., Any]) -> Callable[..., Any]:
        def rehearse(*arguments: Any) -> Any:
            copy = [x.clone() for x in arguments[state_at : state_at + 1] if x is not None]
            return run(*arguments[:state_at], *(copy or arguments[state_at : state_at + 1]), *arguments[state_at + 1 :])

        return functools.wraps(run)(rehearse)

    rehearse, perform = _like(on_copy(definition), on_copy(function)), proven(lambda *_: True, definition)(function)

    def call(*arguments: Any) -> Any:
        x = arguments[0]
        kind = function, x.device, x.dtype, 1 in x.shape[1:], len(arguments), arguments[-1] is None
        if kind not in _rehearsed:
            _rehearsed.add(kind)
            with unrecorded():
                rehearse(*arguments)
        return perform(*arguments)

    return call


def _first_rows(definition: Callable[..., Any]) -> Callable[..., bool]:
    """A proof for the loss, whose reference makes several copies of the logits."""

    def proof(found: Any, *arguments: Any) -> bool:
        found, arguments = tree_map_only(Tensor, lambda x: x[:4], (found, arguments))
        return is_close(found, definition(*arguments))

    return proof


def _add_and_normalize(out: Tensor, total: Tensor, x: Tensor, residual: Tensor, *settings: Any) -> None:
    out.copy_(reference.rms_norm(total.copy_(x + residual), *settings))


def _adds_and_normalizes(_: None, out: Tensor, total: Tensor, x: Tensor, residual: Tensor, *settings: Any) -> bool:
    return is_close((total, out), (x + residual, reference.rms_norm(total, *settings)))


def _rotate_and_store(outs: Any, inputs: Any, cos: Tensor, sin: Tensor, caches: Any, *rest: Any) -> None:
    values, slots, turn = rest
    for out, turned in zip(outs, _rotate_each(inputs, cos, sin, turn.half, turn.transposed), strict=True):
        out.copy_(turned)
    reference.store(caches, (outs[1], values), slots)


def _rotates_and_stores(_: None, outs: Any, inputs: Any, cos: Tensor, sin: Tensor, caches: Any, *rest: Any) -> bool:
    values, slots, turn = rest
    turned = _rotate_each(inputs, cos, sin, turn.half, turn.transposed)
    return is_close(outs, turned) and _is_stored(None, caches, (outs[1], values), slots)


rms_norm = _like(reference.rms_norm, norm.rms_norm)
rms_norm_backward = _like(_gradients(reference.rms_norm, 1), norm.rms_norm_backward)
gated = _like(reference.gated, _gated)
gated_backward = _like(_gradients(reference.gated, 2), _gated_backward)
rotate = _like(reference.rotate, rotation.rotate)
rotate_each = _like(_rotate_each, rotation.rotate_each)
rotate_backward = _like(_gradients(reference.rotate, 1), rotation.rotate_backward)
attention = proven(_attends, reference.attention)(_attention)
store = proven(_is_stored, reference.store)(kv_cache.store)
half_linear = proven(_multiplies_halves, _multiply_halves)(_half_linear)
causal_conv = _overwriting(4, _convolve, convolution.causal_conv)
delta_rule = _overwriting(5, _recur, _delta_rule)
cross_entropy = proven(_first_rows(reference.cross_entropy), reference.cross_entropy)(_cross_entropy)
_loss_gradient = _gradients(reference.cross_entropy, 1)
cross_entropy_backward = proven(_first_rows(_loss_gradient), _loss_gradient)(_cross_entropy_backward)
# A replayed step merges two launches into each of these.
add_and_normalize = proven(_adds_and_normalizes, _add_and_normalize)(norm.add_and_normalize)
rotate_and_store = proven(_rotates_and_stores, _rotate_and_store)(kv_cache.rotate_and_store)
