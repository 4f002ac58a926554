// The int8 matmul for one token, which is most of the time that generating takes.
#pragma once

#include "loops/grid_batches.h"
#include "loops/in_order.h"

// GCC otherwise orders the instructions so that they spill: on Zen 3, Q6_K and Q5_0 then take a fifth longer.
#if defined(TG_ISA_avx2) && defined(__GNUC__) && !defined(__clang__)
#define TG_SCHEDULED __attribute__((optimize("schedule-insns", "sched-pressure")))
#else
#define TG_SCHEDULED
#endif

namespace tg::TG_ISA {

template <class F>
TG_INLINE Floats add_strip(SourceInOrder<F>& source, const uint8_t* strip, const Strip& x, int64_t left, Floats sum) {
  if constexpr (kReadsInOrder<F>) {
    return add_strip_in_order<F>(source, strip, x, left, sum);
  } else {
    for_each_unpacked<F>(source, strip, left, [&](const auto& weights, int first) TG_INLINE_LAMBDA {
      sum = add_products<F::coding>(weights, x, first, sum);
    });
    return sum;
  }
}

// Adds each row's whole strips, or its last `left` groups, to its sum.
template <class F, bool IsTail>
TG_NOINLINE TG_SCHEDULED const void* add_rows(const Tile& tile, const Strip* x, Floats* __restrict sums,
                                              const void* upcoming) {
  SourceInOrder<F> source(tile);
  const int64_t strips = tile.columns / kStripSize, left = tile.columns % kStripSize / kGroupSize;
  const uint8_t* blocks = tile.blocks;
  for (int64_t rows = tile.rows, row_bytes = tile.row_bytes; rows > 0; --rows, blocks += row_bytes, ++sums) {
    Floats sum = *sums;
    if constexpr (IsTail) {
      sum = add_strip<F>(source, blocks + strips * kStripBytes<F>, x[strips], left, sum);
    } else {
      for (int64_t i = 0; i < strips; ++i) {
        upcoming = prefetch_on(upcoming, kStripBytes<F>);
        sum = add_strip<F>(source, blocks + i * kStripBytes<F>, x[i], kGroups, sum);
      }
      if constexpr (F::block_size < kStripSize) upcoming = prefetch_on(upcoming, left * kStripBytes<F> / kGroups);
    }
    *sums = sum;
  }
  return upcoming;
}

// Rows that end with a quarter or a half of a strip, as those of 576, 1,152 or 2,880 weights do, share whole ones: the
// tails are copied together, and `quantize` repeats the last activations to match.
template <class F, int Sharers>
TG_INLINE void add_shared_tails(const Tile& tile, const Strip* x, Floats* sums, const void* upcoming) {
  constexpr int kBytes = kStripBytes<F> / Sharers, kSumBytes = sizeof(Floats) / Sharers;
  const int64_t strips = tile.columns / kStripSize;
  const int shared = static_cast<int>(divide_up(tile.rows, Sharers));
  alignas(kCacheLine) uint8_t tails[kTileRows * kBytes];
  Floats tail_sums[kTileRows / Sharers];
  uint8_t* lanes = reinterpret_cast<uint8_t*>(tail_sums);
  for (int row = 0; row < shared * Sharers; ++row) {
    const uint8_t* blocks = tile.blocks + at_most(row, tile.rows - 1) * tile.row_bytes;
    std::memcpy(tails + row * kBytes, blocks + strips * kStripBytes<F>, kBytes);
    std::memcpy(lanes + row * kSumBytes, sums + row, kSumBytes);
  }
  add_rows<F, false>({tails, shared, kStripBytes<F>, kStripSize, tile.codebook}, x + strips, tail_sums, upcoming);
  for (int row = 0; row < tile.rows; ++row)
    std::memcpy(static_cast<void*>(sums + row), lanes + row * kSumBytes, kSumBytes);
}

template <class F>
TG_INLINE void add_tails(const Tile& tile, const Strip* x, Floats* sums, const void* upcoming) {
  const int64_t tail = tile.columns % kStripSize;
  if constexpr (kLanes >= kGroups / 2) {  // Narrower vectors skip the parts that a row lacks.
    if (tail == kStripSize / 2) return add_shared_tails<F, 2>(tile, x, sums, upcoming);
    if (F::block_size < kStripSize / 2 && tail == kStripSize / 4)
      return add_shared_tails<F, 4>(tile, x, sums, upcoming);
  }
  if (tail) add_rows<F, true>(tile, x, sums, upcoming);
}

// As `add_columns_of_few`.
template <class F>
const void* add_columns_of_one(const Tile& tile, const Strip* x, int, Floats* __restrict sums, const void* upcoming) {
  upcoming = add_rows<F, false>(tile, x, sums, upcoming);
  if constexpr (F::block_size < kStripSize) add_tails<F>(tile, x, sums, upcoming);
  return upcoming;
}

}  // namespace tg::TG_ISA
