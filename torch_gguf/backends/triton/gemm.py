"""The matmul on tensor cores, forward and backward, for one matrix or a stack of experts.

It computes `W @ X.T`, since Hopper takes only the left operand from registers, and a tile can be narrow in tokens.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.triton.floats import dot, narrow
from torch_gguf.backends.triton.launch import launch, multiprocessors
from torch_gguf.backends.triton.unpacker import decode_tile, table_on, unpacker_for
from torch_gguf.formats import Format


@triton.jit
def find_expert(
    tile: tl.tensor, bounds: tl.tensor, experts: tl.tensor, TOKENS: tl.constexpr, EXPERTS: tl.constexpr
) -> tl.tuple:
    """Whose tile this is, and its range of sorted slots. A tile past the last expert's gets an empty range."""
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
        total = dot(weights.trans() if BACKWARD else weights, activations, total)

    if bias is not None:
        total += tl.load(bias + output, output < outputs).to(tl.float32)[:, None]
    out += (tl.program_id(1).to(tl.int64) * tokens + token[None, :]) * outputs + output[:, None]
    tl.store(out, narrow(total, out.dtype.element_ty), live[None, :] & (output < outputs)[:, None])


@triton.jit(do_not_specialize=["splits"])
def sum_splits_kernel(
    parts: tl.tensor, bias: tl.tensor, out: tl.tensor, splits: tl.tensor, size: tl.tensor, outputs: tl.tensor
) -> None:
    """Adds in a fixed order, which atomics would not."""
    index = tl.program_id(0) * 512 + tl.arange(0, 512)
    total = tl.zeros((512,), tl.float32)
    for split in range(splits):
        total += tl.load(parts + split * size + index, index < size)
    if bias is not None:
        total += tl.load(bias + index % outputs).to(tl.float32)
    tl.store(out + index, narrow(total, out.dtype.element_ty), index < size)


class Tile(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int
    waves: int = 4  # programs per multiprocessor
    registers: int = 255  # Given no limit, ptxas spills a few to fit one more program.


def choose_tile(tokens: int, dtype: torch.dtype, routed: bool) -> Tile:
    width = max(16, triton.next_power_of_2(tokens))
    if dtype == torch.float32:
        return Tile(min(width, 32), 64, 64, 4, 1)
    if width <= 64 or routed:  # A wider tile has no registers left for the addresses of routed tokens.
        return Tile(min(width, 64), 64, 128, 4, 2, registers=168 if width == 16 else 255)
    return Tile(128, 128, 64, 8, 2, 1)


def product(
    x: Tensor, blocks: Tensor, bias: Tensor | None, ids: Tensor | None, format: Format, backward: bool
) -> Tensor:
    inputs = x.shape[-1]
    outputs = format.columns(blocks.shape[-1]) if backward else blocks.shape[-2]
    out = x.new_empty((*(x.shape[:-1] if ids is None else ids.shape), outputs))
    tokens, experts = out.numel() // outputs, 1 if ids is None else len(blocks)
    tile = choose_tile(triton.cdiv(tokens, experts), x.dtype, routed=ids is not None)

    order = bounds = None
    token_tiles = triton.cdiv(tokens, tile.tokens)
    if ids is not None:
        choices, order = ids.view(-1).sort(stable=True)
        bounds = torch.searchsorted(choices, torch.arange(experts + 1, device=ids.device))
        # An assertion inside the kernel would cost it registers that it has not got.
        torch._assert_async(bounds[-1] - bounds[0] == tokens, "expert index out of range")
        token_tiles += min(experts, tokens) - 1  # the most that any routing needs, so the host never has to look

    programs = token_tiles * triton.cdiv(outputs, tile.outputs)
    splits = max(1, min(tile.waves * multiprocessors(x.device) // programs, inputs // (4 * tile.depth)))
    parts = out if splits == 1 else x.new_empty((splits, tokens, outputs), dtype=torch.float32)
    launch(
        gemm_kernel,
        (programs, splits),
        x.device,
        *(x, blocks, table_on(x.device, format), bias if splits == 1 else None, order, bounds, parts),
        *(experts, tokens, token_tiles, tokens // (x.numel() // inputs), inputs, outputs, blocks.shape[-1]),
        *(
            unpacker_for(blocks, format),
            backward,
            triton.next_power_of_2(experts),
            tile.tokens,
            tile.outputs,
            tile.depth,
        ),
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )
    if splits > 1:
        grid = (triton.cdiv(out.numel(), 512),)
        launch(sum_splits_kernel, grid, x.device, parts, bias, out, splits, out.numel(), outputs)
    return out
