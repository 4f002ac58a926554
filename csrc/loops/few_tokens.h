// The int8 matmul for a few tokens: one pass over the weights, which never leave the registers.
#pragma once

#include "loops/grid_batches.h"
#include "loops/layouts.h"
#include "loops/tails.h"

namespace tg::TG_ISA {

// The activations that meet all of a tile's rows in turn. Past the L1 cache, a matmul takes twice as long.
constexpr int kResidentStrips = (24 << 10) / sizeof(Strip);

// Whether there are registers for every token's sums.
constexpr bool kSumsInRegisters = kLanes == 16 || kLanes == 4;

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

#if defined(TG_ISA_avx2)
constexpr int kFetchedStreams = kStreams;  // With one, two tokens of Q6_K take 1.4 times as long on a Zen 3.
#else
constexpr int kFetchedStreams = 1;
#endif

// The weights that are prefetched while others are multiplied, as streams that take turns.
class Upcoming {
 public:
  // They start `distance` bytes after `from`, and several streams divide that many bytes.
  TG_INLINE Upcoming(const void* from, int64_t distance)
      : start_(ahead(from, distance)), apart_(distance / kFetchedStreams) {}

  // Prefetches `bytes` of the next stream, and counts `counted` of them as done.
  TG_INLINE void fetch(int64_t bytes, int64_t counted) {
    prefetch_on<kLanes == 16>(in_stream(turn_++ % kFetchedStreams), bytes);  // A Zen 5 gains up to a fifth from L1.
    done_ += counted;
  }

  TG_INLINE void fetch_evenly(int64_t bytes) {
    for (int stream = 0; stream < kFetchedStreams; ++stream) prefetch_on(in_stream(stream), bytes / kFetchedStreams);
    done_ += bytes;
  }

 private:
  TG_INLINE const void* in_stream(int64_t stream) const {
    return ahead(start_, stream * apart_ + done_ / kFetchedStreams);
  }

  const void* start_;
  int64_t apart_;
  uint64_t done_ = 0, turn_ = 0;
};

// Adds to the lanes of `kept[token * kRowsAtOnce + row]`. Meanwhile it fetches as many bytes as it reads, and
// `tail_bytes` more for each row.
template <class F>
TG_NOINLINE void add_columns_of_few(const Tile& tile, const Strip* x, int tokens, Floats* __restrict kept,
                                    Upcoming& shared, int64_t tail_bytes) {
  constexpr Layout kLayout = layout_of<F>(false);
  SourceInOrder<F> source(tile);
  Upcoming upcoming = shared;  // a copy, since a store of vectors may alias anything
  for (int row = 0; row < tile.rows; ++row, ++kept) {
    Floats registers[kFewTokens];
    const auto sum = [&](int token) TG_INLINE_LAMBDA -> Floats& {
      return kSumsInRegisters ? registers[token] : kept[token * kRowsAtOnce];
    };
    if constexpr (kSumsInRegisters)
      for_each_token(kFewTokens, [&](int token) { sum(token) = token < tokens ? kept[token * kRowsAtOnce] : 0.0f; });
    const uint8_t* strip = tile.blocks + row * tile.row_bytes;
    const Strip* activations = x;
    for (int64_t left = tile.columns / kGroupSize; left > 0;
         left -= kGroups, strip += kStripBytes<F>, activations += tokens) {
      const bool ends_early = F::block_size < kStripSize && left < kGroups;
      upcoming.fetch(kStripBytes<F>, ends_early ? left * kStripBytes<F> / kGroups : kStripBytes<F>);
      for_each_unpacked<F, kLayout>(source, strip, left, [&](const auto& weights, int first) TG_INLINE_LAMBDA {
        for_each_token(tokens, [&](int token) TG_INLINE_LAMBDA {
          sum(token) = add_products<F::coding>(weights, activations[token], first, sum(token));
        });
      });
    }
    if constexpr (F::block_size < kStripSize) upcoming.fetch_evenly(tail_bytes);
    if constexpr (kSumsInRegisters) for_each_token(tokens, [&](int token) { kept[token * kRowsAtOnce] = sum(token); });
  }
  shared = upcoming;
}

template <class F>
TG_INLINE void add_shared_tails(const Tile& tile, const Strip* x, int tokens, Floats* sums) {
  with_sharers<F>(tile.columns, [&](auto sharers) TG_INLINE_LAMBDA {
    const SharedTails<F, decltype(sharers)::value, kRowsAtOnce> tails({tile});
    Floats shared[kFewTokens * kRowsAtOnce];
    for (int at = 0; at < tokens * kRowsAtOnce; at += kRowsAtOnce) tails.gather(sums + at, shared + at);
    Upcoming nothing(x, 0);
    add_columns_of_few<F>(tails.tile(), x + tile.columns / kStripSize * tokens, tokens, shared, nothing, 0);
    for (int at = 0; at < tokens * kRowsAtOnce; at += kRowsAtOnce) tails.scatter(shared + at, sums + at);
  });
}

// Lanes are summed only after the last pass, so a token gets the same bits whichever others come with it.
template <class F>
void multiply_few(const Tile& tile, const Strip* x, int tokens, float* out) {
  const int64_t tail = with_sharers<F>(tile.columns, [](auto) {}) ? tile.columns % kStripSize : 0;
  const int64_t columns = tile.columns - tail, strips = divide_up(columns, kStripSize);
  const bool is_one_pass = strips * tokens <= kResidentStrips;
  const int64_t step = is_one_pass ? strips : divide_up(strips, divide_up(strips, kResidentStrips / tokens));
  // Several passes do not read the rows in order, so they fetch all of the next rows. Streams fetch the next tile.
  const int64_t distance = is_one_pass ? kPrefetchDistance : kRowsAtOnce * tile.row_bytes;
  Upcoming upcoming(tile.blocks, kFetchedStreams > 1 ? tile.rows * tile.row_bytes : distance);
  Floats sums[kFewTokens * kRowsAtOnce];
  static_assert(kRowsAtOnce % kLanes == 0);
  for (int first = 0; first < tile.rows; first += kRowsAtOnce) {
    Tile rows = tile;
    rows.blocks += first * tile.row_bytes, rows.rows = at_most(tile.rows - first, kRowsAtOnce);
    for (int i = 0; i < tokens * kRowsAtOnce; ++i) sums[i] = 0.0f;
    for (int64_t strip = 0; strip < strips; strip += step) {
      Tile part = rows;
      part.blocks += strip * kStripBytes<F>;
      part.columns = at_most(columns - strip * kStripSize, static_cast<int>(step) * kStripSize);
      const int64_t tail_bytes = strip ? 0 : tail * kStripBytes<F> / kStripSize;
      add_columns_of_few<F>(part, x + strip * tokens, tokens, sums, upcoming, tail_bytes);
    }
    add_shared_tails<F>(rows, x, tokens, sums);
    for (int token = 0; token < tokens; ++token) {
      for (int row = 0; row < rows.rows; row += kLanes)
        store(out + token * kTileRows + first + row, sum_lanes_of_each(sums + token * kRowsAtOnce + row));
    }
  }
}

}  // namespace tg::TG_ISA
