// The int8 matmul for a few tokens: one pass over the weights, which never leave the registers.
#pragma once

#include "loops/grid_batches.h"

namespace tg::TG_ISA {

// On Zen 5, 8 KB reads Q4_K about as fast as a bare loop reads memory; 2 KB is a fifth slower.
constexpr int kPrefetchDistance = 8192;
// The activations that meet all of a tile's rows in turn. Past the L1 cache, a matmul takes twice as long.
constexpr int kResidentStrips = (24 << 10) / sizeof(Strip);

// Without vectors, several tokens share one loop: one for each count gains a tenth, and triples the time to compile.
constexpr bool has_own_loop(int tokens) { return kLanes > 1 || tokens == 1; }

// Adds each group's product with one token's activations to that group's lane.
template <Coding coding>
TG_INLINE Floats add_products(const Groups& weights, const Strip& x, int first, Floats sum) {
  const Words offsets = load_words(x.offsets + first);
  Dot<coding.largest> dot{coding.zero ? offsets : Words(0)};
  TG_UNROLL
  for (int step = 0; step < kSteps; ++step) dot.add(weights.codes[step], load_words(x.codes[step] + first));
  const Floats product = coding.has_offset
                             ? multiply_add(to_floats(dot.result()), weights.scale, weights.offset * as_floats(offsets))
                             : to_floats(dot.result()) * weights.scale;
  return multiply_add(product, load_floats(x.scales + first), sum);
}

// Adds to `out`, and meanwhile prefetches as many bytes as it reads from `upcoming` on. Returns where those end.
template <class F, int MostTokens>
TG_NOINLINE const void* add_columns(const Tile& tile, const Strip* x, float* __restrict out, const void* upcoming,
                                    int count) {
  const int tokens = has_own_loop(MostTokens) ? MostTokens : count;
  constexpr bool kMayEndEarly = F::block_size < kStripSize;
  auto source = source_in_order<F>(tile);
  for (int row = 0; row < tile.rows; ++row) {
    Floats sums[MostTokens] = {};
    const uint8_t* strip = tile.blocks + row * tile.row_bytes;
    const Strip* activations = x;
    for (int64_t left = tile.columns / kGroupSize; left > 0;
         left -= kGroups, strip += kStripBytes<F>, activations += tokens) {
      TG_UNROLL
      for (int line = 0; line < kStripBytes<F>; line += kCacheLine) prefetch_to_l2(ahead(upcoming, line));
      upcoming = ahead(upcoming, kMayEndEarly && left < kGroups ? left * kStripBytes<F> / kGroups : kStripBytes<F>);
      for_each_part([&](auto first) {
        if (kMayEndEarly && first >= left) return;
        Groups weights = source.unpack(strip, first);
        if (kMayEndEarly && first + kLanes > left) {
          // The lanes past the end hold the next row, whose scales need not be finite.
          const Words live = Words(0) - ((per_lane(first, PER_GROUP(g)) - static_cast<uint32_t>(left)) >> 31);
          weights.scale = as_floats(as_words(weights.scale) & live);
          weights.offset = as_floats(as_words(weights.offset) & live);
        }
        TG_UNROLL
        for (int token = 0; token < tokens; ++token)
          sums[token] = add_products<F::coding>(weights, activations[token], first, sums[token]);
      });
    }
    TG_UNROLL
    for (int token = 0; token < tokens; ++token) out[token * kTileRows + row] += sum_lanes(sums[token]);
  }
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
    with_constant<kFewTokens>(tokens, [&](auto count) {
      constexpr int kCount = decltype(count)::value, kMost = has_own_loop(kCount) ? kCount : kFewTokens;
      upcoming = add_columns<F, kMost>(part, x + strip * tokens, out, upcoming, kCount);
    });
  }
}

}  // namespace tg::TG_ISA
