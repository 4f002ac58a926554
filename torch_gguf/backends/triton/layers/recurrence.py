"""The gated delta rule. A warp keeps some columns of one head's state in registers, and takes the tokens in turn."""

import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.delta_state import delta_rule_buffers
from torch_gguf.backends.shapes import check_delta_rule, strides_as, with_rows
from torch_gguf.backends.triton.floats import narrow
from torch_gguf.backends.triton.launch import Launch, cdiv, next_power_of_2, planned

STATE_TILE = 1024  # values, so 32 registers for each thread
EPSILON = tl.constexpr(1e-6)  # added to the squared length of a query or a key


@triton.jit
def load_normalized(row: tl.tensor, live: tl.tensor) -> tl.tensor:
    values = tl.load(row, live, 0.0).to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values) + EPSILON)


@triton.jit(do_not_specialize=["tokens"])
def delta_rule_kernel(
    out: tl.tensor,
    new_state: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    state: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    batch, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    row, column = tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    query += batch * query_strides[0] + head // GROUP * query_strides[2]
    key += batch * key_strides[0] + head // GROUP * key_strides[2]
    value += batch * value_strides[0] + head * value_strides[2]
    cell = ((batch * HEADS + head) * KEY_SIZE + row[:, None]) * VALUE_SIZE + column[None, :]
    live = (row[:, None] < KEY_SIZE) & (column[None, :] < VALUE_SIZE)
    held = tl.zeros((ROWS, COLUMNS), tl.float32) if state is None else tl.load(state + cell, live, 0.0)

    at = batch * tokens * HEADS + head
    for _ in range(tokens):
        q, k = load_normalized(query + row, row < KEY_SIZE), load_normalized(key + row, row < KEY_SIZE)
        v = tl.load(value + column, column < VALUE_SIZE, 0.0).to(tl.float32)
        held *= tl.exp(tl.load(log_decay + at).to(tl.float32))
        change = (v - tl.sum(held * k[:, None], 0)) * tl.load(beta + at).to(tl.float32)
        held += k[:, None] * change[None, :]
        result = narrow(tl.sum(held * q[:, None], 0) * KEY_SIZE**-0.5, out.dtype.element_ty)
        tl.store(out + at * VALUE_SIZE + column, result, column < VALUE_SIZE)
        query, key, value, at = query + query_strides[1], key + key_strides[1], value + value_strides[1], at + HEADS
    tl.store(new_state + cell, held, live)


@planned
def _launch(out: Tensor, new_state: Tensor, *inputs: Tensor) -> Launch:
    query, key, value, *_ = inputs
    (batch, tokens, heads, size), (key_heads, key_size) = value.shape, key.shape[2:]
    check_delta_rule(*inputs)
    rows = next_power_of_2(key_size)
    columns = min(max(1, STATE_TILE // rows), next_power_of_2(size))
    return Launch(
        delta_rule_kernel,
        (batch * heads, cdiv(size, columns)),
        value.device,
        *(strides_as(each, each.shape[:3]) for each in (query, key, value)),
        *(tokens, heads, heads // key_heads, key_size, size, rows, columns),
        num_warps=1,
    )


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
    _launch(out, new_state, *map(with_rows, (query, key, value)), log_decay.contiguous(), beta.contiguous(), state)
    return out, new_state
