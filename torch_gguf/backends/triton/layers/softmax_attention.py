"""Attention with an online softmax (Dao et al., FlashAttention), split over the cache when queries are few.

A tile's rows are all the heads that share one head of keys, for a run of queries. So each key is read once for its
whole group.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends import reference_layers
from torch_gguf.backends.modes import without_autocast
from torch_gguf.backends.reference_layers import has_flash_attention
from torch_gguf.backends.shapes import check_attention, strides_as, with_rows
from torch_gguf.backends.triton.card import Card, card_of
from torch_gguf.backends.triton.floats import LOWEST, dot, narrow
from torch_gguf.backends.triton.launch import Launch, cdiv, next_power_of_2, planned
from torch_gguf.backends.triton.overlap import wait_for_inputs
from torch_gguf.internals.of_torch import without_dispatch_modes

FEW_QUERIES = 32
MANY_QUERIES = 1024  # in a batch. So many hide the time that torch may take to plan for each new length.
LEAST_SHARE, MOST_SPLITS = 64, 32
JOINED_SPLITS, JOINED_VALUES = tl.constexpr(8), tl.constexpr(512)  # at a time


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + a @ b`. A tile of under 16 rows is one for a card without tensor cores."""
    if a.shape[0] < 16:
        total += tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)
    else:
        total = dot(narrow(a, b.dtype) if a.dtype != b.dtype else a, b, total, PRECISION)
    return total


@triton.jit
def load_heads(starts: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, PADDED)[None, :]
    return (
        tl.load(starts[:, None] + column) if SIZE == PADDED else tl.load(starts[:, None] + column, column < SIZE, 0.0)
    )


@triton.jit
def store_rows(
    out: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Stores a tile of results. `out` points to the first row of one head of keys."""
    at = ((row // GROUP).to(tl.int64) * (KEY_HEADS * GROUP) + row % GROUP) * SIZE + column
    tl.store(out + at, narrow(values, out.dtype.element_ty), column < SIZE)


@triton.jit
def join_splits(
    parts: tl.tensor, log_totals: tl.tensor, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Averages these values of the splits' results, each by its share of the softmax, in a fixed order."""
    top = tl.full(row.shape, LOWEST, tl.float32)
    total, result = tl.zeros(row.shape, tl.float32), tl.zeros(row.shape, tl.float32)
    for first in range(0, tl.num_programs(1), JOINED_SPLITS):
        split = first + tl.arange(0, JOINED_SPLITS)[:, None]
        at, live = split * ROWS + row[None, :], split < tl.num_programs(1)
        logs = tl.load(log_totals + at, live, -float("inf"), cache_modifier=".cg")  # Other programs wrote these.
        values = tl.load(parts + at * SIZE + column[None, :], live, 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(logs, 0))
        weights, kept = tl.exp(logs - new_top[None, :]), tl.exp(top - new_top)
        top, total, result = new_top, total * kept + tl.sum(weights, 0), result * kept + tl.sum(values * weights, 0)
    return result / tl.where(total == 0, 1.0, total)


@triton.jit(do_not_specialize=["mask_batch", "mask_head", "mask_query", "queries", "keys", "row_tiles", "causal"])
def attention_kernel(
    out: tl.tensor,
    scratch: tl.tensor,  # for each program of a split tile, its results and their log totals
    finished: tl.tensor,  # for each split tile, how many of its programs are done; zero before and after the launch
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    mask_batch: tl.tensor,  # the mask's strides
    mask_head: tl.tensor,
    mask_query: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    row_tiles: tl.tensor,
    causal: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HIDING: tl.constexpr,  # A mask's values up to this one hide their key.
    SKIPS: tl.constexpr,  # whether to look at the mask before reading a tile of keys
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    split, splits = tl.program_id(1), tl.num_programs(1)
    tile = row_tiles - 1 - tl.program_id(0) % row_tiles  # The late queries of a causal prompt take longest.
    pair = (tl.program_id(0) // row_tiles).to(tl.int64)
    batch, key_head = pair // KEY_HEADS, pair % KEY_HEADS
    # Tiles overhang by repeating their last row, or their last key, which is then hidden.
    row = tl.minimum(tile * ROWS + tl.arange(0, ROWS), queries * GROUP - 1)
    token, head = row // GROUP, key_head * GROUP + row % GROUP
    query += batch * query_strides[0] + head * query_strides[1] + token.to(tl.int64) * query_strides[2]
    key += batch * key_strides[0] + key_head * key_strides[1]
    value += batch * value_strides[0] + key_head * value_strides[1]
    if mask is not None:
        mask += (batch * mask_batch + head * mask_head + token.to(tl.int64) * mask_query)[:, None]
    last_seen = tl.where(causal != 0, tl.minimum(token, keys - 1), keys - 1)
    wait_for_inputs()
    q = load_heads(query, KEY_SIZE, PADDED_KEY)

    top, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        top = tl.maximum(top, tl.where(split == 0, tl.load(sinks + head).to(tl.float32), LOWEST))
        total += tl.where(top > LOWEST, 1.0, 0.0)
    result = tl.zeros((ROWS, PADDED_VALUE), tl.float32)
    share = tl.cdiv(tl.cdiv(keys, KEYS), splits) * KEYS
    end = tl.minimum((split + 1) * share, tl.max(last_seen) + 1)
    for start in range(split * share, end, KEYS):
        position = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        seen = position[None, :] <= last_seen[:, None]
        if mask is not None:
            added = tl.load(mask + position[None, :], position[None, :] < keys, 0).to(tl.float32)
            seen &= ~(added <= HIDING)
        if tl.max(seen.to(tl.int32)) > 0 if SKIPS else True:
            slot = tl.minimum(position, keys - 1).to(tl.int64)
            k = load_heads(key + slot * key_strides[2], KEY_SIZE, PADDED_KEY).to(q.dtype)
            v = load_heads(value + slot * value_strides[2], VALUE_SIZE, PADDED_VALUE).to(q.dtype)
            scores = multiply(q, k.trans(), tl.zeros((ROWS, KEYS), tl.float32), PRECISION) * scale
            if SOFTCAP != 0:
                scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # which is tanh
            if mask is not None and HIDING < 0:
                scores += added
            scores = tl.where(seen, scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, kept = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
            top, total = new_top, total * kept + tl.sum(weights, 1)
            result = multiply(weights, v, result * kept[:, None], PRECISION)

    out += (batch * queries * KEY_HEADS + key_head) * (GROUP * VALUE_SIZE)
    column = tl.arange(0, PADDED_VALUE)[None, :]
    result /= tl.where(total == 0, 1.0, total)[:, None]  # A query that sees no key gives zeros.
    if splits == 1:
        store_rows(out, row[:, None], column, result, KEY_HEADS, GROUP, VALUE_SIZE)
    else:
        parts = scratch + tl.program_id(0).to(tl.int64) * splits * (ROWS * (PADDED_VALUE + 4))
        log_totals, rows = parts + splits * (ROWS * PADDED_VALUE), tl.minimum(ROWS, queries * GROUP - tile * ROWS)
        at, is_row = split * ROWS + tl.arange(0, ROWS), tl.arange(0, ROWS) < rows
        tl.store(parts + at[:, None] * PADDED_VALUE + column, result, is_row[:, None])
        tl.store(log_totals + at, top + tl.log(total), is_row)
        tl.debug_barrier()  # One thread counts for all.
        if tl.atomic_add(finished + tl.program_id(0), 1, sem="acq_rel") == splits - 1:  # The last to finish joins.
            tl.store(finished + tl.program_id(0), 0)
            for first in range(0, rows * PADDED_VALUE, JOINED_VALUES):
                index = first + tl.arange(0, JOINED_VALUES)
                own_row, own_column = tl.minimum(index // PADDED_VALUE, rows - 1), index % PADDED_VALUE
                joined = join_splits(parts, log_totals, own_row, own_column, ROWS, PADDED_VALUE)
                store_rows(out, tile * ROWS + own_row, own_column, joined, KEY_HEADS, GROUP, VALUE_SIZE)


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def _suits_tensor_cores(card: Card, dtype: torch.dtype, size: int) -> bool:
    """Their smallest tile has 16 heads, which must fit in registers. NVIDIA's take float32 in three parts."""
    largest = 256 if card.is_rdna else 128 if dtype == torch.float32 and not card.is_amd else 512
    return card.has_tensor_cores(dtype) and size <= largest


def choose_tile(card: Card, dtype: torch.dtype, rows: int, size: int) -> Tile:
    """For heads whose padded `size` is the larger of the keys' and the values'. Larger tiles spill."""
    if not _suits_tensor_cores(card, dtype, size):
        rows = min(next_power_of_2(rows), 4)
        return Tile(rows, min(64, 8192 // (rows * size)), 4, 1)
    row_bytes = size * dtype.itemsize * (2 if card.is_rdna else 1)
    if row_bytes > 512:
        return Tile(16, 16, 8 if card.is_rdna else 4, 1)
    if rows <= 32 or dtype == torch.float32:
        return Tile(16, min(64, 16384 // row_bytes), 4, 2)
    if row_bytes == 512:
        return Tile(32, 16 if card.is_rdna else 32, 8, 2)
    return Tile(64, 64 if row_bytes <= 128 else 32 if card.architecture == 90 else 16, 4, 2)


def _padded(size: int) -> int:
    return max(16, next_power_of_2(size))


@functools.lru_cache(4096)
def _divide(card: Card, dtype: torch.dtype, query: torch.Size, value: torch.Size) -> tuple[Tile, int, int]:
    """The tile, how many cover the rows of a head of keys, and among how many programs the keys are split."""
    (batch, heads, queries, key_size), (_, key_heads, keys, value_size) = query, value
    rows = heads // key_heads * queries
    tile = choose_tile(card, dtype, rows, _padded(max(key_size, value_size)))
    row_tiles = cdiv(rows, tile.rows)
    wanted = 2 * card.multiprocessors // (batch * key_heads * row_tiles)
    return tile, row_tiles, max(1, min(wanted, keys // LEAST_SHARE, MOST_SPLITS))


@planned
def _launch(
    out: Tensor,
    scratch: Tensor,
    finished: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    *,
    softcap: float,
    causal: bool,
) -> Launch:
    (batch, heads, queries, key_size), (_, key_heads, keys, value_size) = query.shape, value.shape
    check_attention(query, key, value, mask, sinks)
    card = card_of(query.device)
    tile, row_tiles, splits = _divide(card, query.dtype, query.shape, value.shape)
    hiding = torch.finfo(mask.dtype).min if mask is not None and mask.is_floating_point() else 0.0
    return Launch(
        attention_kernel,
        (batch * key_heads * row_tiles, splits),
        query.device,
        *(strides_as(each, each.shape[:3]) for each in (query, key, value)),
        *((0, 0, 0) if mask is None else strides_as(mask, query.shape[:3])),
        *(queries, keys, row_tiles, int(causal), key_heads, heads // key_heads, key_size, value_size),
        *(float(softcap), hiding, mask is not None and tile.rows > 16),
        *(tile.rows, tile.keys, _padded(key_size), _padded(value_size), card.float32_precision),
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=255,  # Given no limit, ptxas spills a few to fit one more program.
        overlaps=True,
    )


def _suits_torch(query: Tensor, key: Tensor, value: Tensor, is_plain: bool, causal: bool) -> bool:
    """Whether to leave a prompt to torch: a long one to its FlashAttention, or any where ours has no tensor cores."""
    is_long = query.shape[2] > FEW_QUERIES
    if (
        is_plain
        and is_long
        and len(query) * query.shape[2] > MANY_QUERIES
        and has_flash_attention(query, key, value, None, causal)
    ):
        return True
    return is_long and not _suits_tensor_cores(
        card_of(query.device), query.dtype, max(query.shape[-1], value.shape[-1])
    )


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    causal: bool,
) -> Tensor:
    batch, heads, queries, _ = query.shape
    if _suits_torch(query, key, value, mask is sinks is None and not softcap, causal):
        with without_autocast(query):
            return reference_layers.attention(query, key, value, mask, sinks, scale, softcap, causal)
    if key.dtype == torch.float32:
        key, value = key.half(), value.half()
    out = query.new_empty((batch, queries, heads, value.shape[-1]))
    tile, row_tiles, splits = _divide(card_of(query.device), query.dtype, query.shape, value.shape)
    split_tiles = batch * key.shape[1] * row_tiles if splits > 1 else 0
    scratch = out.new_empty(split_tiles * splits * tile.rows * (_padded(out.shape[-1]) + 4), dtype=torch.float32)
    with without_dispatch_modes():  # The kernel leaves them zero, so a recorded step need not clear them.
        finished = out.new_zeros(split_tiles, dtype=torch.int32)
    inputs = (each if each is None else with_rows(each) for each in (query, key, value, mask, sinks))
    _launch(out, scratch, finished, *inputs, float(scale), softcap=softcap, causal=causal)
    return out
