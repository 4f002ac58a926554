"""The matmul for a few tokens, which runs at the speed of memory.

A thread keeps one unit of each token in registers, and multiplies the same unit of several rows by it. For a small
batch, `warp_mma` replaces that inner loop.
"""

import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends import Layer
from torch_gguf.backends.shapes import check_layers
from torch_gguf.backends.triton import warp_mma
from torch_gguf.backends.triton.card import Card, card_of
from torch_gguf.backends.triton.fields import as_half, load
from torch_gguf.backends.triton.floats import INTERPRETED, activate, narrow
from torch_gguf.backends.triton.integers import dot_rounded, round_unit
from torch_gguf.backends.triton.launch import Launch, allocator, cdiv
from torch_gguf.backends.triton.overlap import prefetch, wait_for_inputs
from torch_gguf.backends.triton.stacks import stacked, unstacked
from torch_gguf.backends.triton.unpack import Unpacked
from torch_gguf.backends.triton.unpacker import (
    UNIT,
    code_as_float,
    item_of,
    row_bytes,
    table_on,
    unpack_units,
    unpacker_for,
)

MOST_IN_THREAD = tl.constexpr(4)  # tokens. More take another pass over the weights, or the tensor cores.
LEAST_FOR_MMA = 3  # tokens. On an H200, `warp_mma` takes about as long as two passes.


@triton.jit
def load_unit(x: tl.tensor) -> tl.tuple:
    """The 32 values at each pointer, as float32: a stack of the even ones, and one of the odd ones."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    loaded = []
    for offset in tl.static_range(0, 4 * DTYPE.primitive_bitwidth, 16):
        loaded += load(x, 16, True, offset)
    if DTYPE == tl.float32:
        even, odd = tl.split(stacked(loaded, 5).to(tl.float32, bitcast=True))
    elif DTYPE == tl.bfloat16:
        pairs = stacked(loaded, 4)
        even, odd = (pairs << 16).to(tl.float32, bitcast=True), (pairs & -65536).to(tl.float32, bitcast=True)
    else:
        pairs = stacked(loaded, 4)
        even, odd = as_half(pairs), as_half(pairs >> 16)
    return even, odd


@triton.jit
def dot_unit(w: Unpacked, x: tl.tuple, SCALES: tl.constexpr) -> tl.tensor:
    SIZE: tl.constexpr = 32 // SCALES
    result = 0.0
    for group in tl.static_range(SCALES):
        product, total = code_as_float(w.codes[group * SIZE // 4], 0, w.zero) * x[group * SIZE], x[group * SIZE]
        for i in tl.static_range(group * SIZE + 1, group * SIZE + SIZE):
            product += code_as_float(w.codes[i // 4], i % 4, w.zero) * x[i]
            total += x[i]
        result += w.scales[group] * product
        if len(w.offsets) > 0:
            result -= w.offsets[group] * total
    return result


@triton.jit
def dot_rows(
    x: tl.tensor,
    starts: tl.tuple,
    tables: tl.tuple,
    UNPACKERS: tl.constexpr,
    FIRST: tl.constexpr,  # the place of the first matrix among the tables and unpackers
    ROUNDS: tl.constexpr,
    ROW_UNITS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
) -> tl.tuple:
    """The products of the tokens with the `ROWS` rows from each matrix's start.

    They come in parts, each with its tokens, its rows, and their float32 sums for each matrix.
    """
    MATRICES: tl.constexpr = len(starts)
    totals = [tl.zeros((ROWS, UNITS), tl.float32)] * (TOKENS * MATRICES)
    for first_unit in range(0, ROW_UNITS, UNITS):
        unit = first_unit + tl.arange(0, UNITS)[None, :]
        inside = unit < ROW_UNITS
        unit = tl.minimum(unit, ROW_UNITS - 1)
        weights = []
        for i in tl.static_range(MATRICES):
            row = starts[i] + tl.arange(0, ROWS)[:, None] * row_bytes(item_of(UNPACKERS, FIRST + i), ROW_UNITS)
            weights += [unpack_units(row, unit, tables[FIRST + i], item_of(UNPACKERS, FIRST + i))]
        updated = []
        for token in tl.static_range(TOKENS):
            even, odd = load_unit(x + (token * ROW_UNITS + unit) * 32)
            factors = round_unit(even, odd) if ROUNDS else unstacked(tl.join(even, odd), 5)
            for i in tl.static_range(MATRICES):
                w = Unpacked(*weights[i])  # In Triton 3.6, a tuple in a list loses the names of its fields.
                part = dot_rounded(w, factors, len(w.scales)) if ROUNDS else dot_unit(w, factors, len(w.scales))
                part = part if ROW_UNITS % UNITS == 0 else tl.where(inside, part, 0.0)
                updated += [totals[token * MATRICES + i] + part]
        totals = updated
    sums, parts = [tl.sum(total, 1) for total in totals], []
    for token in tl.static_range(TOKENS):
        parts += [(token, tl.arange(0, ROWS), sums[token * MATRICES : (token + 1) * MATRICES])]
    return parts


@triton.jit
def start_of(tile: tl.tensor, SIZE: tl.constexpr, length: tl.tensor) -> tl.tensor:
    """Returns a tile's start. The last tile steps back and repeats some work, which spares every load a mask."""
    return tl.maximum(tl.minimum(tile * SIZE, length - SIZE), 0).to(tl.int64)


@triton.jit
def pick(items: tl.tuple, tiles: tl.tuple, FIRST: tl.constexpr, END: tl.constexpr) -> tl.tensor:
    """The item, from `FIRST` to `END`, of the last matrix whose tiles have begun."""
    item = items[FIRST]
    for i in tl.static_range(FIRST + 1, END):
        item = tl.where(tiles[i] >= 0, items[i], item)
    return item


@triton.jit(do_not_specialize=["experts", "tokens"])
def gemv_kernel(
    x: tl.tensor,
    ids: tl.tensor,
    blocks: tl.tuple,
    tables: tl.tuple,
    biases: tl.tuple,
    outs: tl.tuple,
    rows: tl.tuple,
    experts: tl.tensor,
    tokens: tl.tensor,
    UNPACKERS: tl.constexpr,
    RUN_ENDS: tl.constexpr,  # for each output that starts a run of like ones, where that ends; otherwise 0
    ACTIVATION: tl.constexpr,
    ROUNDS: tl.constexpr,  # whether activations are rounded to int16
    SLOTS_PER_INPUT: tl.constexpr,
    ROW_UNITS: tl.constexpr,  # A constant row length turns each row's address into an immediate.
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    passes = tl.cdiv(tokens, TOKENS)  # Neighbours in the grid share their weights, through L2.
    first_token = start_of(tl.program_id(0) % passes, TOKENS, tokens)
    x += first_token // SLOTS_PER_INPUT * (ROW_UNITS * 32)
    expert = 0
    if ids is not None:
        wait_for_inputs()
        expert = tl.load(ids + first_token)
        known = (expert >= 0) & (expert < experts)
        tl.device_assert(known, "expert index out of range")
        expert = tl.where(known, expert, 0)

    # The outputs' tiles follow each other in the grid. With an activation, a tile has rows of two matrices.
    MATRICES: tl.constexpr = 1 if ACTIVATION is None else 2
    tiles = [tl.program_id(0) // passes]  # this program's, counted from the first of each output
    for i in tl.static_range(len(outs)):
        tiles += [tiles[i] - tl.cdiv(rows[i], ROWS)]
    for i in tl.static_range(len(outs)):
        if item_of(RUN_ENDS, i):  # noqa: SIM102, since only the first is known at compile time
            if (tiles[i] >= 0) & (tiles[item_of(RUN_ENDS, i)] < 0):
                tile, height = pick(tiles, tiles, i, item_of(RUN_ENDS, i)), pick(rows, tiles, i, item_of(RUN_ENDS, i))
                first_row, starts = start_of(tile, ROWS, height), []
                for j in tl.static_range(MATRICES):
                    skipped = (expert * height + first_row) * row_bytes(item_of(UNPACKERS, i + j), ROW_UNITS)
                    starts += [pick(blocks, tiles, i + j, item_of(RUN_ENDS, i)) + skipped]
                    prefetch(starts[j], ROWS * row_bytes(item_of(UNPACKERS, i + j), ROW_UNITS))
                wait_for_inputs()
                if TOKENS > MOST_IN_THREAD:
                    left = tokens - first_token.to(tl.int32)
                    parts = warp_mma.dot_rows(x, left, starts, tables, UNPACKERS, i, ROW_UNITS, TOKENS, ROWS, UNITS)
                else:
                    parts = dot_rows(x, starts, tables, UNPACKERS, i, ROUNDS, ROW_UNITS, TOKENS, ROWS, UNITS)

                out = pick(outs, tiles, i, item_of(RUN_ENDS, i))
                for part in tl.static_range(len(parts)):
                    token, row = first_token + parts[part][0], first_row + parts[part][1]
                    results = []
                    for j in tl.static_range(MATRICES):
                        total = parts[part][2][j]
                        if biases[i + j] is not None:
                            total += tl.load(pick(biases, tiles, i + j, item_of(RUN_ENDS, i)) + row).to(tl.float32)
                        results += [narrow(total, x.dtype.element_ty)]
                    result = results[0]
                    if ACTIVATION is not None:
                        opened = activate(result.to(tl.float32), ACTIVATION)
                        result = narrow(opened * results[1].to(tl.float32), result.dtype)
                    # Another place in a tile sums in another order, so what is repeated may differ in its last bit.
                    is_new = (token >= tl.program_id(0) % passes * TOKENS) & (token < tokens)
                    tl.store(out + token * height + row, result, row >= tl.where(is_new, tile * ROWS, height))


def run_ends(kinds: Sequence[Hashable]) -> tuple[int, ...]:
    """Computes `RUN_ENDS`. Like matrices share one copy of the loop, which takes a second to compile."""
    ends: list[int] = []
    for _, run in itertools.groupby(kinds):
        length = len(list(run))
        ends += [len(ends) + length] + [0] * (length - 1)
    return tuple(ends)


def units_at_once(row_units: int) -> int:
    """How many threads share a row: the most that leave at most an eighth of them idle on the way along it."""
    return next((n for n in (128, 64, 32, 16) if 8 * (-row_units % n) <= cdiv(row_units, n) * n), 8)


class Tile(NamedTuple):
    tokens: int
    rows: int  # of each matrix
    units: int  # of a row, at a time
    threads: int


def suits_mma(card: Card, x: Tensor, rows: int) -> bool:
    """Whether `warp_mma` can multiply `x` by a matrix of so many rows. The interpreter runs no assembly."""
    has_mma = card.has_tensor_cores(x.dtype) and not (card.is_amd or INTERPRETED)
    return has_mma and x.itemsize == 2 and x.shape[:-1].numel() >= LEAST_FOR_MMA and rows >= warp_mma.TILE_ROWS.value


def choose_tile(card: Card, x: Tensor, layers: Sequence[Layer], is_gated: bool, is_routed: bool) -> Tile:
    """The sizes that were fastest on an H200. Each other tile is another kernel to compile."""
    tokens, rows = x.shape[:-1].numel(), min(blocks.shape[-2] for blocks, _, _ in layers)
    if not is_routed and suits_mma(card, x, rows):
        return Tile(8 if tokens <= 8 else 16, warp_mma.TILE_ROWS.value, units=32, threads=256)
    most = MOST_IN_THREAD.value
    at_once = most if not is_routed and tokens >= most and not card.has_tensor_cores(x.dtype) else 1
    units = units_at_once(x.shape[-1] // UNIT)
    threads = max(units, card.lanes)
    # More rows share the work on a token's values, but leave fewer warps to hide the wait for memory.
    is_heavy = all(format.bits_per_weight > 6 for _, _, format in layers)
    would_spill = card.is_rdna and at_once > 1
    rows_per_thread = (2 if is_heavy or would_spill else 4) // (2 if is_gated else 1)  # of each matrix
    return Tile(at_once, min(rows_per_thread * threads // units, 1 << (rows.bit_length() - 1)), units, threads)


class Plan:
    """Multiplies inputs like `x` by the blocks of each layer, in one launch.

    With `ids`, each slot is a matmul of one token with the matrix of its expert. With an activation there are two
    layers, and the one result is `activation(first) * second`.
    """

    def __init__(
        self, x: Tensor, layers: Sequence[Layer], ids: Tensor | None, fast: bool, activation: str | None = None
    ) -> None:
        blocks, biases, formats = zip(*layers, strict=True)
        if ids is None:
            check_layers(x, layers, is_gated=activation is not None)
        card, row_units, inputs = card_of(x.device), x.shape[-1] // UNIT, x.shape[:-1].numel()
        tokens = inputs if ids is None else ids.numel()
        rows = tuple(matrix.shape[-2] for matrix in blocks)
        tile = choose_tile(card, x, layers, activation is not None, ids is not None)
        passes = cdiv(tokens, tile.tokens)
        widths = rows[:1] if activation else rows
        leading = x.shape[:-1] if ids is None else ids.shape
        self._new_outs = [allocator((*leading, width), x.dtype, x.device) for width in widths]
        self._tables = tuple(table_on(x.device, format) for format in formats)

        unpackers = tuple(unpacker_for(matrix, format, as_ptx=True) for matrix, _, format in layers)
        # A square matrix is an attention's output. With two more of no rows, it takes the kernel of Q, K and V.
        self._copies = copies = 3 if rows == (x.shape[-1],) and ids is None else 1
        rows, unpackers, self._tables = rows + (0,) * (copies - 1), unpackers * copies, self._tables * copies
        kinds = [(unpacker, bias is None) for unpacker, bias in zip(unpackers, biases * copies, strict=True)]
        self._launch = Launch(
            gemv_kernel,
            (sum(cdiv(width, tile.rows) for width in widths) * passes,),
            x.device,
            *(rows, len(blocks[0]), tokens, unpackers, run_ends(kinds[:1] if activation else kinds)),
            *(activation, fast and not card.is_amd, tokens // inputs, row_units, *tile[:3]),
            num_warps=tile.threads // card.lanes,
            num_stages=1,
            # Given no limit, ptxas fits more programs, but for that it makes the largest kernels spill a few.
            maxnreg=None if tile.tokens == 1 and tile.units >= card.lanes else 255,
            debug=ids is not None,
            overlaps=True,
        )

    def __call__(
        self, x: Tensor, blocks: tuple[Tensor, ...], biases: tuple[Tensor | None, ...], ids: Tensor | None
    ) -> tuple[Tensor, ...]:
        outs, copies = tuple(map(operator.call, self._new_outs)), self._copies
        self._launch(x, ids, blocks * copies, self._tables, biases * copies, outs * copies)
        return outs
