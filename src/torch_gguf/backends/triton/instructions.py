"""The few PTX instructions that Triton has no name for, each with a portable twin for the interpreter and for ROCm."""

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
PTX = tl.constexpr(not INTERPRETED and torch.version.hip is None)


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Byte `i` of the result is the byte of `high:low` that nibble `i` of `selector` (0 to 7) names."""
    if PTX:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, is_pure=True, pack=1
        )
    else:
        both = tl.cast(high, tl.int64) << 32 | tl.cast(low, tl.int64) & 0xFFFFFFFF
        picked = 0
        for i in tl.static_range(4):
            picked |= ((both >> 8 * (selector >> 4 * i & 7)).to(tl.int32) & 255) << 8 * i
    return picked


@triton.jit
def dot_bytes(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total` plus the dot product of the four signed bytes of `a` and of `b`."""
    if PTX:
        total = tl.inline_asm_elementwise(
            "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.int32, is_pure=True, pack=1
        )
    else:
        for i in tl.static_range(4):
            total += (a << 8 * i >> 24) * (tl.cast(b, tl.int32) << 8 * i >> 24)
    return total


@triton.jit
def parity(byte: tl.tensor) -> tl.tensor:
    """Its lowest bit tells whether `byte` has an odd number of ones."""
    if PTX:
        odd = tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [byte], tl.int32, is_pure=True, pack=1)
    else:
        odd = 0x6996 >> ((byte ^ byte >> 4) & 15)
    return odd


@triton.jit
def prefetch(start: tl.tensor, SIZE: tl.constexpr) -> None:
    """Has one thread ask for `SIZE` bytes to be brought to L2. Needs Hopper."""
    tl.inline_asm_elementwise(
        "{ .reg .pred first; .reg .u32 thread; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;"
        "@first cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        "=r,l,r",
        [start.to(tl.int64) & -16, SIZE // 16 * 16],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # The interpreter's own conversion truncates.
        bits = values.to(tl.int32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        values = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return values.to(dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b` on tensor cores, as precise as the operands' dtype."""
    if INTERPRETED:  # The interpreter multiplies the bit patterns of bfloat16.
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    elif PTX and a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total)
    return total
