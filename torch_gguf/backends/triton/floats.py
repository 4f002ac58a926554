"""Rounding, activations and the tensor-core matmul, with the same results in Triton's interpreter as on a GPU."""

import math

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOWEST = tl.constexpr(-3e38)  # where a running maximum starts, since minus infinity less itself would be NaN
# GELU's `(1 + tanh(z)) / 2` is `sigmoid(2 * z)`, and these are the coefficients of `2 * z`.
GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
GELU_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # The interpreter's own conversion truncates.
        bits = values.to(tl.int32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        values = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return values.to(dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, as precise as the operands' dtype. `PRECISION` is the card's `float32_precision`."""
    if INTERPRETED and a.dtype == tl.bfloat16:  # The interpreter multiplies their bit patterns.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def sigmoid_argument(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Returns the `z` for which the activation is `gate * sigmoid(z)`."""
    return gate if ACTIVATION == "silu" else gate * (gate * gate * GELU_CUBIC + GELU_LINEAR)


@triton.jit
def activate(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    return gate * tl.sigmoid(sigmoid_argument(gate, ACTIVATION))
