"""Dot products of a unit's codes with activations that are rounded to int16, on NVIDIA's `dp2a` instruction.

It multiplies two weights at once and takes the codes as they are, where a float product first converts each one.
The rounding is to 1 part in 65,534 of a unit's largest value, which is finer than the result's own 16 bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torch_gguf.backends.triton.floats import INTERPRETED
from torch_gguf.backends.triton.stacks import stacked, unstacked
from torch_gguf.backends.triton.unpack import EACH_BYTE, Unpacked

LARGEST = tl.constexpr(32767)
LEAST_TOP = tl.constexpr(1e-33)  # Under this, `LARGEST / top` would overflow.
ROUNDER = tl.constexpr(1.5 * 2**23)  # Added to a float32, it leaves the nearest integer in the low bits.
ROUND_PAIR = tl.constexpr(
    "{ .reg .b32 low, high; fma.rn.f32 low, $1, $3, $4; fma.rn.f32 high, $2, $3, $4; prmt.b32 $0, low, high, 0x5410; }"
)


class Rounded(NamedTuple):
    """32 activations, each `scale * integer`."""

    pairs: tl.tuple  # 16 words of two int16
    sums: tl.tuple  # of the integers in each half
    scale: tl.tensor


@triton.jit
def dot_pair(pair: tl.tensor, codes: tl.tensor, total: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """`total` plus the dot product of two int16 with the two int8 in the "lo" or "hi" half of `codes`."""
    if INTERPRETED:  # It runs no assembly.
        codes = codes if HALF == "lo" else codes >> 16
        result = total + pair.to(tl.int16).to(tl.int32) * codes.to(tl.int8) + (pair >> 16) * (codes >> 8).to(tl.int8)
    else:
        TEXT: tl.constexpr = "dp2a." + HALF + ".s32.s32 $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [pair, codes, total], tl.int32, True, 1)
    return result


@triton.jit
def dot_words(pairs: tl.tuple, codes: tl.tuple, total: tl.tensor) -> tl.tensor:
    for i in tl.static_range(len(codes)):
        total = dot_pair(pairs[2 * i + 1], codes[i], dot_pair(pairs[2 * i], codes[i], total, "lo"), "hi")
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
def round_unit(even: tl.tensor, odd: tl.tensor) -> Rounded:
    """Rounds two stacks of 16 float32 values. A NaN or an infinity among them reaches the scale, and so the result."""
    top = tl.maximum(magnitude(even), magnitude(odd), tl.PropagateNan.ALL)
    for _ in tl.static_range(4):
        first, second = tl.split(top)
        top = tl.maximum(first, second, tl.PropagateNan.ALL)
    top = tl.maximum(top, LEAST_TOP, tl.PropagateNan.ALL)
    factor = LARGEST / top
    pairs = unstacked(round_pair(even, odd, stacked([factor], 4)), 4)
    zero = tl.zeros(top.shape, tl.int32)
    ones = [zero + EACH_BYTE] * 4
    return Rounded(pairs, (dot_words(pairs[:8], ones, zero), dot_words(pairs[8:], ones, zero)), top * (1 / LARGEST))


@triton.jit
def dot_rounded(w: Unpacked, x: Rounded, SCALES: tl.constexpr) -> tl.tensor:
    WORDS: tl.constexpr = 8 // SCALES
    result = 0.0
    for group in tl.static_range(SCALES):
        total = x.sums[group] if WORDS == 4 else x.sums[0] + x.sums[1]
        pairs, codes = (
            x.pairs[2 * WORDS * group : 2 * WORDS * (group + 1)],
            w.codes[WORDS * group : WORDS * (group + 1)],
        )
        result += w.scales[group] * dot_words(pairs, codes, -w.zero * total).to(tl.float32)
        if len(w.offsets) > 0:
            result -= w.offsets[group] * total.to(tl.float32)
    return result * x.scale
