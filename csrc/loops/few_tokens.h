// The int8 matmul for a few tokens: one pass over the weights, which never leave the registers.
#pragma once

#include "loops/grid_batches.h"
#include "loops/products.h"

namespace tg::TG_ISA {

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

constexpr int kRowsAtOnce = 16;  // whose sums are kept from one pass to the next

// Adds to the lanes of `kept[token * kRowsAtOnce + row]`, and meanwhile prefetches as many bytes as it reads from
// `upcoming` on. Returns where those end.
template <class F>
TG_NOINLINE const void* add_columns_of_few(const Tile& tile, const Strip* x, int tokens, Floats* __restrict kept,
                                           const void* upcoming) {
  SourceInOrder<F> source(tile);
  for (int row = 0; row < tile.rows; ++row) {
    Floats sums[kFewTokens];
    for_each_token(kSumsInRegisters ? kFewTokens : tokens,
                   [&](int token) { sums[token] = token < tokens ? kept[token * kRowsAtOnce + row] : Floats(0.0f); });
    const uint8_t* strip = tile.blocks + row * tile.row_bytes;
    const Strip* activations = x;
    for (int64_t left = tile.columns / kGroupSize; left > 0;
         left -= kGroups, strip += kStripBytes<F>, activations += tokens) {
      prefetch_on(upcoming, kStripBytes<F>);
      const bool ends_early = F::block_size < kStripSize && left < kGroups;
      upcoming = ahead(upcoming, ends_early ? left * kStripBytes<F> / kGroups : kStripBytes<F>);
      for_each_unpacked<F>(source, strip, left, [&](const auto& weights, int first) TG_INLINE_LAMBDA {
        for_each_token(tokens, [&](int token) TG_INLINE_LAMBDA {
          sums[token] = add_products<F::coding>(weights, activations[token], first, sums[token]);
        });
      });
    }
    for_each_token(tokens, [&](int token) { kept[token * kRowsAtOnce + row] = sums[token]; });
  }
  return upcoming;
}

// Lanes are summed only after the last pass, so a token gets the same bits whichever others come with it.
template <class F>
void multiply_few(const Tile& tile, const Strip* x, int tokens, float* out) {
  const int64_t strips = divide_up(tile.columns, kStripSize);
  const bool is_one_pass = strips * tokens <= kResidentStrips;
  const int64_t step = is_one_pass ? strips : divide_up(strips, divide_up(strips, kResidentStrips / tokens));
  // Several passes do not read the tile in order, so they fetch the whole of the next one.
  const void* upcoming = ahead(tile.blocks, is_one_pass ? kPrefetchDistance : tile.rows * tile.row_bytes);
  Floats sums[kFewTokens * kRowsAtOnce];
  static_assert(kRowsAtOnce % kLanes == 0);
  for (int first = 0; first < tile.rows; first += kRowsAtOnce) {
    Tile part = tile;
    part.rows = at_most(tile.rows - first, kRowsAtOnce);
    for (int i = 0; i < tokens * kRowsAtOnce; ++i) sums[i] = 0.0f;
    for (int64_t strip = 0; strip < strips; strip += step) {
      part.blocks = tile.blocks + first * tile.row_bytes + strip * kStripBytes<F>;
      part.columns = at_most(tile.columns - strip * kStripSize, static_cast<int>(step) * kStripSize);
      upcoming = add_columns_of_few<F>(part, x + strip * tokens, tokens, sums, upcoming);
    }
    for (int token = 0; token < tokens; ++token) {
      for (int row = 0; row < part.rows; row += kLanes)
        store(out + token * kTileRows + first + row, sum_lanes_of_each(sums + token * kRowsAtOnce + row));
    }
  }
}

}  // namespace tg::TG_ISA
