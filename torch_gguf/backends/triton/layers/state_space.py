"""Mamba's selective scan and its gradients. A program holds some channels' states, and takes the tokens in turn.

The backward pass stores no token's state. Half of its programs compute the states again, and the others their
gradients, from the last token back.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.shapes import check_fit
from torch_gguf.backends.triton.launch import Launch, cdiv, next_power_of_2, planned
from torch_gguf.backends.triton.layers.recurrence_backward import log_decay_gradient

STATE_TILE, MOST_CHANNELS = 4096, 64  # for a program of eight warps


class Tile(NamedTuple):
    """A program's place. Channels are counted through all heads, and those past a group's end repeat its last."""

    first_token: tl.tensor  # of its row, counted through the batch
    group: tl.tensor
    head: tl.tensor
    channel: tl.tensor
    is_channel: tl.tensor
    entry: tl.tensor  # of a channel's state
    cell: tl.tensor  # in a tensor of states
    is_cell: tl.tensor


@triton.jit
def tile_of(
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> Tile:
    IN_GROUP: tl.constexpr = HEADS * WIDTH // GROUPS
    batch, group = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(0) % GROUPS
    within, entry = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, ENTRIES)
    channel, is_channel = group * IN_GROUP + tl.minimum(within, IN_GROUP - 1), within < IN_GROUP
    cell = (batch * HEADS * WIDTH + channel[:, None]) * SIZE + entry[None, :]
    is_cell = is_channel[:, None] & (entry[None, :] < SIZE)
    return Tile(batch * tokens, group, channel // WIDTH, channel, is_channel, entry, cell, is_cell)


@triton.jit
def rates_of(rates: tl.tensor, tile: Tile, RATES: tl.constexpr) -> tl.tensor:
    """Loads a tile's decay rates. A head has one, or one for each entry of its state."""
    entry = 0 if RATES == 1 else tl.minimum(tile.entry, RATES - 1)[None, :]
    return tl.load(rates + tile.head[:, None] * RATES + entry).to(tl.float32)


@triton.jit
def token_at(
    inputs: tl.tuple,
    at: tl.tensor,
    tile: Tile,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tuple:
    """A token's values and steps, as columns, and its writes and reads, as rows. What overhangs the tile is zero."""
    x, steps, writes, reads = inputs
    entry = (at * GROUPS + tile.group) * SIZE + tile.entry
    return (
        tl.load(x + at * (HEADS * WIDTH) + tile.channel, tile.is_channel, 0.0).to(tl.float32)[:, None],
        tl.load(steps + at * HEADS + tile.head).to(tl.float32)[:, None],
        tl.load(writes + entry, tile.entry < SIZE, 0.0).to(tl.float32)[None, :],
        tl.load(reads + entry, tile.entry < SIZE, 0.0).to(tl.float32)[None, :],
    )


@triton.jit(do_not_specialize=["tokens"])
def scan_kernel(
    outs: tl.tuple,
    inputs: tl.tuple,
    rates: tl.tensor,
    state: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,  # channels in a head
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,  # of a channel's state
    RATES: tl.constexpr,
    CHANNELS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    out, last = outs
    tile = tile_of(tokens, HEADS, WIDTH, GROUPS, SIZE, CHANNELS, ENTRIES)
    rate, held = rates_of(rates, tile, RATES), tl.load(state + tile.cell, tile.is_cell, 0.0).to(tl.float32)
    for token in range(tokens):
        at = tile.first_token + token
        x, step, write, read = token_at(inputs, at, tile, HEADS, WIDTH, GROUPS, SIZE)
        held = tl.exp(step * rate) * held + step * x * write
        tl.store(out + at * (HEADS * WIDTH) + tile.channel, tl.sum(held * read, 1), tile.is_channel)
    tl.store(last + tile.cell, held, tile.is_cell)


@triton.jit(do_not_specialize=["tokens"])
def scan_backward_kernel(
    outs: tl.tuple,
    inputs: tl.tuple,
    rates: tl.tensor,
    state: tl.tensor,
    grad: tl.tensor,
    state_grad: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    RATES: tl.constexpr,
    CHANNELS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """The scan's backward pass. `losses` and `gains` are what a channel reads and writes, times gradient and rate."""
    to_scaled, losses, gains, to_reads, to_writes, to_rates, to_first = outs
    tile = tile_of(tokens, HEADS, WIDTH, GROUPS, SIZE, CHANNELS, ENTRIES)
    rate, to_last = rates_of(rates, tile, RATES), tl.load(state_grad + tile.cell, tile.is_cell, 0.0).to(tl.float32)
    tiles = tl.num_programs(1)  # of a group, each with its share of the gradients of writes and reads
    if tl.program_id(2) == 0:
        held = tl.load(state + tile.cell, tile.is_cell, 0.0).to(tl.float32)
        slope, to_rate = tl.zeros_like(held), tl.zeros_like(held)  # `slope` is the state's derivative by its rate.
        for token in range(tokens):
            at = tile.first_token + token
            own, share = (
                at * (HEADS * WIDTH) + tile.channel,
                ((at * GROUPS + tile.group) * tiles + tl.program_id(1)) * SIZE,
            )
            x, step, write, read = token_at(inputs, at, tile, HEADS, WIDTH, GROUPS, SIZE)
            incoming, decay = tl.load(grad + own, tile.is_channel, 0.0).to(tl.float32)[:, None], tl.exp(step * rate)
            slope, held = decay * (slope + step * held), decay * held + step * x * write
            to_rate += incoming * read * slope
            tl.store(losses + own, tl.sum(incoming * rate * read * held, 1), tile.is_channel)
            tl.store(to_reads + share + tile.entry, tl.sum(incoming * held, 0), tile.entry < SIZE)
        tl.store(to_rates + tile.cell, to_rate + to_last * slope, tile.is_cell)
    else:
        to_state = to_last
        for later in range(tokens):
            at = tile.first_token + tokens - 1 - later
            own, share = (
                at * (HEADS * WIDTH) + tile.channel,
                ((at * GROUPS + tile.group) * tiles + tl.program_id(1)) * SIZE,
            )
            x, step, write, read = token_at(inputs, at, tile, HEADS, WIDTH, GROUPS, SIZE)
            to_state += tl.load(grad + own, tile.is_channel, 0.0).to(tl.float32)[:, None] * read
            tl.store(to_scaled + own, tl.sum(to_state * write, 1), tile.is_channel)
            tl.store(gains + own, tl.sum(step * x * rate * write * to_state, 1), tile.is_channel)
            tl.store(to_writes + share + tile.entry, tl.sum(step * x * to_state, 0), tile.entry < SIZE)
            to_state *= tl.exp(step * rate)
        tl.store(to_first + tile.cell, to_state, tile.is_cell)


def _tiling(x: Tensor, writes: Tensor) -> tuple[int, int]:
    """A tile's channels, and the tiles of a group."""
    in_group = x.shape[2:].numel() // writes.shape[2]
    channels = min(max(1, STATE_TILE // next_power_of_2(writes.shape[3])), MOST_CHANNELS, next_power_of_2(in_group))
    return channels, cdiv(in_group, channels)


@planned
def _launch(
    outs: tuple[Tensor, ...], inputs: tuple[Tensor, ...], rates: Tensor, state: Tensor, *grads: Tensor
) -> Launch:
    x, steps, writes, reads = inputs
    (batch, tokens, heads, width), (groups, size) = x.shape, writes.shape[2:]
    fits = steps.shape == x.shape[:3] and writes.shape == reads.shape == (batch, tokens, groups, size)
    fits &= rates.shape in ((heads, 1), (heads, size)) and state.shape == (batch, heads, width, size)
    fits &= heads % groups == 0 and [each.shape for each in grads] in ([], [x.shape, state.shape])
    check_fit(fits, x, steps, rates, writes, reads, state, *grads)
    (channels, tiles), entries = _tiling(x, writes), next_power_of_2(size)
    return Launch(
        scan_backward_kernel if grads else scan_kernel,
        (batch * groups, tiles, 2 if grads else 1),
        x.device,
        *(tokens, heads, width, groups, size, rates.shape[1], channels, entries),
        num_warps=cdiv(8 * channels * entries, STATE_TILE) if channels > 1 else 4,
    )


def scan(
    x: Tensor, steps: Tensor, rates: Tensor, writes: Tensor, reads: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    out, last = (each.new_empty(each.shape, dtype=torch.float32) for each in (x, state))
    _launch(
        (out, last), tuple(map(Tensor.contiguous, (x, steps, writes, reads))), rates.contiguous(), state.contiguous()
    )
    return out, last


def scan_backward(grad: Tensor, state_grad: Tensor, *arguments: Tensor) -> tuple[Tensor, ...]:
    x, steps, rates, writes, reads, state = map(Tensor.contiguous, arguments)
    shares = *writes.shape[:3], _tiling(x, writes)[1], writes.shape[3]
    outs = tuple(x.new_empty(shape, dtype=torch.float32) for shape in [x.shape] * 3 + [shares] * 2 + [state.shape] * 2)
    _launch(outs, (x, steps, writes, reads), rates, state, grad.contiguous(), state_grad.contiguous())
    to_scaled, losses, gains, to_reads, to_writes, to_rates, to_state = outs  # `scaled` is `step * x`.
    first = (to_state * state * rates[:, None]).sum((2, 3))
    to_steps = (to_scaled * x).sum(3) + log_decay_gradient(steps * rates.amax(1), first, gains.sub_(losses).sum(3))
    to_x, to_rates = to_scaled.mul_(steps[..., None]), to_rates.sum((0, 2)).sum_to_size(rates.shape)
    return to_x, to_steps, to_rates, to_writes.sum(3), to_reads.sum(3), to_state
