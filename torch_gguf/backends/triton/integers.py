"""Dot products of a unit's codes with activations that are rounded to int16, on NVIDIA's `dp2a` instruction.

It multiplies two weights at once and takes the codes as they are, where a float product first converts each one.
The rounding is to 1 part in 65,534 of a unit's largest value, which is finer than the result's own 16 bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torch_gguf.backends.triton.floats import INTERPRETED
from torch_gguf.backends.triton.unpack import EACH_BYTE, Unpacked

LARGEST = tl.constexpr(32767)
LEAST_TOP = tl.constexpr(1e-33)  # Under this, `LARGEST / top` would overflow.
ROUNDER = tl.constexpr(1.5 * 2**23)  # Added to a float32, it leaves the nearest integer in the low bits.
ROUND_PAIR = tl.constexpr(
    "{ .reg .b32 low, high; fma.rn.f32 low, $1, $3, $4; fma.rn.f32 high, $2, $3, $4; prmt.b32 $0, low, high, 0x5410; }"
)
# One statement for eight instructions, since the time to compile goes by statements.
DOT_FOUR_WORDS = tl.constexpr(
    "{ .reg .b32 sum; mov.b32 sum, $1; "
    + "".join(f"dp2a.{'hi' if i % 2 else 'lo'}.s32.s32 sum, ${2 + i}, ${10 + i // 2}, sum; " for i in range(8))
    + "mov.b32 $0, sum; }"
)
DOT_OPERANDS = tl.constexpr("=r" + ",r" * 13)


class Rounded(NamedTuple):
    """32 activations, each `scale * integer`."""

    pairs: tl.tuple  # 16 words of two int16
    sums: tl.tuple  # of the integers in each half
    scale: tl.tensor


@triton.jit
def dot_words(pairs: tl.tuple, codes: tl.tuple, total: tl.tensor) -> tl.tensor:
    """`total` plus the dot product of the int16 in `pairs` with the int8 in `codes`, of which there are 4 or 8."""
    if INTERPRETED:  # It runs no assembly.
        for i in tl.static_range(2 * len(codes)):
            two = codes[i // 2] >> (i % 2 * 16)
            total += pairs[i].to(tl.int16).to(tl.int32) * two.to(tl.int8) + (pairs[i] >> 16) * (two >> 8).to(tl.int8)
    else:
        for i in tl.static_range(0, len(codes), 4):
            operands = [total] + pairs[2 * i : 2 * i + 8] + codes[i : i + 4]  # noqa: RUF005 (Triton has no `*`)
            total = tl.inline_asm_elementwise(DOT_FOUR_WORDS, DOT_OPERANDS, operands, tl.int32, True, 1)
    return total


@triton.jit
def round_pair(first: tl.tensor, second: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """A word of two int16: these values times `factor`, rounded."""
    if INTERPRETED:
        low, high = [(value * factor + ROUNDER).to(tl.int32, bitcast=True) for value in (first, second)]
        pair = (low & 0xFFFF) | (high << 16)
    else:
        pair = tl.inline_asm_elementwise(ROUND_PAIR, "=r,f,f,f,f", [first, second, factor, ROUNDER], tl.int32, True, 1)
    return pair


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """`tl.abs`, which costs nothing as an operand's flag. LLVM would make it a mask on the bits of a bfloat16."""
    return tl.abs(x) if INTERPRETED else tl.inline_asm_elementwise("abs.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def round_unit(x: tl.tuple) -> Rounded:
    """Rounds 32 float32 values. A NaN or an infinity among them reaches the scale, and so the result."""
    top = tl.full(x[0].shape, LEAST_TOP, tl.float32)
    for i in tl.static_range(32):
        top = tl.maximum(top, magnitude(x[i]), tl.PropagateNan.ALL)
    factor = LARGEST / top
    pairs = []
    for i in tl.static_range(16):
        pairs += [round_pair(x[2 * i], x[2 * i + 1], factor)]
    zero = tl.zeros(top.shape, tl.int32)
    ones = [zero + EACH_BYTE] * 4
    return Rounded(pairs, (dot_words(pairs[:8], ones, zero), dot_words(pairs[8:], ones, zero)), top * (1 / LARGEST))


@triton.jit
def dot_rounded(w: Unpacked, x: Rounded) -> tl.tensor:
    WORDS: tl.constexpr = 8 // len(w.scales)
    result = 0.0
    for group in tl.static_range(len(w.scales)):
        total = x.sums[group] if WORDS == 4 else x.sums[0] + x.sums[1]
        pairs, codes = (
            x.pairs[2 * WORDS * group : 2 * WORDS * (group + 1)],
            w.codes[WORDS * group : WORDS * (group + 1)],
        )
        result += w.scales[group] * dot_words(pairs, codes, -w.zero * total).to(tl.float32)
        if len(w.offsets) > 0:
            result -= w.offsets[group] * total.to(tl.float32)
    return result * x.scale
