// The int8 matmul for a few tokens: one pass over the weights, which never leave the registers.
#pragma once

#include "loops/grid_batches.h"

namespace tg::TG_ISA {

// On Zen 5, 8 KB reads Q4_K about as fast as a bare loop reads memory; 2 KB is a fifth slower.
constexpr int kPrefetchDistance = 8192;

// The most tokens for which this is faster than the matmul for many.
template <class F>
constexpr int few_tokens() {
  return 16;
}

// The vectors of groups whose products are summed before they are scaled, since they share their scales.
template <class F>
constexpr int kJoined = kEvenThenOdd && F::coding.scale_span > kGroupSize ? 2 : 1;

// Adds each group's product with one token's activations to that group's lane.
template <Coding coding, int Parts>
TG_INLINE Floats add_products(const Array<Groups, Parts>& weights, const Strip& x, int first, Floats sum) {
  const Words offsets = load_words(x.offsets + first);
  Dot<coding.largest> dot{coding.zero ? offsets : Words(0)};
  TG_UNROLL
  for (int i = 0; i < Parts * kSteps; ++i) {
    const int part = i / kSteps, step = i % kSteps;
    dot.add(weights[part].codes[step], load_words(x.codes[step] + first + part * kLanes));
  }
  const Floats sums = to_floats(dot.result()), scale = weights[0].scale;
  const Floats product =
      coding.has_offset ? multiply_add(sums, scale, weights[0].offset * as_floats(offsets)) : sums * scale;
  return multiply_add(product, load_floats(x.scales + first), sum);
}

// Calls `body(weights, first)` for each part of a strip, in a row that has `left` more groups.
template <class F, class Unpacking, class Body>
TG_INLINE void for_each_unpacked(Unpacking& source, const uint8_t* strip, int64_t left, Body body) {
  const bool ends_early = F::block_size < kStripSize && left < kGroups;
  for_each_part([&](auto first) {
    if ((kJoined<F> == 2 && first != 0) || (ends_early && group_at(first) >= left)) return;
    Array<Groups, kJoined<F>> weights;
    weights[0] = source.unpack(strip, first);
    if constexpr (kJoined<F> == 2) weights[1] = source.unpack(strip, Constant<kLanes>{});
    if (ends_early) {
      // The lanes past the end hold the next row, whose scales need not be finite.
      const Words live = Words(0) - ((per_lane(first, PER_GROUP(g)) - static_cast<uint32_t>(left)) >> 31);
      weights[0].scale = as_floats(as_words(weights[0].scale) & live);
      weights[0].offset = as_floats(as_words(weights[0].offset) & live);
    }
    body(weights, first);
  });
}

// Prefetches as many bytes as that part of the row has, and returns where they end.
template <class F>
TG_INLINE const void* prefetch_strip(const void* upcoming, int64_t left) {
  TG_UNROLL
  for (int line = 0; line < kStripBytes<F>; line += kCacheLine) prefetch_to_l2(ahead(upcoming, line));
  const bool ends_early = F::block_size < kStripSize && left < kGroups;
  return ahead(upcoming, ends_early ? left * kStripBytes<F> / kGroups : kStripBytes<F>);
}

template <class F>
TG_NOINLINE void multiply_one(const Tile& tile, const Strip* x, float* __restrict out) {
  SourceInOrder<F> source(tile);
  const void* upcoming = ahead(tile.blocks, kPrefetchDistance);
  for (int row = 0; row < tile.rows; ++row) {
    Floats sum = 0.0f;
    const uint8_t* strip = tile.blocks + row * tile.row_bytes;
    const Strip* activations = x;
    for (int64_t left = tile.columns / kGroupSize; left > 0; left -= kGroups, strip += kStripBytes<F>, ++activations) {
      upcoming = prefetch_strip<F>(upcoming, left);
      for_each_unpacked<F>(source, strip, left, [&](const auto& weights, int first) {
        sum = add_products<F::coding>(weights, *activations, first, sum);
      });
    }
    out[row] = sum_lanes(sum);
  }
}

// One strip of activations meets all the rows, so that it stays in the L1 cache, as the sums do. The loop over the
// tokens is not unrolled: a copy of it for each count would take most of the time to compile.
template <class F>
TG_NOINLINE void multiply_few(const Tile& tile, const Strip* x, int tokens, float* __restrict out) {
  const Source<F> source(tile);
  const void* upcoming = ahead(tile.blocks, tile.rows * tile.row_bytes);  // the next tile
  Floats all_sums[kFewTokenRows * kMostFewTokens];
  for (int i = 0; i < tile.rows * tokens; ++i) all_sums[i] = 0.0f;
  const uint8_t* strip = tile.blocks;
  for (int64_t left = tile.columns / kGroupSize; left > 0; left -= kGroups, strip += kStripBytes<F>, x += tokens) {
    for (int row = 0; row < tile.rows; ++row) {
      upcoming = prefetch_strip<F>(upcoming, left);
      Floats* sums = all_sums + row * tokens;
      for_each_unpacked<F>(source, strip + row * tile.row_bytes, left, [&](const auto& weights, int first) {
        for (int token = 0; token < tokens; ++token)
          sums[token] = add_products<F::coding>(weights, x[token], first, sums[token]);
      });
    }
  }
  for (int row = 0; row < tile.rows; ++row) {
    for (int token = 0; token < tokens; ++token)
      out[token * kTileRows + row] = sum_lanes(all_sums[row * tokens + token]);
  }
}

}  // namespace tg::TG_ISA
