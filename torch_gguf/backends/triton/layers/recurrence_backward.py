"""The gradients of the gated delta rule, without a stored state for any token.

A token decays the state `S`, finds its `error = v - k @ S`, and adds `outer(k, change)`, where `change = beta * error`.
The columns of `S` evolve apart, and so do those of its gradient `D`, backwards in time. So one kernel takes tiles of
columns, for the errors and the changes' gradients. Once those are known the rows evolve apart too, so a second takes
tiles of rows, for the gradients of queries and keys. In each, the grid's last axis chooses the direction in time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.shapes import as_floats, check_delta_rule, check_fit
from torch_gguf.backends.triton.launch import Launch, cdiv, next_power_of_2, planned
from torch_gguf.backends.triton.layers.recurrence import EPSILON, STATE_TILE

_FORGETTING = -17  # A log decay under this leaves less of the state than float32 rounds away.


@triton.jit
def vector_at(start: tl.tensor, at: tl.tensor, index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Some values of the `at`th vector of a contiguous tensor, and zeros past its end."""
    return tl.load(start + at * SIZE + index, index < SIZE, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def delta_rule_sweep_kernel(
    outs: tl.tuple,
    grad: tl.tensor,
    query: tl.tensor,  # normalized and scaled, for each head
    key: tl.tensor,
    values: tl.tuple,  # the values; or else the changes and the values' gradients
    decay: tl.tensor,
    beta: tl.tensor,
    state: tl.tensor,
    state_grad: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Given the values, its outputs are the errors and the gradients of the changes and of the first state.

    Otherwise they are the queries' gradients, and the keys' through the errors and through the updates.
    """
    BY_COLUMNS: tl.constexpr = len(values) == 1
    batch, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    row = (0 if BY_COLUMNS else tl.program_id(1) * ROWS) + tl.arange(0, ROWS)
    column = (tl.program_id(1) * COLUMNS if BY_COLUMNS else 0) + tl.arange(0, COLUMNS)
    cell = ((batch * HEADS + head) * KEY_SIZE + row[:, None]) * VALUE_SIZE + column[None, :]
    live = (row[:, None] < KEY_SIZE) & (column[None, :] < VALUE_SIZE)

    if tl.program_id(2) == 0:
        held = tl.zeros((ROWS, COLUMNS), tl.float32) if state is None else tl.load(state + cell, live, 0.0)
        for token in range(tokens):
            at = (batch * tokens + token) * HEADS + head
            k = vector_at(key, at, row, KEY_SIZE)[:, None]
            held *= tl.load(decay + at)
            if BY_COLUMNS:
                error = vector_at(values[0], at, column, VALUE_SIZE) - tl.sum(held * k, 0)
                held += k * (error * tl.load(beta + at))[None, :]
                tl.store(outs[0] + at * VALUE_SIZE + column, error, column < VALUE_SIZE)
            else:
                to_key = -tl.sum(held * vector_at(values[1], at, column, VALUE_SIZE)[None, :], 1)
                held += k * vector_at(values[0], at, column, VALUE_SIZE)[None, :]
                to_query = tl.sum(held * vector_at(grad, at, column, VALUE_SIZE)[None, :], 1)
                tl.store(outs[0] + at * KEY_SIZE + row, to_query, row < KEY_SIZE)
                tl.store(outs[1] + at * KEY_SIZE + row, to_key, row < KEY_SIZE)
    else:
        to_state = tl.load(state_grad + cell, live, 0.0)
        for later in range(tokens):
            at = (batch * tokens + tokens - 1 - later) * HEADS + head
            k = vector_at(key, at, row, KEY_SIZE)[:, None]
            to_state += vector_at(query, at, row, KEY_SIZE)[:, None] * vector_at(grad, at, column, VALUE_SIZE)[None, :]
            if BY_COLUMNS:
                to_change = tl.sum(to_state * k, 0)
                to_value = to_change * tl.load(beta + at)
                tl.store(outs[1] + at * VALUE_SIZE + column, to_change, column < VALUE_SIZE)
            else:
                to_key = tl.sum(to_state * vector_at(values[0], at, column, VALUE_SIZE)[None, :], 1)
                to_value = vector_at(values[1], at, column, VALUE_SIZE)
                tl.store(outs[2] + at * KEY_SIZE + row, to_key, row < KEY_SIZE)
            to_state = (to_state - k * to_value[None, :]) * tl.load(decay + at)
        if BY_COLUMNS:
            tl.store(outs[2] + cell, to_state, live)


@planned
def _sweep(outs: tuple[Tensor, ...], grad: Tensor, query: Tensor, key: Tensor, values: tuple, *rest: Tensor) -> Launch:
    (batch, tokens, heads, key_size), size = key.shape, grad.shape[-1]
    rows, columns = next_power_of_2(key_size), next_power_of_2(size)
    if len(values) == 1:
        columns = min(max(1, STATE_TILE // rows), columns)
    else:
        rows = min(max(1, STATE_TILE // columns), rows)
    grid = batch * heads, cdiv(key_size, rows) * cdiv(size, columns), 2
    return Launch(delta_rule_sweep_kernel, grid, key.device, tokens, heads, key_size, size, rows, columns, num_warps=1)


def _normalized(x: Tensor, heads: int) -> Tensor:
    return as_floats((x * _inverse_length(x)).repeat_interleave(heads // x.shape[2], 2))


def _inverse_length(x: Tensor) -> Tensor:
    return torch.rsqrt(x.float().square().sum(-1, keepdim=True) + EPSILON.value)


def _through_normalization(grad: Tensor, x: Tensor) -> Tensor:
    """The gradient of `x`, from that of `_normalized(x)`."""
    grad, inverse = grad.unflatten(2, (x.shape[2], -1)).sum(3), _inverse_length(x)
    return inverse * (grad - x * inverse.square() * (grad * x).sum(-1, keepdim=True))


def log_decay_gradient(log_decay: Tensor, first: Tensor | None, gains: Tensor) -> Tensor:
    """For each `[batch, tokens, heads]` of a linear recurrence, the decayed state times the gradient of that.

    It starts at `first`, or zero, and from token to token grows by `gains`: what the token writes times its gradient,
    less what it reads times its gradient. Where nothing outlasts the decay the sum starts again, without its rounding.
    """
    start = gains.new_zeros(gains[:, :1].shape) if first is None else first[:, None]
    totals = torch.cat([start, gains[:, :-1]], 1).cumsum(1)
    token = torch.arange(gains.shape[1], device=gains.device)[:, None]
    restart = torch.where(log_decay < _FORGETTING, token, -1).cummax(1).values
    return torch.where(restart < 0, totals, totals - totals.gather(1, restart.clamp(min=0)))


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
    check_delta_rule(query, key, value, log_decay, beta, state_grad)
    check_fit(grad.shape == value.shape and (state is None or state.shape == state_grad.shape), grad, value, state)
    heads, scale = value.shape[2], key.shape[-1] ** -0.5
    q, k, beta, state_grad = (
        _normalized(query, heads).mul_(scale),
        _normalized(key, heads),
        *map(as_floats, (beta, state_grad)),
    )
    grad, value, state = grad.contiguous(), value.contiguous(), state if state is None else as_floats(state)
    factors = as_floats(log_decay).exp(), beta, state, state_grad

    errors, to_changes = (q.new_empty(value.shape) for _ in range(2))
    _sweep((errors, to_changes, to_state := torch.empty_like(state_grad)), grad, q, k, (value,), *factors)
    to_beta = (errors * to_changes).sum(-1)
    changes, to_value = errors.mul_(beta[..., None]), to_changes.mul_(beta[..., None])
    to_q, to_k, through_updates = (torch.empty_like(q) for _ in range(3))
    _sweep((to_q, to_k, through_updates), grad, q, k, (changes, to_value), *factors)

    first = state if state is None else (state * to_state).sum((2, 3))
    to_log_decay = log_decay_gradient(log_decay, first, (to_value * value).sum(-1) - (to_q * q).sum(-1))
    to_query, to_key = (
        _through_normalization(to_q, query) * scale,
        _through_normalization(to_k.add_(through_updates), key),
    )
    return to_query, to_key, to_value, to_log_decay, to_beta, state if state is None else to_state
