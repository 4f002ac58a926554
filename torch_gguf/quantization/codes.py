"""Rounding and packing apart from fitting: new codes for blocks whose scales stay as an encoder chose them."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torch_gguf.backends.decoders import UNPACKERS, Block, join, split, table_on
from torch_gguf.formats import Format, PlainType

_SIGN_RUN = 8
_SIGN_SHIFT = 16  # A signed grid's symbol is its codeword's index, with the value's own sign in this bit.


class Rounder(Protocol):
    run: int  # how many neighbouring values are rounded together

    def __call__(self, steps: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest codes to `[run, rows]` values in units of their scale, and a symbol for each to pack.

        `costs` is `[run]`, and weighs each value's squared error.
        """


class _Integers(NamedTuple):
    lowest: int
    highest: int
    run: int = 1

    def __call__(self, steps: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
        codes = steps.round_().clamp_(self.lowest, self.highest)
        return codes, codes


class _Levels:
    """Uneven levels. The symbol is the level's place in the codebook."""

    run = 1

    def __init__(self, table: Tensor) -> None:
        self.levels = table.flatten().float()
        rising, self.places = self.levels.sort(stable=True)
        self.bounds = (rising[1:] + rising[:-1]) / 2

    def __call__(self, steps: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
        places = self.places.take(torch.bucketize(steps, self.bounds))
        return self.levels.take(places), places


class _Grid:
    """Codewords of four or eight values. Each value's symbol is its codeword's index."""

    def __init__(self, table: Tensor) -> None:
        self.words, self.run = table.float(), table.shape[1]
        self.terms = torch.cat([self.words.square(), -2 * self.words], 1).T

    def __call__(self, steps: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
        weights = (costs / costs.max()).expand(steps.shape[1], -1)
        index = (torch.cat([weights, weights * steps.T], 1) @ self.terms).min(1).indices
        return self.words[index].T, index.expand_as(steps)


class _SignedGrid:
    """Codewords of magnitudes, with a sign for each value. Some formats need an even number of minus signs in eight."""

    def __init__(self, table: Tensor, even: bool) -> None:
        self.grid, self.even = _Grid(table), even
        self.run = _SIGN_RUN if even else self.grid.run

    def __call__(self, steps: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
        negative = (steps < 0).long()
        if self.even:
            cheapest = (steps.abs() * costs[:, None]).min(0, keepdim=True).indices
            negative ^= torch.zeros_like(negative).scatter_(0, cheapest, negative.sum(0, keepdim=True) & 1)
        signs = 1 - 2 * negative
        parts = map(self.grid, (steps * signs).split(self.grid.run), costs.split(self.grid.run))
        magnitudes, index = map(torch.cat, zip(*parts, strict=True))
        return magnitudes * signs, index | (negative << _SIGN_SHIFT)


def _merged(values: Tensor, width: int, run: int = 1, lowest: int = 0) -> Tensor:
    """Packs `width` bits of each value, from its bit `lowest`, into bytes. It undoes the decoders' `split`."""
    fields = ((values >> lowest) & ((1 << width) - 1)).unflatten(-1, (-1, 8 // width, run))
    return join(fields.mT, width, 8 // width).flatten(-3)


def _five_bits(b: Block, q: Tensor) -> dict[str, Tensor]:
    return {"qs": _merged(q, 4, 16), "qh": _merged(q, 1, lowest=4)}


def _signs(q: Tensor) -> Tensor:
    return _merged(q, 1, lowest=_SIGN_SHIFT)


def _signs_under_scale(old: Tensor, q: Tensor) -> Tensor:
    """Words of four runs of seven signs, below the four bits of scale that the `old` words have."""
    return join(_signs(q) & 127, 7, 4) | (old >> 28 << 28)


def _iq2_xxs(b: Block, q: Tensor) -> dict[str, Tensor]:
    words = join(q[..., ::8] & 255, 8, 4), _signs_under_scale(join(b["qs"], 8, 4)[..., 1::2], q)
    return {"qs": split(torch.stack(words, -1).flatten(-2), 8, 4)}


def _iq1_s(b: Block, q: Tensor) -> dict[str, Tensor]:
    words = join(q[..., ::8] >> 8, 3, 4) | (join(b["qh"], 8, 2) >> 12 << 12)
    return {"qs": q[..., ::8], "qh": split(words, 8, 2)}


def _tq1_0(b: Block, q: Tensor) -> dict[str, Tensor]:
    def fraction(digits: Tensor, count: int) -> Tensor:  # in base 3, rounded up so that its digits survive
        number = sum((run + 1) * 3 ** (4 - place) for place, run in enumerate(digits.chunk(count, -1)))
        return torch.as_tensor(number * 256 + 242) // 243

    wide, narrow, last = q.split([160, 80, 16], -1)
    return {"qs": torch.cat([fraction(wide, 5), fraction(narrow, 5)], -1), "qh": fraction(last, 4)}


class _Coding(NamedTuple):
    rounder: Callable[[Tensor], Rounder]  # given the format's codebook
    fields: Callable[[Block, Tensor], dict[str, Tensor]]  # the bytes that hold a block's symbols


def _integers(lowest: int, highest: int) -> Callable[[Tensor], Rounder]:
    return lambda _: _Integers(lowest, highest)  # type: ignore[return-value]


def _nibbles(b: Block, q: Tensor) -> dict[str, Tensor]:
    return {"qs": _merged(q, 4, 16)}


_EVEN, _FREE = (functools.partial(_SignedGrid, even=even) for even in (True, False))
_CODINGS = {
    "Q1_0": _Coding(lambda _: _Levels(_.new_tensor([-1, 1])), lambda b, q: {"qs": _merged(q, 1)}),
    "Q2_0": _Coding(_integers(-1, 2), lambda b, q: {"qs": _merged(q + 1, 2)}),
    "Q4_0": _Coding(_integers(-8, 7), lambda b, q: _nibbles(b, q + 8)),
    "Q4_1": _Coding(_integers(0, 15), _nibbles),
    "Q5_0": _Coding(_integers(-16, 15), lambda b, q: _five_bits(b, q + 16)),
    "Q5_1": _Coding(_integers(0, 31), _five_bits),
    "Q8_0": _Coding(_integers(-127, 127), lambda b, q: {"qs": q}),  # other programs' kernels negate codes
    "Q2_K": _Coding(_integers(0, 3), lambda b, q: {"qs": _merged(q, 2, 32)}),
    "Q3_K": _Coding(_integers(-4, 3), lambda b, q: {"qs": _merged(q + 4, 2, 32), "hmask": _merged(q + 4, 1, 32, 2)}),
    "Q4_K": _Coding(_integers(0, 15), lambda b, q: {"qs": _merged(q, 4, 32)}),
    "Q5_K": _Coding(_integers(0, 31), lambda b, q: {"qs": _merged(q, 4, 32), "qh": _merged(q, 1, 32, 4)}),
    "Q6_K": _Coding(_integers(-32, 31), lambda b, q: {"ql": _merged(q + 32, 4, 64), "qh": _merged(q + 32, 2, 32, 4)}),
    "TQ1_0": _Coding(_integers(-1, 1), _tq1_0),
    "TQ2_0": _Coding(_integers(-1, 1), lambda b, q: {"qs": _merged(q + 1, 2, 32)}),
    "IQ4_NL": _Coding(_Levels, _nibbles),
    "IQ4_XS": _Coding(_Levels, _nibbles),
    "MXFP4": _Coding(_Levels, _nibbles),
    "NVFP4": _Coding(_Levels, lambda b, q: {"qs": _merged(q, 4, 8)}),
    "IQ1_S": _Coding(lambda table: _Grid(8 * table), _iq1_s),
    "IQ1_M": _Coding(
        lambda table: _Grid(8 * table),
        lambda b, q: {"qs": q[..., ::8], "qh": _merged(q[..., ::8], 4, lowest=8) | (b["qh"] & 0x88)},
    ),
    "IQ2_XXS": _Coding(_EVEN, _iq2_xxs),
    "IQ2_XS": _Coding(_EVEN, lambda b, q: {"qs": split((q[..., ::8] & 511) | (_signs(q) << 9), 8, 2)}),
    "IQ2_S": _Coding(_FREE, lambda b, q: {"qs": q[..., ::8], "qh": _merged(q[..., ::8], 2, 1, 8), "signs": _signs(q)}),
    "IQ3_XXS": _Coding(
        _EVEN, lambda b, q: {"qs": q[..., ::4], "signs": split(_signs_under_scale(join(b["signs"], 8, 4), q), 8, 4)}
    ),
    "IQ3_S": _Coding(_FREE, lambda b, q: {"qs": q[..., ::4], "qh": _merged(q[..., ::4], 1, 1, 8), "signs": _signs(q)}),
}


def can_recode(format: Format | PlainType) -> bool:
    """Whether blocks can take new codes under their scales. Q8_1 and Q8_K cannot, since they hold sums of those."""
    return format.name in _CODINGS


def rounder_for(format: Format, device: torch.device) -> Rounder:
    table = table_on(device, format)
    return _CODINGS[format.name].rounder(torch.empty(0, device=device) if table is None else table)


def _fields(blocks: Tensor, format: Format) -> Block:
    return Block(blocks.unflatten(-1, (-1, format.block_bytes)), format, table_on(blocks.device, format))


def scales_and_offsets(blocks: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Unpacks each weight's scale and offset from `[rows, row_bytes]`. Its value is `scale * code - offset`."""
    codes, scales, offsets = UNPACKERS[format.name](_fields(blocks, format))
    scales, offsets = (
        each.repeat_interleave(format.block_size // each.shape[-1], -1)
        for each in (scales, torch.zeros_like(scales) if offsets is None else offsets)
    )
    if format.name.startswith("IQ1"):  # Their codes are multiples of eight, plus or minus one. That one stays.
        offsets = scales * torch.where(codes & 7 == 1, -1, 1)
    return scales.flatten(1), offsets.flatten(1)


def set_symbols(blocks: Tensor, format: Format, symbols: Tensor) -> None:
    """Packs a rounder's symbols `[rows, columns]` into `blocks`, in place."""
    block, symbols = _fields(blocks, format), symbols.int().unflatten(-1, (-1, format.block_size))
    for name, values in _CODINGS[format.name].fields(block, symbols).items():
        block.data[..., format.fields[name]] = values & 255
