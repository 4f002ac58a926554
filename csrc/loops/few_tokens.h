// The int8 matmul for a few tokens: one pass over the weights, which never leave the registers.
#pragma once

#include "loops/grid_batches.h"

namespace tg::TG_ISA {

// On Zen 5, 8 KB reads Q4_K about as fast as a bare loop reads memory; 2 KB is a fifth slower.
constexpr int kPrefetchDistance = 8192;

// The activations that meet all of a tile's rows in turn. Past the L1 cache, a matmul takes twice as long.
constexpr int kResidentStrips = (24 << 10) / sizeof(Strip);

// Whether there are registers for every token's sums.
constexpr bool kSumsInRegisters = kLanes == 16 || kLanes == 4;

// The most tokens for which this is faster than the matmul for many, whose panels take longer to unpack with narrower
// vectors. benchmarks/cpu_rows.py shows a wrong choice as a step in the time.
#if defined(TG_ISA_avx2)
constexpr int kFewTokens = 32;
#elif defined(TG_ISA_avx2_vnni)
constexpr int kFewTokens = 20;
#else
constexpr int kFewTokens = 12;
#endif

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
  for_each_part([&](auto first) TG_INLINE_LAMBDA {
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

// One loop serves every count of tokens but one. A copy for each count would be most of the time that a build takes.
template <class Body>
TG_INLINE void for_each_token(int tokens, Body body) {
  if constexpr (kSumsInRegisters) {
    TG_UNROLL
    for (int token = 0; token < kFewTokens; ++token) {
      if (token < 2 || token < tokens) body(token);
    }
  } else {
    for (int token = 0; token < tokens; ++token) body(token);
  }
}

// Adds to `out`, and meanwhile prefetches as many bytes as it reads from `upcoming` on. Returns where those end.
template <class F>
TG_NOINLINE const void* add_columns_of_few(const Tile& tile, const Strip* x, int tokens, float* __restrict out,
                                           const void* upcoming) {
  SourceInOrder<F> source(tile);
  for (int row = 0; row < tile.rows; ++row) {
    Floats sums[kFewTokens];
    for_each_token(kSumsInRegisters ? kFewTokens : tokens, [&](int token) { sums[token] = 0.0f; });
    const uint8_t* strip = tile.blocks + row * tile.row_bytes;
    const Strip* activations = x;
    for (int64_t left = tile.columns / kGroupSize; left > 0;
         left -= kGroups, strip += kStripBytes<F>, activations += tokens) {
      TG_UNROLL
      for (int line = 0; line < kStripBytes<F>; line += kCacheLine) prefetch_to_l2(ahead(upcoming, line));
      const bool ends_early = F::block_size < kStripSize && left < kGroups;
      upcoming = ahead(upcoming, ends_early ? left * kStripBytes<F> / kGroups : kStripBytes<F>);
      for_each_unpacked<F>(source, strip, left, [&](const auto& weights, int first) TG_INLINE_LAMBDA {
        for_each_token(tokens, [&](int token) TG_INLINE_LAMBDA {
          sums[token] = add_products<F::coding>(weights, activations[token], first, sums[token]);
        });
      });
    }
    for_each_token(tokens, [&](int token) { out[token * kTileRows + row] += sum_lanes(sums[token]); });
  }
  return upcoming;
}

// The same for one token, with the same bits. Short rows would wait for their own sums, so those come afterwards.
template <class F>
TG_NOINLINE const void* add_columns_of_one(const Tile& tile, const Strip* x, int, float* __restrict out,
                                           const void* upcoming) {
  SourceInOrder<F> source(tile);
  const int64_t strips = tile.columns / kStripSize, rest = tile.columns % kStripSize / kGroupSize;
  const int64_t row_bytes = tile.row_bytes, rest_bytes = rest * kStripBytes<F> / kGroups;
  const int rows = tile.rows;
  const uint8_t* blocks = tile.blocks;
  Floats sums[kTileRows];
  const auto add = [&](const uint8_t* strip, const Strip& activations, int64_t left, Floats sum) TG_INLINE_LAMBDA {
    for_each_unpacked<F>(source, strip, left, [&](const auto& weights, int first) TG_INLINE_LAMBDA {
      sum = add_products<F::coding>(weights, activations, first, sum);
    });
    return sum;
  };
  for (int row = 0; row < rows; ++row) {
    Floats sum = 0.0f;
    for (int64_t i = 0; i < strips; ++i) {
      TG_UNROLL
      for (int line = 0; line < kStripBytes<F>; line += kCacheLine) prefetch_to_l2(ahead(upcoming, line));
      upcoming = ahead(upcoming, kStripBytes<F>);
      sum = add(blocks + row * row_bytes + i * kStripBytes<F>, x[i], kGroups, sum);
    }
    sums[row] = sum;
  }
  if constexpr (F::block_size < kStripSize) {
    for (int row = 0; rest && row < rows; ++row) {
      for (int64_t line = 0; line < rest_bytes; line += kCacheLine) prefetch_to_l2(ahead(upcoming, line));
      upcoming = ahead(upcoming, rest_bytes);
      sums[row] = add(blocks + row * row_bytes + strips * kStripBytes<F>, x[strips], rest, sums[row]);
    }
  }
  for (int row = 0; row < rows; ++row) out[row] += sum_lanes(sums[row]);
  return upcoming;
}

template <class F>
void multiply_few(const Tile& tile, const Strip* x, int tokens, float* out) {
  const int64_t strips = divide_up(tile.columns, kStripSize), passes = divide_up(strips, kResidentStrips / tokens);
  const int64_t step = divide_up(strips, passes);
  // Several passes do not read the tile in order, so they fetch the whole of the next one.
  const void* upcoming = ahead(tile.blocks, passes == 1 ? kPrefetchDistance : tile.rows * tile.row_bytes);
  for (int token = 0; token < tokens; ++token) std::memset(out + token * kTileRows, 0, sizeof(float) * tile.rows);
  for (int64_t strip = 0; strip < strips; strip += step) {
    Tile part = tile;
    part.blocks += strip * kStripBytes<F>;
    part.columns = at_most(tile.columns - strip * kStripSize, static_cast<int>(step) * kStripSize);
    const auto add = tokens == 1 ? add_columns_of_one<F> : add_columns_of_few<F>;
    upcoming = add(part, x + strip * tokens, tokens, out, upcoming);
  }
}

}  // namespace tg::TG_ISA
