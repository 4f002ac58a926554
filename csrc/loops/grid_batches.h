// Does the first half of a grid format's unpacking for many strips at a time, in a loop of its own.
//
// With AVX-512 that is the lookup in a large grid: permutes cost as much for two strips as for one. Smaller grids gain
// nothing. With AVX2 it is indices that lie in pieces, for which the loads of the grid's runs would wait. On Zen 5
// either makes the matmul with one token 1.2 to 1.5 times as fast.
#pragma once

#include <type_traits>

#include "formats/grids.h"

namespace tg::TG_ISA {

template <class F>
using PreparedStrip = Prepared[kGroups / kLanes][8 / F::codes_per_entry];

#if defined(TG_ISA_avx512)

template <class F>
constexpr bool kIsBatched = F::codebook_entries >= 1024;

template <class F>
TG_INLINE void prepare_two(const Source<F>& source, const uint8_t* a, const uint8_t* b, PreparedStrip<F>* out) {
  const auto indices = [&](const uint8_t* strip) { return F::indices(source.reader(strip, Constant<0>{})); };
  const auto entries = lookup_two<F::codebook_entries>(source.codebook.planes, indices(a), indices(b));
  out[0][0][0] = entries[0], out[1][0][0] = entries[1];
}

#elif defined(TG_LOADS_GRID_RUNS)

template <class F>
constexpr bool kIsBatched = F::codes_per_entry > 1 && !HasWholeIndices<F>;

template <class F>
TG_INLINE void prepare_two(const Source<F>& source, const uint8_t* a, const uint8_t* b, PreparedStrip<F>* out) {
  for (int i = 0; i < 2; ++i) {
    for_each_part([&](auto first) TG_INLINE_LAMBDA {
      unroll<0, 8 / F::codes_per_entry>([&](auto pair) TG_INLINE_LAMBDA {
        store(out[i][first / kLanes][pair].halves, indices_of<decltype(pair)::value>(source.reader(i ? b : a, first)));
      });
    });
  }
}

#else

template <class F>
constexpr bool kIsBatched = false;

#endif

// A `Source` that must be given the strips of its tile in order, row by row.
template <class F>
class BatchedSource {
 public:
  TG_INLINE explicit BatchedSource(const Tile& tile) : source_(*tile.codebook), batch_(tile) {}

  template <class First>
  TG_INLINE auto unpack(const uint8_t* strip, First first) {
    if (first == 0 && ++current_ == kBatch) {
      batch_.advance();
      current_ = 0;
    }
    return F::unpack(source_.reader(strip, first, batch_.strips[current_][first / kLanes]));
  }

 private:
  static constexpr int kBatch = 4 * kLanes;

  struct Batch {
    const Tile& tile;
    int64_t next_row = 0, next_strip = 0;
    PreparedStrip<F> strips[kBatch];

    explicit Batch(const Tile& whole) : tile(whole) {}

    TG_NOINLINE void advance() {
      const Source<F> source(*tile.codebook);
      const Tile own = tile;  // a copy, since a store of vectors may alias anything
      int64_t row = next_row, strip = next_strip;
      const auto next = [&] {
        if (row == own.rows) return own.blocks;  // any strip completes the last pair
        const uint8_t* at = own.blocks + row * own.row_bytes + strip * kStripBytes<F>;
        if (++strip * kStripSize == own.columns) strip = 0, ++row;
        return at;
      };
      for (int i = 0; i < kBatch && row < own.rows; i += 2) {
        const uint8_t *a = next(), *b = next();
        prepare_two(source, a, b, strips + i);
      }
      next_row = row, next_strip = strip;
    }
  };

  const Source<F> source_;
  Batch batch_;
  int current_ = kBatch - 1;
};

template <class F>
using SourceInOrder = std::conditional_t<kIsBatched<F>, BatchedSource<F>, Source<F>>;

}  // namespace tg::TG_ISA
