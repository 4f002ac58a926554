"""The fused operators between a model's matmuls: schemas, fakes and autograd. `reference_layers` defines each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends import reference_layers
from torch_gguf.backends.selection import is_native, kernels_for, layer_kernels
from torch_gguf.ops import dispatch
from torch_gguf.ops.library import define, library

MANY_VALUES = 1 << 23  # From so many on, the memory of a saved activation matters more than the time to round it.


def _define(schema: str, fake: Callable[..., Any]) -> Any:
    name = schema.partition("(")[0]

    def kernel(first: Tensor, *rest: Any) -> Any:
        own = fits_kernels(first) and getattr(kernels(first), name, None)
        return (own or getattr(reference_layers, name))(first, *rest)

    return define(schema, kernel, fake)


def fits_kernels(x: Tensor) -> bool:
    """Whether an operator with this first argument runs on a native or a Triton kernel."""
    return kernels_for(x) is not None and 0 < x.dim() <= 4 and x.numel() > 0 and not dispatch.is_transformed()


def kernels(x: Tensor) -> Any:
    """The module with the kernels for a tensor that fits them."""
    return layer_kernels(kernels_for(x))


def _like(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _gradients(function: Callable[..., Any], inputs: list[Any], needed: list[bool], *grads: Tensor) -> list[Any]:
    """The gradients of those inputs that are `needed`, by autograd through a reference."""

    def of_needed(*tensors: Tensor) -> Any:
        given = iter(tensors)
        return function(*(next(given) if needs else value for value, needs in zip(inputs, needed, strict=True)))

    with torch.autocast("cpu" if grads[0].is_meta else grads[0].device.type, enabled=False):
        pullback = torch.func.vjp(of_needed, *(value for value, needs in zip(inputs, needed, strict=True) if needs))[1]
        found = iter(pullback(grads if len(grads) > 1 else grads[0]))
    return [next(found) if needs else None for needs in needed]


def _as_saved(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Narrows a large float32 activation on the CPU to 16 bits for the backward pass, if they can hold it."""
    fewest = MANY_VALUES // 2 if dtype == torch.float16 else MANY_VALUES  # Attention would round its keys anyway.
    if type(value) is not Tensor or value.dtype != torch.float32 or value.numel() < fewest or not is_native(value):
        return value
    if dtype == torch.float16 and not max(value.amax(), -value.amin()) < torch.finfo(dtype).max:
        return value
    with torch.enable_grad():  # for second derivatives
        return value.to(dtype)


def _differentiate(op: Any, covers: int = 0, saved_as: torch.dtype | None = None, is_linear: bool = False) -> None:
    """Registers a backward pass that saves only the inputs.

    If the back end has a `name_backward(grad, *inputs)`, that gives the gradients of the first `covers` inputs, or
    None. Any other gradient comes from the reference, as does one that is traced or is to be differentiated again.
    Those first inputs may be `saved_as` a narrower dtype. An operator that `is_linear` in them does not save them.
    """
    name = op.overloadpacket.__name__
    reference = getattr(reference_layers, name)

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensors = [value if isinstance(value, Tensor) else None for value in inputs]
        if is_linear and not any(ctx.needs_input_grad[covers:]):
            tensors[:covers] = [each.new_zeros(()).expand(each.shape) for each in inputs[:covers]]
        elif saved_as:
            tensors[:covers] = [_as_saved(each, saved_as) for each in inputs[:covers]]
        ctx.save_for_backward(*tensors)
        ctx.dtypes = [each.dtype for each in inputs[:covers]] if saved_as else []
        ctx.settings = [None if isinstance(value, Tensor) else value for value in inputs]

    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        inputs = [
            other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.settings, strict=True)
        ]
        needed = list(ctx.needs_input_grad)
        is_plain = not (any(needed[covers:]) or torch.is_grad_enabled() or dispatch.is_traced(*grads))
        shortcut = is_plain and fits_kernels(inputs[0]) and getattr(kernels(inputs[0]), f"{name}_backward", None)
        if shortcut and (found := shortcut(*grads, *inputs)):
            return *found, *[None] * (len(inputs) - covers)
        inputs[: len(ctx.dtypes)] = map(Tensor.to, inputs, ctx.dtypes)
        return tuple(_gradients(reference, inputs, needed, *grads))

    torch.library.register_autograd(op, backward, setup_context=save, lib=library)


def _fake_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


def _fake_delta_rule(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    state = value.shape[0], value.shape[2], key.shape[3], value.shape[3]
    return _like(value), value.new_empty(state, dtype=torch.promote_types(value.dtype, torch.float32))


def _fake_scan(x: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    return tuple(
        each.new_empty(each.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for each in (x, rest[-1])
    )


rms_norm = _define("rms_norm(Tensor x, Tensor? weight, float epsilon, float offset) -> Tensor", _like)
gated = _define("gated(Tensor gate, Tensor up, str activation) -> Tensor", _like)
rotate = _define("rotate(Tensor x, Tensor cos, Tensor sin, int half, bool transposed) -> Tensor", _like)
hadamard = _define("hadamard(Tensor x, Tensor? signs, int block, bool inverse) -> Tensor", _like)
attention = _define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? sinks, float scale, float softcap, "
    "bool causal) -> Tensor",
    _fake_attention,
)
cross_entropy = _define(
    "cross_entropy(Tensor logits, Tensor labels, int ignored) -> Tensor",
    lambda logits, *rest: logits.new_empty(logits.shape[0], dtype=torch.promote_types(logits.dtype, torch.float32)),
)
causal_conv = _define(
    "causal_conv(Tensor x, Tensor weight, Tensor? bias, bool silu) -> Tensor", lambda x, *rest: _like(x.mT).mT
)
delta_rule = _define(
    "delta_rule(Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor beta, Tensor? state) "
    "-> (Tensor, Tensor)",
    _fake_delta_rule,
)
scan = _define(
    "scan(Tensor x, Tensor steps, Tensor rates, Tensor writes, Tensor reads, Tensor state) -> (Tensor, Tensor)",
    _fake_scan,
)

_differentiate(rms_norm, covers=1, saved_as=torch.bfloat16)
_differentiate(gated, covers=2, saved_as=torch.bfloat16)
_differentiate(rotate, covers=1, is_linear=True)
_differentiate(attention, covers=3, saved_as=torch.float16)
_differentiate(cross_entropy, covers=1)
_differentiate(causal_conv, covers=1, saved_as=torch.bfloat16)
_differentiate(delta_rule, covers=6)
_differentiate(scan, covers=6)


def _keep_hadamard(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, signs, ctx.block, ctx.inverse = inputs
    ctx.save_for_backward(signs)  # and not the input, which a linear map's gradient does not need


def _hadamard_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return call_hadamard(grad, ctx.saved_tensors[0], ctx.block, not ctx.inverse), None, None, None


torch.library.register_autograd(hadamard, _hadamard_backward, setup_context=_keep_hadamard, lib=library)


def call_hadamard(x: Tensor, signs: Tensor | None, block: int, inverse: bool = False) -> Tensor:
    """`hadamard` for any tensor, by the shortest way that autograd and compilers allow."""
    if torch.compiler.is_compiling():
        return hadamard(x, signs, block, inverse)
    return (runner(x, signs) if fits_kernels(x) else reference_layers).hadamard(x, signs, block, inverse)


def runner(first: Tensor, *others: Tensor | None) -> Any:
    """Returns where to call an operator: `torch.ops`, or the kernels themselves if the dispatcher is not needed."""
    return torch.ops.torch_gguf if dispatch.is_needed(first, *others) else kernels(first)


def rotate_each(inputs: Sequence[Tensor], cos: Tensor, sin: Tensor, half: int) -> list[Tensor]:
    """`rotate` for tensors of one width that fit the kernels, in one launch where that is possible."""
    if dispatch.is_needed(*inputs, cos, sin):
        return [rotate(x, cos, sin, half, False) for x in inputs]
    return kernels(inputs[0]).rotate_each(inputs, cos, sin, half, False)


def store(caches: Sequence[Tensor], states: Sequence[Tensor], slots: Tensor | None) -> None:
    """Writes each of `[batch, heads, tokens, size]` to these slots of its cache, or else to all of them.

    Raises:
        OverflowError: on the CPU, if a float32 value is too large for a float16 cache.
    """
    if all(map(fits_kernels, states)) and not dispatch.is_traced(*states):
        return kernels(states[0]).store(caches, states, slots)
    return reference_layers.store(caches, states, slots)
