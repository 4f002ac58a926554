// Looks up the entries of a large grid for many strips at a time.
//
// A lookup by permutes costs as much for two strips as for one, and overlaps best in a loop of its own. On Zen 5 that
// makes the product with one token 1.5 times as fast in IQ1, and 1.3 times in IQ2_S. Smaller grids gain nothing.
#pragma once

#include <type_traits>

#include "formats/reader.h"

namespace tg::TG_ISA {

#if defined(TG_ISA_avx512)  // the only layer that has `lookup_two`

// A `Source` that must be given the strips of its tile in order, row by row.
template <class F>
class BatchedSource {
 public:
  TG_INLINE explicit BatchedSource(const Tile& tile) : source_(*tile.codebook), batch_(tile) {}

  TG_INLINE Groups unpack(const uint8_t* strip, Constant<0> first) {
    if (used_ == kBatch) {
      batch_.advance();
      used_ = 0;
    }
    return F::unpack(source_.reader(strip, first, &batch_.entries[used_++]));
  }

 private:
  static constexpr int kBatch = 64;

  struct Batch {
    const Tile& tile;
    int64_t next_row = 0, next_strip = 0;
    Words entries[kBatch];

    explicit Batch(const Tile& whole) : tile(whole) {}

    TG_NOINLINE void advance() {
      const Source<F> source(*tile.codebook);
      const Tile own = tile;  // a copy, since a store of vectors may alias anything
      int64_t row = next_row, strip = next_strip;
      const auto next_indices = [&]() -> Words {
        if (row == own.rows) return 0;
        const uint8_t* at = own.blocks + row * own.row_bytes + strip * kStripBytes<F>;
        if (++strip * kStripSize == own.columns) strip = 0, ++row;
        return F::indices(source.reader(at, Constant<0>{}));
      };
      for (int i = 0; i < kBatch && row < own.rows; i += 2) {
        const Words first = next_indices(), second = next_indices();
        const auto pair = lookup_two<F::codebook_entries>(own.codebook->planes, first, second);
        entries[i] = pair[0];
        entries[i + 1] = pair[1];
      }
      next_row = row, next_strip = strip;
    }
  };

  const Source<F> source_;
  Batch batch_;
  int used_ = kBatch;
};

template <class F>
using SourceInOrder = std::conditional_t<(F::codebook_entries >= 1024), BatchedSource<F>, Source<F>>;

#else

template <class F>
using SourceInOrder = Source<F>;

#endif

}  // namespace tg::TG_ISA
