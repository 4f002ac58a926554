// Looks up the entries of a large grid for many strips at a time.
//
// A lookup by permutes costs as much for two strips as for one, and overlaps best in a loop of its own. On Zen 5 that
// makes the product with one token 1.5 times as fast in IQ1, and 1.3 times in IQ2_S. Smaller grids gain nothing.
#pragma once

#include "formats/reader.h"

namespace tg::TG_ISA {

template <class F>
constexpr bool kBatchesLookups = kLanes == kGroups&& F::codebook_entries >= 1024;

// A `Source` that must be given the strips of its tile in order.
template <class F>
class BatchedSource {
 public:
  TG_INLINE explicit BatchedSource(const Tile& tile)
      : source_(*tile.codebook), tile_(tile), last_(tile.blocks + tile.rows * tile.row_bytes - kStripBytes<F>) {}

  TG_INLINE Groups unpack(const uint8_t* strip, Constant<0> first) {
    if (next_ == kBatch) {
      look_up(tile_, strip, at_most((last_ - strip) / kStripBytes<F> + 1, kBatch), entries_);
      next_ = 0;
    }
    return F::unpack(source_.reader(strip, first, &entries_[next_++]));
  }

 private:
  static constexpr int kBatch = 64;

  static TG_NOINLINE void look_up(const Tile& tile, const uint8_t* strips, int count, Words* entries) {
    const Source<F> source(*tile.codebook);
    const auto indices = [&](int i) { return F::indices(source.reader(strips + i * kStripBytes<F>, Constant<0>{})); };
    for (int i = 0; i < count; i += 2) {
      const auto pair =
          lookup_two<F::codebook_entries>(tile.codebook->planes, indices(i), indices(at_most(i + 1, count - 1)));
      entries[i] = pair[0];
      entries[i + 1] = pair[1];
    }
  }

  const Source<F> source_;
  const Tile& tile_;
  const uint8_t* last_;
  int next_ = kBatch;
  Words entries_[kBatch];
};

template <class F>
TG_INLINE auto source_in_order(const Tile& tile) {
  if constexpr (kBatchesLookups<F>)
    return BatchedSource<F>(tile);
  else
    return Source<F>(*tile.codebook);
}

}  // namespace tg::TG_ISA
