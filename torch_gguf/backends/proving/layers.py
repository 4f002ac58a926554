"""For each fused layer operation of a GPU: the torch code that can replace it, and how its result is checked."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends import reference_layers as reference
from torch_gguf.backends.proving.closeness import few, is_close, is_product
from torch_gguf.internals.of_torch import tree_map_only

Operation = Callable[..., Any]
Proof = Callable[..., bool]  # takes a call's result and then its arguments

_FEW_TOKENS = 8


def definition_of(name: str) -> Operation:
    """The torch code with the arguments and the effects of a kernel's function."""
    return _DEFINITIONS.get(name) or getattr(reference, name)


def agrees_with(definition: Operation) -> Proof:
    """The proof for an operation whose whole result is cheap to compute again."""
    return lambda found, *arguments: is_close(found, definition(*arguments))


def on_first_tokens(function: Operation, definition: Operation, by_token: Collection[int]) -> Proof:
    """The proof for a recurrence, whose definition is slow and keeps many states: both run again on a few tokens.

    `by_token` has the places of the arguments whose second dimension is the tokens. The first of them is made up, since
    a gradient is often zero on a prompt's tokens, and would then prove nothing.
    """

    def proof(_: Any, *arguments: Any) -> bool:
        first, *rest = (x[:1, :_FEW_TOKENS] if i in by_token else _first_row(x) for i, x in enumerate(arguments))
        first = torch.arange(first.numel(), device=first.device).sin().view(first.shape).to(first.dtype)
        return is_close(function(first, *rest), definition(first, *rest))

    return proof


def _first_row(x: Any) -> Any:
    """Takes the first row of a batch of states. Mamba's rates have no batch."""
    return x[:1] if x is not None and x.dim() == 4 else x


def _gradients(definition: Operation, count: int, results: int = 1) -> Operation:
    """The backward pass of a definition with so many results, for those of its first `count` arguments that it has."""

    def backward(*given: Any) -> tuple[Tensor | None, ...]:
        grads, arguments = given[:results], given[results:]
        with torch.enable_grad():
            inputs = [x if x is None else x.detach().requires_grad_() for x in arguments[:count]]
            outputs = definition(*inputs, *arguments[count:])
            found = iter(torch.autograd.grad(outputs, [x for x in inputs if x is not None], grads))
        return tuple(x if x is None else next(found) for x in inputs)

    return backward


def _rotate_each(inputs: Sequence[Tensor], *settings: Any) -> list[Tensor]:
    return [reference.rotate(x, *settings) for x in inputs]


def _half_linear(out: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None, ids: Tensor | None) -> None:
    chosen = weights[None] if ids is None else weights[ids.flatten()]
    products = chosen.float() @ x.repeat_interleave(len(out) // len(x), 0).float()[..., None]
    out.copy_(products[..., 0] if bias is None else products[..., 0] + bias)


def _causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, history: Tensor | None = None) -> Tensor:
    if history is None:
        return reference.causal_conv(x, weight, bias, silu)
    joined = torch.cat([history.to(x.dtype), x], -1)
    history.copy_(joined[..., -history.shape[-1] :])
    return reference.causal_conv(joined, weight, bias, silu)[..., -x.shape[-1] :]


def _after_norms(definition: Operation) -> Operation:
    """Extends a definition with a first argument: the norms that a merged launch runs before its own work."""

    def merged(norms: Sequence[Any], *arguments: Any) -> None:
        for norm in norms:
            norm.out.copy_(reference.rms_norm(norm.x, norm.weight, norm.epsilon, norm.offset))
        definition(*arguments)

    return merged


def _add_and_normalize(out: Tensor, total: Tensor, x: Tensor, residual: Tensor, *settings: Any) -> None:
    out.copy_(reference.rms_norm(total.copy_(x + residual), *settings))


def _rotate_and_store(outs: Any, inputs: Any, cos: Tensor, sin: Tensor, caches: Any, *rest: Any) -> None:
    values, slots, turn = rest
    for out, turned in zip(outs, _rotate_each(inputs, cos, sin, turn.half, turn.transposed), strict=True):
        out.copy_(turned)
    reference.store(caches, (outs[1], values), slots)


_DEFINITIONS: dict[str, Operation] = {  # where `reference_layers` has none, or one with fewer arguments
    "rms_norm_backward": _gradients(reference.rms_norm, 1),
    "gated_backward": _gradients(reference.gated, 2),
    "rotate_backward": _gradients(reference.rotate, 1),
    "cross_entropy_backward": _gradients(reference.cross_entropy, 1),
    "causal_conv_backward": _gradients(reference.causal_conv, 1),
    "delta_rule_backward": _gradients(reference.delta_rule, 6, results=2),
    "scan_backward": _gradients(reference.scan, 6, results=2),
    "rotate_each": _rotate_each,
    "half_linear": _half_linear,
    "causal_conv": _causal_conv,
    "delta_rule": lambda *arguments: reference.delta_rule(*arguments[:6]),
    "add_and_normalize": _after_norms(_add_and_normalize),
    "rotate_and_store": _after_norms(_rotate_and_store),
}


def _attends(out: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Any, sinks: Any, *settings: Any) -> bool:
    """Checks attention on the last query of the first row, as a prompt's scores would fill the card."""
    scale, softcap, causal = settings
    seen = slice(query.shape[2] if causal else None)
    mask = mask if mask is None else mask[(None,) * (4 - mask.dim())][:1, :, -1:, seen]
    query, key, value = query[:1, :, -1:].float(), key[:1, :, seen].float(), value[:1, :, seen].float()
    if mask is not None and mask.is_floating_point():
        mask = mask.float().masked_fill(mask <= torch.finfo(mask.dtype).min, -torch.inf)
    return is_close(out[:1, -1:], reference.attention(query, key, value, mask, sinks, scale, softcap, False))


def _stores(_: None, caches: Sequence[Tensor], states: Sequence[Tensor], slots: Tensor | None) -> bool:
    return is_close([cache if slots is None else cache.index_select(2, slots) for cache in caches], list(states))


def _multiplies_halves(_: None, out: Tensor, x: Tensor, weights: Tensor, bias: Any, ids: Tensor | None) -> bool:
    rows, matrix = few(out.shape[1]), weights if ids is None else weights[int(ids.flatten()[-1])]
    added = bias if bias is None else bias[rows]
    return is_product(out[-1:, rows], x[-1:].cpu().double(), matrix[rows].cpu().double(), added)


def _on_first_rows(name: str) -> Proof:
    """Makes a proof on the first rows, for the loss, whose reference makes several copies of the logits."""
    proof = agrees_with(definition_of(name))
    return lambda *result_and_arguments: proof(*tree_map_only(Tensor, lambda x: x[:4], result_and_arguments))


def _with_norms(proof: Proof) -> Proof:
    """Extends a proof as `_after_norms` does a definition."""

    def merged(result: None, norms: Sequence[Any], *arguments: Any) -> bool:
        expected = [reference.rms_norm(norm.x, norm.weight, norm.epsilon, norm.offset) for norm in norms]
        return is_close([norm.out for norm in norms], expected) and proof(result, *arguments)

    return merged


def _adds_and_normalizes(_: None, out: Tensor, total: Tensor, x: Tensor, residual: Tensor, *settings: Any) -> bool:
    return is_close((total, out), (x + residual, reference.rms_norm(total, *settings)))


def _rotates_and_stores(_: None, outs: Any, inputs: Any, cos: Tensor, sin: Tensor, caches: Any, *rest: Any) -> bool:
    values, slots, turn = rest
    turned = _rotate_each(inputs, cos, sin, turn.half, turn.transposed)
    return is_close(outs, turned) and _stores(None, caches, (outs[1], values), slots)


PROOFS: dict[str, Proof] = {  # where `agrees_with` would cost too much, or the operation gives no result
    "attention": _attends,
    "store": _stores,
    "half_linear": _multiplies_halves,
    "cross_entropy": _on_first_rows("cross_entropy"),
    "cross_entropy_backward": _on_first_rows("cross_entropy_backward"),
    "add_and_normalize": _with_norms(_adds_and_normalizes),
    "rotate_and_store": _with_norms(_rotates_and_stores),
}
BY_TOKEN = {"scan": (0, 1, 3, 4), "scan_backward": (0, 2, 3, 5, 6), "delta_rule_backward": (0, 2, 3, 4, 5, 6)}
STATE_AT = {"causal_conv": 4, "delta_rule": 5}  # the argument that each of these may overwrite
