"""One unpacker in torch per block format.

Every format decodes to `scale * code - offset`. The unpackers use only elementwise operations on integers of at most 32
bits and float32, so Inductor can fuse them on any device, and no rounding differs from that of ggml's C code.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_gguf.formats import Format, codebook


class Unpacked(NamedTuple):
    codes: Tensor  # [..., block_size] integers
    scales: Tensor  # [..., groups] float32, each for an equal run of codes
    offsets: Tensor | None = None  # like scales


class Block:
    """The named fields of blocks `[..., block_bytes]`."""

    def __init__(self, data: Tensor, format: Format, table: Tensor | None) -> None:
        self.data, self.fields, self.table = data, format.fields, table

    def __getitem__(self, field: str) -> Tensor:
        return self.data[..., self.fields[field]].int()

    def half(self, field: str) -> Tensor:
        return as_half(join(self[field], 8, 2))

    def look_up(self, index: Tensor) -> Tensor:
        assert self.table is not None
        return self.table[index].flatten(-2)


def split(values: Tensor, width: int, count: int, run: int = 1) -> Tensor:
    """Cuts each value into `count` fields of `width` bits, lowest first.

    A run of values yields all its first fields, then all its second ones, and so on.
    """
    shifts = torch.arange(count, dtype=torch.int32, device=values.device)[:, None] * width
    return ((values.unflatten(-1, (-1, 1, run)) >> shifts) & ((1 << width) - 1)).flatten(-3)


def join(values: Tensor, width: int, count: int) -> Tensor:
    """Joins every `count` values of `width` bits into one, lowest first."""
    joined = values[..., ::count]
    for place in range(1, count):
        joined = joined | (values[..., place::count] << (place * width))
    return joined


def signed(values: Tensor) -> Tensor:
    return (values ^ 128) - 128


def as_half(bits: Tensor) -> Tensor:
    return bits.to(torch.int16).view(torch.float16).float()


def q1_0(b: Block) -> Unpacked:
    return Unpacked(2 * split(b["qs"], 1, 8) - 1, b.half("d"))


def q2_0(b: Block) -> Unpacked:
    return Unpacked(split(b["qs"], 2, 4) - 1, b.half("d"))


def q4_0(b: Block) -> Unpacked:
    return Unpacked(split(b["qs"], 4, 2, run=16) - 8, b.half("d"))


def q4_1(b: Block) -> Unpacked:
    return Unpacked(split(b["qs"], 4, 2, run=16), b.half("d"), -b.half("m"))


def five_bits(b: Block) -> Tensor:
    return split(b["qs"], 4, 2, run=16) | (split(b["qh"], 1, 8) << 4)


def q5_0(b: Block) -> Unpacked:
    return Unpacked(five_bits(b) - 16, b.half("d"))


def q5_1(b: Block) -> Unpacked:
    return Unpacked(five_bits(b), b.half("d"), -b.half("m"))


def q8_0(b: Block) -> Unpacked:
    return Unpacked(signed(b["qs"]), b.half("d"))


def q2_k(b: Block) -> Unpacked:
    scales = b["scales"]
    return Unpacked(split(b["qs"], 2, 4, run=32), b.half("d") * (scales & 15), b.half("dmin") * (scales >> 4))


def q3_k(b: Block) -> Unpacked:
    codes = split(b["qs"], 2, 4, run=32) | (split(b["hmask"], 1, 8, run=32) << 2)
    scales = split(b["scales"][..., :8], 4, 2, run=8) | (split(b["scales"][..., 8:], 2, 4, run=4) << 4)
    return Unpacked(codes - 4, b.half("d") * (scales - 32))


def six_bit_scales(b: Block) -> tuple[Tensor, Tensor]:
    """Unpacks the 6-bit scales and minima of Q4_K and Q5_K.

    Four scales and four minima fill six bits of a byte each; the spare bits top up the other four's nibbles.
    """
    scales, minima, nibbles = b["scales"].split(4, -1)
    scales = torch.cat([scales & 63, (nibbles & 15) | ((scales >> 6) << 4)], -1)
    minima = torch.cat([minima & 63, (nibbles >> 4) | ((minima >> 6) << 4)], -1)
    return b.half("d") * scales, b.half("dmin") * minima


def q4_k(b: Block) -> Unpacked:
    return Unpacked(split(b["qs"], 4, 2, run=32), *six_bit_scales(b))


def q5_k(b: Block) -> Unpacked:
    return Unpacked(split(b["qs"], 4, 2, run=32) | (split(b["qh"], 1, 8, run=32) << 4), *six_bit_scales(b))


def q6_k(b: Block) -> Unpacked:
    codes = split(b["ql"], 4, 2, run=64) | (split(b["qh"], 2, 4, run=32) << 4)
    return Unpacked(codes - 32, b.half("d") * signed(b["scales"]))


def q8_k(b: Block) -> Unpacked:
    return Unpacked(signed(b["qs"]), join(b["d"], 8, 4).view(torch.float32))


def nudged(b: Block, index: Tensor, downward: Tensor) -> Tensor:
    """IQ1's `grid ± 1/8`, in eighths."""
    return (8 * b.look_up(index).unflatten(-1, (downward.shape[-1], -1)) + (1 - 2 * downward)[..., None]).flatten(-2)


def iq1_s(b: Block) -> Unpacked:
    qh = join(b["qh"], 8, 2)
    codes = nudged(b, b["qs"] | (split(qh, 3, 4) << 8), qh >> 15)
    return Unpacked(codes, b.half("d") * (2 * ((qh >> 12) & 7) + 1) / 8)


def iq1_m(b: Block) -> Unpacked:
    qh, scales = split(b["qh"], 4, 2), join(b["scales"], 8, 2)
    d = as_half(join(scales >> 12, 4, 4))
    return Unpacked(nudged(b, b["qs"] | ((qh & 7) << 8), qh >> 3), d * (2 * split(scales, 3, 4) + 1) / 8)


def with_parity(signs: Tensor) -> Tensor:
    """Completes each run of signs. Seven signs are stored, and the eighth makes the number of negatives even."""
    parity = signs ^ (signs >> 4)
    return signs | (((0x6996 >> (parity & 15)) & 1) << 7)


def signed_grid(b: Block, index: Tensor, signs: Tensor, scales: Tensor, step: float) -> Unpacked:
    """IQ2 and IQ3: magnitudes from the codebook, a sign bit per weight, and odd multiples of `step` as scales."""
    return Unpacked(b.look_up(index) * (1 - 2 * split(signs, 1, 8)), b.half("d") * (2 * scales + 1) * step)


def iq2_xxs(b: Block) -> Unpacked:
    words = join(b["qs"], 8, 4)
    index, rest = words[..., ::2], words[..., 1::2]
    return signed_grid(b, split(index, 8, 4), with_parity(split(rest, 7, 4)), (rest >> 28) & 15, 1 / 8)


def iq2_xs(b: Block) -> Unpacked:
    qs = join(b["qs"], 8, 2)
    return signed_grid(b, qs & 511, with_parity(qs >> 9), split(b["scales"], 4, 2), 1 / 8)


def iq2_s(b: Block) -> Unpacked:
    return signed_grid(b, b["qs"] | (split(b["qh"], 2, 4) << 8), b["signs"], split(b["scales"], 4, 2), 1 / 8)


def iq3_xxs(b: Block) -> Unpacked:
    words = join(b["signs"], 8, 4)
    return signed_grid(b, b["qs"], with_parity(split(words, 7, 4)), (words >> 28) & 15, 1 / 4)


def iq3_s(b: Block) -> Unpacked:
    return signed_grid(b, b["qs"] | (split(b["qh"], 1, 8) << 8), b["signs"], split(b["scales"], 4, 2), 1)


def iq4_nl(b: Block) -> Unpacked:
    return Unpacked(b.look_up(split(b["qs"], 4, 2, run=16)), b.half("d"))


def iq4_xs(b: Block) -> Unpacked:
    scales = split(b["scales_l"], 4, 2) | (split(b["scales_h"], 2, 4) << 4)
    return Unpacked(b.look_up(split(b["qs"], 4, 2, run=16)), b.half("d") * (scales - 32))


def trits(values: Tensor, count: int) -> Tensor:
    """Unpacks ternary digits. A byte is a base-3 fraction: multiplying by three brings its next digit to the top."""
    return torch.cat([(((values * 3**place) & 255) * 3) >> 8 for place in range(count)], -1)


def tq1_0(b: Block) -> Unpacked:
    codes = torch.cat([trits(b["qs"][..., :32], 5), trits(b["qs"][..., 32:], 5), trits(b["qh"], 4)], -1)
    return Unpacked(codes - 1, b.half("d"))


def tq2_0(b: Block) -> Unpacked:
    return Unpacked(split(b["qs"], 2, 4, run=32) - 1, b.half("d"))


def mxfp4(b: Block) -> Unpacked:
    e = b["e"]  # The scale is 2 ** (e - 128), which is subnormal for the lowest two.
    scales = torch.where(e < 2, (e + 1) << 21, (e - 1) << 23).view(torch.float32)
    return Unpacked(b.look_up(split(b["qs"], 4, 2, run=16)), scales)


def nvfp4(b: Block) -> Unpacked:
    d = b["d"]  # Unsigned E4M3 is a float16 moved down 7 bits, with its bias 8 lower. ggml reads NaN as 0.
    scales = as_half(torch.where(d == 127, 0, d & 127) << 7) * 128
    return Unpacked(b.look_up(split(b["qs"], 4, 2, run=8)), scales)


UNPACKERS: dict[str, Callable[[Block], Unpacked]] = {
    unpack.__name__.upper(): unpack
    for unpack in (
        *(q1_0, q2_0, q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q3_k, q4_k, q5_k, q6_k, q8_k, tq1_0, tq2_0, mxfp4, nvfp4),
        *(iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s, iq4_nl, iq4_xs),
    )
} | {"Q8_1": q8_0}


@functools.cache
def table_on(device: torch.device, format: Format) -> Tensor | None:
    table = codebook(format)
    with torch.inference_mode(False):  # The cache outlives the caller's mode.
        return None if table is None else torch.tensor(table, dtype=torch.int32, device=device)


def decode(blocks: Tensor, format: Format, table: Tensor | None) -> Tensor:
    """`[..., block_bytes]` to float32 `[..., groups, weights per group]`."""
    codes, scales, offsets = UNPACKERS[format.name](Block(blocks, format, table))
    values = scales[..., None] * codes.unflatten(-1, (scales.shape[-1], -1))
    return values if offsets is None else values - offsets[..., None]
