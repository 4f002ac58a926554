"""One unpack function per block format, from a unit's bytes to its codes and scales.

Codes stay four to a 32-bit word, so that one instruction works on four weights.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torch_gguf.backends.triton.fields import Unit, as_half, byte, half, load, short, words
from torch_gguf.backends.triton.levels import look_up_nibbles

EACH_BYTE = tl.constexpr(0x01010101)


class Unpacked(NamedTuple):
    """32 weights, each `scale * (code - zero) - offset`.

    A function that takes one must take `len(scales)` too. Triton 3.6 tells a function's versions apart by their
    flattened arguments, and would run the code for a scale and an offset on two scales.
    """

    codes: tl.tuple  # eight words of four int8
    zero: tl.tensor
    scales: tl.tuple  # one float32 for the unit, or one for each half
    offsets: tl.tuple  # as many, or none


@triton.jit
def byte_of(word: tl.tensor, i: tl.tensor) -> tl.tensor:
    return (word >> (8 * i)) & 255


@triton.jit
def plane(packed: tl.tuple, shift: tl.tensor, MASK: tl.constexpr) -> tl.tuple:
    """The bits `MASK` of every byte, after a shift."""
    return [(word >> shift) & (MASK * EACH_BYTE) for word in packed]


@triton.jit
def nibbles(packed: tl.tuple) -> tl.tuple:
    return plane(packed, 0, 15) + plane(packed, 4, 15)


@triton.jit
def spread(bits: tl.tensor, i: tl.constexpr, PLACE: tl.constexpr) -> tl.tensor:
    """The four bits of nibble `i`, one to a byte, at bit `PLACE`."""
    return (((bits >> (4 * i)) & 15) * (0x00204081 << PLACE)) & (EACH_BYTE << PLACE)


@triton.jit
def topped(low: tl.tuple, high: tl.tuple, PLACE: tl.constexpr) -> tl.tuple:
    return [low[i] | (high[i] << PLACE) for i in (0, 1, 2, 3, 4, 5, 6, 7)]


@triton.jit
def q1_0(u: Unit) -> Unpacked:
    (bits,) = words(u, "qs", 1, u.index)
    return Unpacked([spread(bits, i, 1) for i in (0, 1, 2, 3, 4, 5, 6, 7)], 1, (half(u, "d"),), ())


@triton.jit
def q2_0(u: Unit) -> Unpacked:
    qs = words(u, "qs", 2, u.index)
    codes = []
    for i in tl.static_range(8):
        pairs = byte_of(qs[i // 4], i % 4) * 0x1001
        codes += [(pairs | (pairs << 6)) & (3 * EACH_BYTE)]
    return Unpacked(codes, 1, (half(u, "d"),), ())


@triton.jit
def q4_0(u: Unit) -> Unpacked:
    return Unpacked(nibbles(words(u, "qs", 4)), 8, (half(u, "d"),), ())


@triton.jit
def q4_1(u: Unit) -> Unpacked:
    (dm,) = words(u, "d", 1)
    return Unpacked(nibbles(words(u, "qs", 4)), 0, (as_half(dm),), (as_half(dm >> 16) * -1.0,))


@triton.jit
def five_bits(u: Unit) -> tl.tuple:
    packed = words(u, "qh", 5)
    low = nibbles(packed[1:])
    return [low[i] | spread(packed[0], i, 4) for i in (0, 1, 2, 3, 4, 5, 6, 7)]


@triton.jit
def q5_0(u: Unit) -> Unpacked:
    return Unpacked(five_bits(u), 16, (half(u, "d"),), ())


@triton.jit
def q5_1(u: Unit) -> Unpacked:
    (dm,) = words(u, "d", 1)
    return Unpacked(five_bits(u), 0, (as_half(dm),), (as_half(dm >> 16) * -1.0,))


@triton.jit
def q8_0(u: Unit) -> Unpacked:
    return Unpacked(words(u, "qs", 8), 0, (half(u, "d"),), ())


@triton.jit
def two_bits(u: Unit, FIELD: tl.constexpr) -> tl.tuple:
    """A unit's 2-bit codes. 32 bytes hold four units, as four planes."""
    return plane(words(u, FIELD, 8, u.index // 4), u.index % 4 * 2, 3)


@triton.jit
def q2_k(u: Unit) -> Unpacked:
    (dm,) = words(u, "d", 1)
    d, dmin, s = as_half(dm), as_half(dm >> 16), short(u, "scales", u.index)
    return Unpacked(
        two_bits(u, "qs"), 0, (d * (s & 15), d * ((s >> 8) & 15)), (dmin * ((s >> 4) & 15), dmin * (s >> 12))
    )


@triton.jit
def q3_k(u: Unit) -> Unpacked:
    codes = topped(two_bits(u, "qs"), plane(words(u, "hmask", 8), u.index, 1), 2)
    low = (short(u, "scales", u.index % 4) >> (u.index // 4 * 4)) & 0x0F0F
    high = (short(u, "scales", 4 + u.index % 2) >> (u.index // 2 * 2)) & 0x0303
    d, s = half(u, "d"), low | (high << 4)
    return Unpacked(codes, 4, (d * ((s & 255) - 32), d * ((s >> 8) - 32)), ())


@triton.jit
def with_six_bit_scales(u: Unit, codes: tl.tuple) -> Unpacked:
    """Joins codes to the scales of Q4_K or Q5_K.

    Four scales and four minima fill six bits of a byte each; the spare bits top up the other four's nibbles.
    """
    dm, scales, minima, rest = words(u, "d", 4)
    LOW: tl.constexpr = 0x0F * EACH_BYTE
    TOP: tl.constexpr = 0x30 * EACH_BYTE
    early, shift = u.index < 4, u.index % 4 * 8
    scales = tl.where(early, scales, (rest & LOW) | ((scales >> 2) & TOP)) >> shift
    minima = tl.where(early, minima, ((rest >> 4) & LOW) | ((minima >> 2) & TOP)) >> shift
    return Unpacked(codes, 0, (as_half(dm) * (scales & 63),), (as_half(dm >> 16) * (minima & 63),))


@triton.jit
def four_bits(u: Unit) -> tl.tuple:
    """A unit's 4-bit codes. 32 bytes hold two units, as two planes."""
    return plane(words(u, "qs", 8, u.index // 2), u.index % 2 * 4, 15)


@triton.jit
def q4_k(u: Unit) -> Unpacked:
    return with_six_bit_scales(u, four_bits(u))


@triton.jit
def q5_k(u: Unit) -> Unpacked:
    return with_six_bit_scales(u, topped(four_bits(u), plane(words(u, "qh", 8), u.index, 1), 4))


@triton.jit
def q6_k(u: Unit) -> Unpacked:
    low = plane(words(u, "ql", 8, u.index // 4 * 2 + u.index % 2), u.index // 2 % 2 * 4, 15)
    d, s = half(u, "d"), short(u, "scales", u.index)
    return Unpacked(topped(low, two_bits(u, "qh"), 4), 32, (d * s.to(tl.int8), d * (s >> 8).to(tl.int8)), ())


@triton.jit
def q8_k(u: Unit) -> Unpacked:
    (d,) = words(u, "d", 1)
    return Unpacked(words(u, "qs", 8, u.index), 0, (d.to(tl.float32, bitcast=True),), ())


@triton.jit
def entry_of_four(u: Unit, index: tl.tensor) -> tl.tensor:
    return load(u.table + index, 4, u.unpacker.as_ptx)[0]


@triton.jit
def entry_of_eight(u: Unit, index: tl.tensor) -> tl.tuple:
    return load(u.table.to(tl.pointer_type(tl.int64)) + index, 8, u.unpacker.as_ptx)


@triton.jit
def nudged(u: Unit, index: tl.tensor, downward: tl.tensor) -> tl.tuple:
    """IQ1's `grid ± 1/8`, in eighths above -9/8. An entry holds two words of `grid + 1`, at bits 3 and 0."""
    entry, nudge = entry_of_four(u, index), tl.where(downward != 0, 0, 2 * EACH_BYTE)
    return (entry & (24 * EACH_BYTE)) | nudge, ((entry << 3) & (24 * EACH_BYTE)) | nudge


@triton.jit
def iq1_s(u: Unit) -> Unpacked:
    (qs,) = words(u, "qs", 1, u.index)
    qh = short(u, "qh", u.index)
    codes = []
    for i in tl.static_range(4):
        codes += nudged(u, byte_of(qs, i) | (((qh >> (3 * i)) & 7) << 8), qh & 0x8000)
    return Unpacked(codes, 9, (half(u, "d") * (((qh >> 11) & 14) | 1) * 0.125,), ())


@triton.jit
def iq1_m(u: Unit) -> Unpacked:
    (qs,) = words(u, "qs", 1, u.index)
    qh = short(u, "qh", u.index)
    codes = []
    for i in tl.static_range(4):
        codes += nudged(u, byte_of(qs, i) | (((qh >> (4 * i)) & 7) << 8), qh & (8 << (4 * i)))
    low, high = words(u, "scales", 2)
    # d is scattered over the top nibbles of four shorts.
    d = as_half(((low >> 12) & 0xF) | ((low >> 24) & 0xF0) | ((high >> 4) & 0xF00) | ((high >> 16) & 0xF000)) * 0.125
    s = tl.where(u.index < 4, low, high) >> (u.index // 2 % 2 * 16 + u.index % 2 * 6)
    return Unpacked(codes, 9, (d * (((s << 1) & 14) | 1), d * (((s >> 2) & 14) | 1)), ())


@triton.jit
def with_signs(magnitudes: tl.tuple, signs: tl.tensor) -> tl.tuple:
    """Negates those of eight bytes whose bit is set. No magnitude is zero, so adding one never carries."""
    low, high = spread(signs, 0, 0), spread(signs, 1, 0)
    return (magnitudes[0] ^ (low * 255)) + low, (magnitudes[1] ^ (high * 255)) + high


@triton.jit
def with_parity(signs: tl.tensor) -> tl.tensor:
    """Completes a run of signs. Seven signs are stored, and the eighth makes the number of negatives even."""
    folded = (signs & 15) ^ ((signs >> 4) & 7)
    return (signs & 127) | (((0x6996 << 7) >> folded) & 128)  # Bit n of 0x6996 is the parity of n.


@triton.jit
def odd_scale(d: tl.tensor, nibble: tl.tensor) -> tl.tensor:
    return d * (((nibble << 1) & 30) | 1)


@triton.jit
def iq2_xxs(u: Unit) -> Unpacked:
    qs, rest = words(u, "qs", 2, u.index)
    codes = []
    for i in tl.static_range(4):
        codes += with_signs(entry_of_eight(u, byte_of(qs, i)), with_parity(rest >> (7 * i)))
    return Unpacked(codes, 0, (odd_scale(half(u, "d") * 0.125, rest >> 28),), ())


@triton.jit
def iq2_xs(u: Unit) -> Unpacked:
    qs = words(u, "qs", 2, u.index)
    codes = []
    for i in tl.static_range(4):
        entry = qs[i // 2] >> (i % 2 * 16)
        codes += with_signs(entry_of_eight(u, entry & 511), with_parity(entry >> 9))
    d, s = half(u, "d") * 0.125, byte(u, "scales", u.index)
    return Unpacked(codes, 0, (odd_scale(d, s), odd_scale(d, s >> 4)), ())


@triton.jit
def iq2_s(u: Unit) -> Unpacked:
    (qs,) = words(u, "qs", 1, u.index)
    (signs,) = words(u, "signs", 1, u.index)
    qh = byte(u, "qh", u.index)
    codes = []
    for i in tl.static_range(4):
        codes += with_signs(entry_of_eight(u, byte_of(qs, i) | (((qh >> (2 * i)) & 3) << 8)), signs >> (8 * i))
    d, s = half(u, "d") * 0.125, byte(u, "scales", u.index)
    return Unpacked(codes, 0, (odd_scale(d, s), odd_scale(d, s >> 4)), ())


@triton.jit
def iq3_xxs(u: Unit) -> Unpacked:
    qs = words(u, "qs", 2, u.index)
    (rest,) = words(u, "signs", 1, u.index)
    codes = []
    for i in tl.static_range(4):
        pair = qs[i // 2] >> (i % 2 * 16)
        magnitudes = entry_of_four(u, pair & 255), entry_of_four(u, (pair >> 8) & 255)
        codes += with_signs(magnitudes, with_parity(rest >> (7 * i)))
    return Unpacked(codes, 0, (odd_scale(half(u, "d") * 0.25, rest >> 28),), ())


@triton.jit
def iq3_s(u: Unit) -> Unpacked:
    qs = words(u, "qs", 2, u.index)
    (signs,) = words(u, "signs", 1, u.index)
    qh = byte(u, "qh", u.index)
    entries = [entry_of_four(u, byte_of(qs[i // 4], i % 4) | (((qh >> i) & 1) << 8)) for i in (0, 1, 2, 3, 4, 5, 6, 7)]
    codes = []
    for i in tl.static_range(4):
        codes += with_signs((entries[2 * i], entries[2 * i + 1]), signs >> (8 * i))
    return Unpacked(codes, 0, (odd_scale(half(u, "d"), byte(u, "scales", u.index // 2) >> (u.index % 2 * 4)),), ())


@triton.jit
def iq4_nl(u: Unit) -> Unpacked:
    return Unpacked(look_up_nibbles(u, words(u, "qs", 4)), 0, (half(u, "d"),), ())


@triton.jit
def iq4_xs(u: Unit) -> Unpacked:
    head, low = words(u, "d", 2)
    s = ((low >> (4 * u.index)) & 15) | ((head >> (12 + 2 * u.index)) & 48)
    return Unpacked(look_up_nibbles(u, words(u, "qs", 4, u.index)), 0, (as_half(head) * (s - 32),), ())


@triton.jit
def trits(packed: tl.tensor, place: tl.tensor) -> tl.tensor:
    """The ternary digit at `place` of each byte.

    A byte is a base-3 fraction: multiplying by three brings its next digit to the top.
    """
    power = tl.where(place == 4, 81, byte_of(0x1B090301, place & 3))
    even, odd = (packed & 0x00FF00FF) * power, ((packed >> 8) & 0x00FF00FF) * power
    return ((((even & 0x00FF00FF) * 3) >> 8) & 0x00030003) | (((odd & 0x00FF00FF) * 3) & 0x03000300)


@triton.jit
def tq1_0(u: Unit) -> Unpacked:
    """Unpacks TQ1_0.

    Five units share 32 bytes, five half units share the next 16, and the last half unit is in `qh`.
    """
    early, last = u.index < 5, u.index == 7
    place = tl.where(early, u.index, 2 * u.index - 10)
    codes = [trits(word, place) for word in words(u, "qs", 4, tl.where(early, 0, 2))]
    second = words(u, "qs", 4, tl.where(early, 1, 2))
    (qh,) = words(u, "qh", 1)
    for i in tl.static_range(4):
        codes += [trits(tl.where(last, qh, second[i]), tl.where(last, i, tl.where(early, place, place + 1)))]
    return Unpacked(codes, 1, (half(u, "d"),), ())


@triton.jit
def tq2_0(u: Unit) -> Unpacked:
    return Unpacked(two_bits(u, "qs"), 1, (half(u, "d"),), ())


@triton.jit
def mxfp4(u: Unit) -> Unpacked:
    e = byte(u, "e")  # The scale is 2 ** (e - 128), which is subnormal for the lowest two.
    scale = tl.where(e < 2, (e + 1) << 21, (e - 1) << 23).to(tl.float32, bitcast=True)
    return Unpacked(look_up_nibbles(u, words(u, "qs", 4)), 0, (scale,), ())


@triton.jit
def halved_e4m3(bits: tl.tensor) -> tl.tensor:
    """Decodes an NVFP4 scale.

    Unsigned E4M3 is a float16 moved down 7 bits, with its bias 8 lower. ggml reads NaN as 0.
    """
    return as_half(tl.where(bits == 127, 0, bits & 127) << 7) * 128.0


@triton.jit
def nvfp4(u: Unit) -> Unpacked:
    qs, d = words(u, "qs", 4, u.index), short(u, "d", u.index)
    codes = look_up_nibbles(u, qs[:2]) + look_up_nibbles(u, qs[2:])
    return Unpacked(codes, 0, (halved_e4m3(d & 255), halved_e4m3(d >> 8)), ())


q8_1 = q8_0
