// The int8 matmul for one token, which is most of the time that generating takes.
#pragma once

#include "loops/grid_batches.h"
#include "loops/layouts.h"
#include "loops/tails.h"

// GCC otherwise orders the instructions so that they spill: on Zen 3, Q5_0 then takes a fifth longer.
#if defined(TG_ISA_avx2) && defined(__GNUC__) && !defined(__clang__)
#define TG_SCHEDULED __attribute__((optimize("schedule-insns", "sched-pressure")))
#else
#define TG_SCHEDULED
#endif

namespace tg::TG_ISA {

template <Coding coding, class Weights>
TG_INLINE Floats add_products_of_one(const Weights& weights, const Strip& x, int first, Floats sum) {
  return add_products<coding>(weights, x, first, sum);
}

#if defined(TG_LOADS_GRID_RUNS)
// With the signs moved to the activations, codes are half as large, and more of their products are summed in 16 bits.
template <Coding coding, int Parts>
TG_INLINE Floats add_products_of_one(const Array<SignedGroups, Parts>& weights, const Strip& x, int first, Floats sum) {
  Dot<coding.zero> dot{0};
  TG_UNROLL
  for (int i = 0; i < Parts * kSteps; ++i) {
    const int part = i / kSteps, step = i % kSteps;
    const Words values = load_words(x.codes[step] + first + part * kLanes);
    dot.add(weights[part].magnitudes[step], with_signs(values, weights[part].signs[step]));
  }
  return add_scaled<coding>(dot.result(), weights[0], x, first, sum);
}
#endif

template <class F>
TG_INLINE Floats add_strip(SourceInOrder<F>& source, const uint8_t* strip, const Strip& x, int64_t left, Floats sum) {
  for_each_unpacked<F, layout_of<F>(true)>(source, strip, left, [&](const auto& weights, int first) TG_INLINE_LAMBDA {
    sum = add_products_of_one<F::coding>(weights, x, first, sum);
  });
  return sum;
}

// Only Zen 3 gets several streams. Grid formats are too slow to wait for memory, and some must read a tile in order.
template <class F>
#if defined(TG_ISA_avx2)
constexpr bool kReadsStreams = F::codes_per_entry <= 1;
#else
constexpr bool kReadsStreams = false;
#endif

// Adds each row's whole strips, or its last `left` groups, to its sum. The streams take turns, a strip at a time.
template <class F, bool IsTail>
TG_NOINLINE TG_SCHEDULED void add_rows(const Streams& streams, const Strip* x, Floats* __restrict sums) {
  const Tile& tile = streams.first;
  SourceInOrder<F> source(tile);
  const int64_t strips = tile.columns / kStripSize, left = tile.columns % kStripSize / kGroupSize;
  const int64_t rows = tile.rows, row_bytes = tile.row_bytes, apart = streams.apart;
  const int64_t count = kReadsStreams<F> ? streams.count : 1, distance = kPrefetchDistance / count;
  const uint8_t* blocks = tile.blocks;
  for (Floats* end = sums + rows; sums < end; ++sums, blocks += row_bytes) {
    Floats own[kStreams];
    for (int64_t stream = 0; stream < count; ++stream) own[stream] = sums[stream * rows];
    for (int64_t i = IsTail ? strips : 0; i < strips + IsTail; ++i) {
      for (int64_t stream = 0; stream < count; ++stream) {
        const uint8_t* strip = blocks + i * kStripBytes<F> + stream * apart;
        if constexpr (!IsTail) prefetch_on(ahead(strip, distance), kStripBytes<F>);
        own[stream] = add_strip<F>(source, strip, x[i], IsTail ? left : kGroups, own[stream]);
      }
    }
    for (int64_t stream = 0; stream < count; ++stream) {
      sums[stream * rows] = own[stream];
      if constexpr (F::block_size < kStripSize && !IsTail)
        prefetch_on(ahead(blocks, strips * kStripBytes<F> + stream * apart + distance),
                    left * kStripBytes<F> / kGroups);
    }
  }
}

// Calls `add_rows` once for all streams where it can read several, and else for one after the other.
template <class F, bool IsTail>
TG_INLINE void add_streams(const Streams& streams, const Strip* x, Floats* sums) {
  if constexpr (kReadsStreams<F>) {
    add_rows<F, IsTail>(streams, x, sums);
  } else {
    Tile tile = streams.first;
    for (int stream = 0; stream < streams.count; ++stream, tile.blocks += streams.apart)
      add_rows<F, IsTail>({tile}, x, sums + stream * tile.rows);
  }
}

template <class F>
TG_INLINE void add_tails(const Streams& streams, const Strip* x, Floats* sums) {
  const int64_t columns = streams.first.columns;
  const bool are_shared = with_sharers<F>(columns, [&](auto sharers) TG_INLINE_LAMBDA {
    const SharedTails<F, decltype(sharers)::value, kTileRows> tails(streams);
    Floats shared[kTileRows / 2];
    tails.gather(sums, shared);
    add_rows<F, false>({tails.tile()}, x + columns / kStripSize, shared);
    tails.scatter(shared, sums);
  });
  if (!are_shared && columns % kStripSize) add_streams<F, true>(streams, x, sums);
}

// Each lane adds its strips in order, as in the matmul for a few tokens, so both give the same bits.
template <class F>
void multiply_one(const Streams& streams, const Strip* x, float* out) {
  const int rows = streams.count * streams.first.rows;
  Floats sums[kTileRows];
  for (int row = 0; row < divide_up(rows, kGroups) * kGroups; ++row) sums[row] = 0.0f;
  add_streams<F, false>(streams, x, sums);
  if constexpr (F::block_size < kStripSize) add_tails<F>(streams, x, sums);
  for (int row = 0; row < rows; row += kLanes) store(out + row, sum_lanes_of_each(sums + row));
}

}  // namespace tg::TG_ISA
