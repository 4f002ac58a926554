"""Greedy and top-k sampling in two launches, where torch takes dozens. `backends.sampling` has the definition.

The first launch applies the penalty and the bans, and finds the best score of each group of tokens. The second reads
only the groups that can hold one of the `top_k`. Scores are kept as *keys*: integers that order as the floats do.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends import sampling
from torch_gguf.backends.proving import proven_sampler
from torch_gguf.backends.sampling import Rules, State
from torch_gguf.backends.shapes import with_rows
from torch_gguf.backends.triton.launch import Launch, cdiv, next_power_of_2, planned
from torch_gguf.backends.triton.overlap import wait_for_inputs

GROUP, CHUNK = tl.constexpr(128), tl.constexpr(2048)  # tokens
RUN = tl.constexpr(128)  # candidates at a time
LEAST_KEY, NAN_KEY = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)
FAILED, WEIGHT_UNIT = tl.constexpr(sampling.FAILED), tl.constexpr(sampling.WEIGHT_UNIT)
FRACTION = tl.constexpr(2.0**-sampling.DRAW_BITS)


@triton.jit
def key_of(score: tl.tensor) -> tl.tensor:
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(score != score, NAN_KEY, tl.where(bits < 0, -(bits & NAN_KEY), bits))


@triton.jit
def score_of(key: tl.tensor) -> tl.tensor:
    size = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -size, size)


@triton.jit(do_not_specialize=["ban_count", "capacity"])
def score_kernel(
    keys: tl.tensor,
    tops: tl.tensor,  # the greatest key of each group
    position: tl.tensor,  # a copy of `length`, since the next launch overwrites that
    logits: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    unpenalized: tl.tensor,
    bans: tl.tensor,
    penalty: tl.tensor,
    ban_count: tl.tensor,
    capacity: tl.tensor,
    row_stride: tl.tensor,
    vocabulary: tl.tensor,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK
    keys, logits = keys + row * tl.num_programs(1) * CHUNK, logits + row * row_stride
    token, end = first + tl.arange(0, CHUNK), tl.minimum(first + CHUNK, vocabulary)
    wait_for_inputs()
    count = tl.load(length).to(tl.int32)
    tl.store(position, count, (row == 0) & (first == 0))
    scores = tl.load(logits + token, token < end, 0.0).to(tl.float32)
    tl.store(keys + token, tl.where(token < end, key_of(scores), LEAST_KEY))
    tl.debug_barrier()
    skipped = 0 if unpenalized is None else tl.load(unpenalized + row).to(tl.int32)
    for start in range(skipped, tl.where(penalty == 1, 0, count), CHUNK):
        place = start + tl.arange(0, CHUNK)
        seen = tl.load(sequences + row * capacity + place, place < count, -1)
        is_mine = (seen >= first) & (seen < end)
        found = tl.load(logits + seen, is_mine, 0.0).to(tl.float32)
        tl.store(keys + seen, key_of(tl.where(found < 0, found * penalty, found / penalty)), is_mine)
    tl.debug_barrier()
    for start in range(0, ban_count, RUN):
        ban = tl.minimum(start + tl.arange(0, RUN), ban_count - 1)
        banned, allowed_from = tl.load(bans + 2 * ban), tl.load(bans + 2 * ban + 1)
        is_banned = (banned >= first) & (banned < end) & (count < allowed_from)
        tl.store(keys + banned, key_of(tl.full((RUN,), -float("inf"), tl.float32)), is_banned)
    tl.debug_barrier()
    group = first // GROUP + tl.arange(0, CHUNK // GROUP)
    best = tl.max(tl.load(keys + group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]), 1)
    tl.store(tops + row * tl.num_programs(1) * (CHUNK // GROUP) + group, best)


@triton.jit
def weight_of(key: tl.tensor, softmax: tl.tuple) -> tl.tensor:
    """In proportion to a key's probability. `softmax` is the best score and the temperature; with None, all weigh 1."""
    if softmax is None:
        weight = (key > LEAST_KEY).to(tl.int32)
    else:
        exponent = tl.where(key > LEAST_KEY, (score_of(key) - softmax[0]) / softmax[1], -float("inf"))
        weight = (tl.exp(exponent) * WEIGHT_UNIT).to(tl.int64)
    return weight


@triton.jit
def weights_from(limits: tl.tensor, keys: tl.tensor, count: tl.tensor, softmax: tl.tuple) -> tl.tensor:
    """For each limit, the weight of all keys that reach it."""
    totals = tl.zeros((limits.shape[0], RUN), tl.int32 if softmax is None else tl.int64)
    for start in range(0, count, RUN):
        place = start + tl.arange(0, RUN)[None, :]
        key = tl.load(keys + place, place < count, LEAST_KEY)
        totals += tl.where(key >= limits[:, None], weight_of(key, softmax), 0)
    return tl.sum(totals, 1)


@triton.jit
def cutoff(keys: tl.tensor, count: tl.tensor, softmax: tl.tuple, wanted: tl.tensor, DIGITS: tl.constexpr) -> tl.tensor:
    """The greatest limit from which the keys weigh `wanted`, rounded down to so many hexadecimal digits."""
    digits, found = tl.arange(0, 16).to(tl.int64), tl.full((), LEAST_KEY, tl.int64)
    for shift in range(28, 28 - 4 * DIGITS, -4):
        limits = (found + (digits << shift)).to(tl.int32)
        found += tl.max(tl.where(weights_from(limits, keys, count, softmax) >= wanted, digits, 0)) << shift
    return found.to(tl.int32)


@triton.jit
def list_candidates(
    lists: tl.tuple, keys: tl.tensor, tops: tl.tensor, least: tl.tensor, GROUPS: tl.constexpr
) -> tl.tensor:
    """Lists in order the groups, the keys and the tokens that reach `least`. Returns the number of tokens."""
    groups, found_keys, found_tokens = lists
    is_read = (tops >= least) & (tops > LEAST_KEY)
    tl.store(groups + tl.cumsum(is_read.to(tl.int32), 0) - 1, tl.arange(0, GROUPS), is_read)
    tl.debug_barrier()
    group_count, count = tl.sum(is_read.to(tl.int32)), 0
    for start in range(0, group_count * GROUP, 2 * CHUNK):
        place = start + tl.arange(0, 2 * CHUNK)
        is_listed = place < group_count * GROUP
        token = tl.load(groups + place // GROUP, is_listed, 0) * GROUP + place % GROUP
        key = tl.load(keys + token)
        is_kept = is_listed & (key >= least)
        slot = count + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        tl.store(found_keys + slot, key, is_kept)
        tl.store(found_tokens + slot, token, is_kept)
        count += tl.sum(is_kept.to(tl.int32))
    tl.debug_barrier()
    return count


@triton.jit
def scan_kept(keys: tl.tensor, count: tl.tensor, softmax: tl.tuple, filters: tl.tuple, target: tl.tensor) -> tl.tuple:
    """The weight of the keys that pass the filters, and the place at which their running sum exceeds `target`."""
    least, dropped_ties, least_weight = filters
    total, ties, before = tl.zeros((), tl.int64), tl.zeros((), tl.int64), 0
    for start in range(0, count, RUN):
        place = start + tl.arange(0, RUN)
        key = tl.load(keys + place, place < count, LEAST_KEY)
        weight, is_tie = weight_of(key, softmax), (key == least).to(tl.int32)
        is_kept = (key > least) | ((key == least) & (ties + tl.cumsum(is_tie, 0) > dropped_ties))
        weight = tl.where(is_kept & (weight >= least_weight), weight, 0)
        before += tl.sum((total + tl.cumsum(weight, 0) <= target).to(tl.int32))
        total, ties = total + tl.sum(weight), ties + tl.sum(is_tie)
    return total, before


@triton.jit
def share_of(total: tl.tensor, fraction: tl.tensor) -> tl.tensor:
    return fraction.to(tl.float64) * FRACTION * total.to(tl.float64)


@triton.jit
def draw_from(
    keys: tl.tensor, count: tl.tensor, softmax: tl.tuple, top_k: tl.tensor, rules: tl.tuple, draw: tl.tensor
) -> tl.tensor:
    """The place of the key that is drawn."""
    top_p, least_weight = rules
    least, dropped_ties = cutoff(keys, count, None, top_k, 8), tl.zeros((), tl.int64)
    if top_p.to(tl.float64) * FRACTION < 1:
        share = share_of(tl.sum(weights_from(least[None], keys, count, softmax)), top_p)
        wanted = tl.maximum(share.to(tl.int64) + (share.to(tl.int64) < share), 1)
        least = cutoff(keys, count, softmax, wanted, 8)
        # Of the tokens that tie at the cut, the last ones stay, as after transformers' sort.
        spare = tl.sum(weights_from(least[None], keys, count, softmax)) - wanted
        dropped_ties = spare // tl.maximum(weight_of(least, softmax), 1)
    filters = least, dropped_ties, least_weight
    total, _ = scan_kept(keys, count, softmax, filters, 0)
    return scan_kept(keys, count, softmax, filters, tl.minimum(share_of(total, draw).to(tl.int64), total - 1))[1]


@triton.jit(do_not_specialize=["padding", "top_k", "top_p", "least_weight", "end_count", "draw_count", "capacity"])
def choose_kernel(
    state: tl.tuple,
    keys: tl.tensor,
    tops: tl.tensor,
    position: tl.tensor,
    lists: tl.tuple,  # scratch space for `list_candidates`, or None to take the likeliest token
    ends: tl.tensor,
    temperature: tl.tensor,
    padding: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.int64,  # in units of `FRACTION`, since a float32 would round it
    least_weight: tl.int64,
    end_count: tl.tensor,
    draw_count: tl.tensor,
    capacity: tl.tensor,
    groups: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:
    next_ids, sequences, length, finished, draws = state
    row, group = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)
    keys, tops = keys + row * groups * GROUP, tops + row * groups
    wait_for_inputs()
    count, best = tl.load(position), tl.load(tops + group, group < groups, LEAST_KEY)
    top, token, has_ended = tl.max(best), tl.full((), FAILED, tl.int32), tl.load(finished + row) != 0
    if lists is None:
        each = tl.min(tl.where(best == top, group, groups)) * GROUP + tl.arange(0, GROUP)
        token = tl.where(top == NAN_KEY, token, tl.min(tl.where(tl.load(keys + each) == top, each, NAN_KEY)))
    elif tl.abs(score_of(top)) < float("inf"):
        own = lists[0] + row * groups, lists[1] + row * groups * GROUP, lists[2] + row * groups * GROUP
        # So many groups each have a token at this limit or above, so none of the `top_k` is under it.
        found = list_candidates(own, keys, best, cutoff(tops, groups, None, top_k, 4), GROUPS)
        draw = tl.load(draws + count % draw_count * tl.num_programs(0) + row)
        place = draw_from(own[1], found, (score_of(top), temperature), top_k, (top_p, least_weight), draw)
        token = tl.load(own[2] + place)
    chosen = tl.where(has_ended, padding, token).to(tl.int64)
    for end in range(end_count):
        has_ended |= tl.load(ends + end) == chosen
    tl.debug_barrier()  # Every thread has read `finished`.
    tl.store(sequences + row * capacity + count, chosen)
    tl.store(next_ids + row, tl.maximum(chosen, 0))
    tl.store(finished + row, has_ended.to(tl.int64))
    tl.store(length, count + 1, row == 0)


@planned
def _score(keys: Tensor, tops: Tensor, position: Tensor, logits: Tensor, sequences: Tensor, *rest: object) -> Launch:
    grid, settings = (len(keys), keys.shape[1] // CHUNK.value), (sequences.shape[1], logits.stride(0), logits.shape[1])
    return Launch(score_kernel, grid, keys.device, *settings, num_warps=8, overlaps=True)


@planned
def _choose(state: tuple[Tensor, ...], keys: Tensor, tops: Tensor, *rest: object) -> Launch:
    (batch, groups), (_, sequences, _, _, draws) = tops.shape, state
    settings = len(draws), sequences.shape[1], groups, next_power_of_2(groups)
    return Launch(choose_kernel, (batch,), keys.device, *settings, num_warps=8, num_stages=1, overlaps=True)


@functools.partial(proven_sampler, "triton")
def sample(state: State, rules: Rules, logits: Tensor) -> None:
    (batch, vocabulary), none = logits.shape, state.length[:0]
    width = cdiv(vocabulary, CHUNK.value) * CHUNK.value

    def new(*shape: int) -> Tensor:
        return logits.new_empty(shape, dtype=torch.int32)

    scored = new(batch, width), new(batch, width // GROUP.value), new(1)
    bans, ends = (none if each is None else each for each in (rules.bans, rules.ends))
    penalties = rules.unpenalized, bans, float(rules.penalty), len(bans)
    _score(*scored, with_rows(logits), state.sequences, state.length, *penalties)
    lists = (new(*scored[1].shape), new(batch, width), new(batch, width)) if rules.temperature else None
    cuts = rules.top_k, int(rules.top_p / FRACTION.value), int(rules.min_p * WEIGHT_UNIT.value)
    _choose(tuple(state), *scored, lists, ends, float(rules.temperature), rules.padding, *cuts, len(ends))
