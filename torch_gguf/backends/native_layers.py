"""The fused layer operations on the CPU kernels. `reference_layers` says what each computes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends import heap, reference_layers
from torch_gguf.backends.allocation import new_gradient, new_output
from torch_gguf.backends.delta_state import delta_rule_buffers
from torch_gguf.backends.extension import run
from torch_gguf.backends.shapes import as_floats, with_rows

ACTIVATIONS = {"silu": 0, "gelu_tanh": 1}
MOST_TAPS = 8  # kMostTaps in csrc/layer_kernels.h
_LARGE_HEAD, _LARGE_KEYS = 1 << 18, 3 << 20  # values in the keys of one head, and of all
_SCAN_PARTS = 16


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, offset: float) -> Tensor:
    out = new_output(x, x.shape)
    run("rms_norm", out, with_rows(x), weight if weight is None else with_rows(weight), epsilon, offset)
    return out


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor | None, epsilon: float, offset: float) -> tuple[Tensor]:
    out = new_gradient(grad, x.shape)
    run(
        "rms_norm_backward",
        out,
        with_rows(grad),
        with_rows(x),
        weight if weight is None else with_rows(weight),
        epsilon,
        offset,
    )
    return (out,)


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    out = new_output(gate, gate.shape)
    run("gated", out, with_rows(gate), with_rows(up), ACTIVATIONS[activation])
    return out


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    to_gate, to_up = new_gradient(grad, gate.shape), new_gradient(grad, gate.shape)
    run("gated_backward", to_gate, to_up, with_rows(grad), with_rows(gate), with_rows(up), ACTIVATIONS[activation])
    return to_gate, to_up


def rotate(x: Tensor, cos: Tensor, sin: Tensor, half: int, transposed: bool) -> Tensor:
    out = new_output(x, x.shape)
    run("rotate", out, with_rows(x), with_rows(cos), with_rows(sin), half, transposed)
    return out


def rotate_each(inputs: Sequence[Tensor], cos: Tensor, sin: Tensor, half: int, transposed: bool) -> list[Tensor]:
    return [rotate(x, cos, sin, half, transposed) for x in inputs]


def rotate_backward(grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, half: int, transposed: bool) -> tuple[Tensor]:
    return (rotate(grad, cos, sin, half, not transposed),)


def hadamard(x: Tensor, signs: Tensor | None, block: int, inverse: bool) -> Tensor:
    out = new_output(x, x.shape)
    run("hadamard", out, with_rows(x), signs if signs is None else with_rows(signs), block, inverse)
    return out


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    causal: bool,
) -> Tensor:
    batch, heads, queries, _ = query.shape
    out = new_output(query, (batch, queries, heads, value.shape[-1]))
    if inputs := _attention_inputs(query, key, value, mask, sinks):
        run("attention", out, *inputs, scale, softcap, causal)
        return out
    return reference_layers.attention(query, key, value, mask, sinks, scale, softcap, causal)


def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    causal: bool,
) -> tuple[Tensor, ...] | None:
    """The gradients of the query, key and value, or None if float16 cannot hold the last two."""
    if not (inputs := _attention_inputs(query, key, value, mask, sinks)):
        return None
    query, key, value, mask, sinks = inputs
    if key.numel() >= _LARGE_KEYS:
        heap.make_room()
    to_query, group, grad = torch.empty_like(query, dtype=grad.dtype), query.shape[1] // key.shape[1], with_rows(grad)
    totals = [torch.zeros_like(each, dtype=torch.float32) for each in (key, value)]
    is_shared = mask is None or mask.dim() < 3 or mask.shape[-3] == 1
    for heads in _runs_of_heads(query, key):
        own = slice(heads.start // group, (heads.stop - 1) // group + 1)
        part = query[:, heads], key[:, own], value[:, own]
        by_head = [each.new_empty(*part[0].shape[:2], *each.shape[2:], dtype=torch.float32) for each in part[1:]]
        extras = mask if is_shared else mask[..., heads, :, :], sinks if sinks is None else sinks[heads]
        run(
            "attention_backward",
            to_query[:, heads],
            *by_head,
            grad[:, :, heads],
            *part,
            *extras,
            scale,
            softcap,
            causal,
        )
        for total, each in zip(totals, by_head, strict=True):
            for member in each.unflatten(1, (own.stop - own.start, -1)).unbind(2):
                total[:, own].add_(member)
        del by_head, each, member  # before the next ones are allocated
    return to_query, *(total.to(grad.dtype) for total in totals)


def _runs_of_heads(query: Tensor, key: Tensor) -> list[slice]:
    """The query heads of each call of the backward kernel: whole groups, or a part of one.

    Each head has gradients of its own for the keys and values, so a call takes few for each thread.
    """
    (batch, heads, _, size), group = query.shape, query.shape[1] // key.shape[1]
    per_thread = 1 if key.shape[2] * size >= _LARGE_HEAD else 4
    step = -(-per_thread * torch.get_num_threads() // batch)
    if step >= group:
        step = group * -(-step // group)
        return [slice(first, min(first + step, heads)) for first in range(0, heads, step)]
    starts = [first + within for first in range(0, heads, group) for within in range(0, group, step)]
    return list(map(slice, starts, [*starts[1:], heads]))


def _attention_inputs(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sinks: Tensor | None
) -> tuple[Any, ...] | None:
    """Converts attention's inputs for the kernel. None if the keys or the values are too large for float16."""
    if torch.float32 in (key.dtype, value.dtype):
        halves = [each.new_empty(each.shape, dtype=torch.float16) for each in (key, value)]
        try:
            store(halves, (key, value), None)
        except OverflowError:
            return None
        key, value = halves
    mask, sinks = mask if mask is None else with_rows(mask), sinks if sinks is None else sinks.float()
    return with_rows(query), with_rows(key), with_rows(value), mask, sinks


def store(caches: Sequence[Tensor], states: Sequence[Tensor], slots: Tensor | None) -> None:
    for cache, new in zip(caches, states, strict=True):
        run("store", cache, slots, with_rows(new))


def cross_entropy(logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
    out = logits.new_empty(len(logits), dtype=torch.float32)
    run("cross_entropy", out, with_rows(logits), labels.contiguous(), ignored)
    return out


def cross_entropy_backward(grad: Tensor, logits: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor]:
    out = new_gradient(logits, logits.shape)
    run("cross_entropy_backward", out, grad.contiguous(), with_rows(logits), labels.contiguous(), ignored)
    return (out,)


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, history: Tensor | None = None) -> Tensor:
    """Runs a causal convolution. `history[batch, channels, taps]` has the inputs before `x`, and is updated."""
    batch, channels, tokens = x.shape
    out = new_output(x, (batch, tokens, channels))
    wide = (x.new_zeros((batch, channels, weight.shape[1])) if history is None else history).float().contiguous()
    run("causal_convolution", out, x, as_floats(weight), bias if bias is None else with_rows(bias), wide, silu)
    if history is not None and wide is not history:
        history.copy_(wide)
    return out.mT


def causal_conv_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> tuple[Tensor]:
    out = new_gradient(x, x.mT.shape, torch.float32)
    run(
        "causal_convolution_backward",
        out,
        with_rows(grad.mT),
        x,
        as_floats(weight),
        bias if bias is None else with_rows(bias),
        silu,
    )
    return (out.mT.to(grad.dtype),)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None,
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    """Runs the gated delta rule. With `in_place`, a contiguous float32 `state` is overwritten and returned."""
    out, state, new_state = delta_rule_buffers(key, value, state, in_place)
    factors = as_floats(log_decay), as_floats(beta)
    run("delta_rule", out, new_state, with_rows(query), with_rows(key), with_rows(value), *factors, state)
    return out, new_state


def delta_rule_backward(
    grad: Tensor,
    state_grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None,
) -> tuple[Tensor | None, ...]:
    by_head = *value.shape[:3], key.shape[3]
    shapes = by_head, by_head, value.shape, beta.shape, beta.shape, state_grad.shape
    found = [new_gradient(grad, shape, torch.float32) for shape in shapes]
    inputs = with_rows(query), with_rows(key), with_rows(value.float()), as_floats(log_decay), as_floats(beta)
    run(
        "delta_rule_backward",
        *found,
        as_floats(grad),
        as_floats(state_grad),
        *inputs,
        state if state is None else as_floats(state),
    )
    if key.shape[2] < value.shape[2]:
        found[:2] = [each.unflatten(2, (key.shape[2], -1)).sum(3) for each in found[:2]]
    return *found[:5], None if state is None else found[5]


def selective_scan(x: Tensor, steps: Tensor, rates: Tensor, writes: Tensor, reads: Tensor, state: Tensor) -> Tensor:
    out, wide = new_output(x, x.shape, torch.float32), as_floats(state)
    run("selective_scan", out, *map(as_floats, (x, steps, rates, writes, reads)), wide)
    if wide is not state:
        state.copy_(wide)
    return out


def scan(
    x: Tensor, steps: Tensor, rates: Tensor, writes: Tensor, reads: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    state = state.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return selective_scan(x, steps, rates, writes, reads, state), state


def scan_backward(grad: Tensor, state_grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    x, steps, rates, writes, reads, state = map(as_floats, inputs)
    (batch, tokens, heads, _), (groups, size) = x.shape, writes.shape[2:]
    parts = min(heads // groups, -(-_SCAN_PARTS // groups))  # of each group, whose heads threads can share
    to_x, to_steps, to_rates = torch.empty_like(x), torch.empty_like(steps), x.new_empty(batch, heads, size)
    by_part, to_state = x.new_empty(2, batch, groups * parts, tokens, size), as_floats(state_grad).clone()
    found = to_x, to_steps, to_rates, *by_part, to_state
    run("selective_scan_backward", *found, as_floats(grad), x, steps, rates, writes, reads, state)
    to_writes, to_reads = by_part.unflatten(2, (groups, parts)).sum(3).transpose(2, 3)
    return to_x, to_steps, to_rates.sum_to_size(rates.shape), to_writes, to_reads, to_state
