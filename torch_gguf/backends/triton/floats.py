"""Rounding and the tensor-core matmul, with the same results in Triton's interpreter as on a GPU."""

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# One TF32 product would keep only 10 bits of a float32 operand. ROCm has no three-product form.
FLOAT32_PRODUCT = tl.constexpr("ieee" if torch.version.hip else "tf32x3")


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # The interpreter's own conversion truncates.
        bits = values.to(tl.int32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        values = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return values.to(dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b`, as precise as the operands' dtype."""
    if INTERPRETED and a.dtype == tl.bfloat16:  # The interpreter multiplies their bit patterns.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=FLOAT32_PRODUCT)
