"""The matmul on tensor cores, forward and backward, for one matrix or a stack of experts.

It computes `W @ X.T`, since Hopper takes only the left operand from registers, and a tile can be narrow in tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends import Layer
from torch_gguf.backends.triton.card import Card, card_of
from torch_gguf.backends.triton.floats import dot, narrow
from torch_gguf.backends.triton.launch import Launch, allocator, cdiv, next_power_of_2
from torch_gguf.backends.triton.slots import sorted_slots
from torch_gguf.backends.triton.unpacker import decode_tile, table_on, unpacker_for

WAVES = 4  # the programs for each multiprocessor, up to which sums are split


@triton.jit
def find_expert(
    tile: tl.tensor, bounds: tl.tensor, experts: tl.tensor, TOKENS: tl.constexpr, EXPERTS: tl.constexpr
) -> tl.tuple:
    """Finds a tile's expert and its range of sorted slots. A tile past the last expert's gets an empty range."""
    each = tl.arange(0, EXPERTS)
    start, end = tl.load(bounds + tl.minimum(each, experts)), tl.load(bounds + tl.minimum(each + 1, experts))
    tiles = tl.cdiv(end - start, TOKENS)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    mine = (within >= 0) & (within < tiles)
    first = tl.sum(tl.where(mine, start + within * TOKENS, 0))
    return tl.sum(tl.where(mine, each, 0)), first, tl.sum(tl.where(mine, end, 0))


@triton.jit(do_not_specialize=["experts", "tokens", "token_tiles", "slots_per_input"])
def gemm_kernel(
    x: tl.tensor,
    blocks: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,  # float32, for each program's share of the sums if they are split
    experts: tl.tensor,
    tokens: tl.tensor,
    token_tiles: tl.tensor,
    slots_per_input: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    row_bytes: tl.tensor,
    UNPACKER: tl.constexpr,
    BACKWARD: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    token_tile = tl.program_id(0) % token_tiles  # Neighbours in the grid share their weights, through L2.
    first_output = (tl.program_id(0) // token_tiles).to(tl.int64) * OUTPUTS
    if order is None:
        token = token_tile.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
        live = token < tokens
        source = tl.minimum(token, tokens - 1)
    else:
        expert, first, end = find_expert(token_tile, bounds, experts, TOKENS, EXPERTS)
        if first >= end:
            return
        blocks += expert.to(tl.int64) * (inputs if BACKWARD else outputs) * row_bytes
        live = first + tl.arange(0, TOKENS) < end
        token = tl.load(order + tl.minimum(first + tl.arange(0, TOKENS), end - 1))
        source = token // slots_per_input

    # Tiles overhang the matrix by repeating its edge; there the input is zero, or the output is not stored.
    output = first_output + tl.arange(0, OUTPUTS)
    if BACKWARD:
        unit = tl.minimum(first_output // 32 + tl.arange(0, OUTPUTS // 32)[None, :], outputs // 32 - 1).to(tl.int32)
    else:
        row = blocks + tl.minimum(output, outputs - 1)[:, None] * row_bytes
    x += source[None, :] * inputs
    share = tl.cdiv(tl.cdiv(inputs, DEPTH), tl.num_programs(1)) * DEPTH
    total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for start in range(tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, inputs), DEPTH):
        step = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)[:, None]
        activations = tl.load(x + step, step < inputs, 0.0)
        if BACKWARD:
            row = blocks + tl.minimum(step, inputs - 1).to(tl.int64) * row_bytes
        else:
            unit = tl.minimum(start // 32 + tl.arange(0, DEPTH // 32)[None, :], inputs // 32 - 1)
        weights = narrow(decode_tile(row, unit, table, UNPACKER), activations.dtype)
        total = dot(weights.trans() if BACKWARD else weights, activations, total, PRECISION)

    if bias is not None:
        biased = tl.where(tl.program_id(1) == 0, outputs, 0)  # Only one share of a sum takes it.
        total += tl.load(bias + output, output < biased, 0.0).to(tl.float32)[:, None]
    at = (tl.program_id(1).to(tl.int64) * tokens + token[None, :]) * outputs + output[:, None]
    inside = live[None, :] & (output < outputs)[:, None]
    if tl.num_programs(1) == 1:
        tl.store(out + at, narrow(total, out.dtype.element_ty), inside)
    else:
        tl.store(parts + at, total, inside)


@triton.jit(do_not_specialize=["splits"])
def sum_splits_kernel(parts: tl.tensor, out: tl.tensor, splits: tl.tensor, size: tl.tensor) -> None:
    """Adds in a fixed order, which atomics would not."""
    index = tl.program_id(0) * 512 + tl.arange(0, 512)
    total = tl.zeros((512,), tl.float32)
    for split in range(splits):
        total += tl.load(parts + split * size + index, index < size)
    tl.store(out + index, narrow(total, out.dtype.element_ty), index < size)


class Tile(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int
    registers: int = 255  # Given no limit, ptxas spills a few to fit one more program.


def choose_tile(card: Card, tokens: int, dtype: torch.dtype, routed: bool, backward: bool) -> Tile:
    """Chooses among two widths in tokens. Each further one would take seconds to compile."""
    width = 64 if backward or tokens > 16 else 16
    if dtype == torch.float32:
        return Tile(min(width, 32), 64, 64, 4, 1)
    if card.is_rdna:
        return Tile(min(width, 32 if routed and backward else 64), 64, 64, 4, 2)
    is_tight = card.architecture == 120 and routed and width == 64 and not backward  # where 128 would spill
    stages = 3 if card.architecture == 90 and width == 64 and not backward else 2  # A third saves an H200 a sixth.
    return Tile(width, 64, 64 if is_tight else 128, 4, stages, registers=168 if width == 16 else 255)


class Plan:
    """Multiplies inputs like `x` by one layer's matrix, or by its transpose if `backward`. With `ids` it is a stack."""

    def __init__(
        self, x: Tensor, layers: Sequence[Layer], ids: Tensor | None, fast: bool = False, backward: bool = False
    ) -> None:
        ((blocks, _, format),) = layers
        card, inputs, experts = card_of(x.device), x.shape[-1], 1 if ids is None else len(blocks)
        outputs = format.columns(blocks.shape[-1]) if backward else blocks.shape[-2]
        leading = x.shape[:-1] if ids is None else ids.shape
        tokens, self._table = leading.numel(), table_on(x.device, format)
        self._new_out = allocator((*leading, outputs), x.dtype, x.device)

        tile = choose_tile(card, cdiv(tokens, experts), x.dtype, ids is not None, backward)
        # With experts, the most that any routing needs, so that the host never has to look.
        token_tiles = cdiv(tokens, tile.tokens) + min(experts, tokens) - 1
        programs = token_tiles * cdiv(outputs, tile.outputs)
        splits = max(1, min(WAVES * card.multiprocessors // programs, inputs // (4 * tile.depth)))
        self._launch = Launch(
            gemm_kernel,
            (programs, splits),
            x.device,
            *(experts, tokens, token_tiles, tokens // (x.numel() // inputs), inputs, outputs, blocks.shape[-1]),
            *(unpacker_for(blocks, format), backward, next_power_of_2(experts)),
            *(tile.tokens, tile.outputs, tile.depth, card.float32_precision),
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.registers,
        )
        size = tokens * outputs
        self._new_parts = allocator((splits, size) if splits > 1 else (1,), torch.float32, x.device)
        self._sum_splits = Launch(sum_splits_kernel, (cdiv(size, 512),), x.device, splits, size) if splits > 1 else None

    def __call__(
        self, x: Tensor, blocks: tuple[Tensor, ...], biases: tuple[Tensor | None, ...], ids: Tensor | None
    ) -> tuple[Tensor, ...]:
        out, routing = self._new_out(), (None, None) if ids is None else sorted_slots(ids, len(blocks[0]))
        self._launch(x, blocks[0], self._table, biases[0], *routing, out, parts := self._new_parts())
        if self._sum_splits:
            self._sum_splits(parts, out)
        return (out,)
