// Rows that end with a quarter or a half of a strip, as those of 576, 1,152 or 2,880 weights do, share whole ones: the
// tails are copied together, and `quantize` repeats the last activations to match.
#pragma once

#include "formats/reader.h"

namespace tg::TG_ISA {

// Calls `body` with the number of rows that share a strip, as a constant. False if each row has to take its own.
template <class F, class Body>
TG_INLINE bool with_sharers(int64_t columns, Body body) {
  // Narrower vectors skip the parts that a row lacks.
  if constexpr (F::block_size < kStripSize && kLanes >= kGroups / 2) {
    if (columns % kStripSize == kStripSize / 2) return body(Constant<2>{}), true;
    if constexpr (F::block_size < kStripSize / 2) {
      if (columns % kStripSize == kStripSize / 4) return body(Constant<4>{}), true;
    }
  }
  return false;
}

// The tails of up to MostRows rows, as a tile of fewer rows with one strip each.
template <class F, int Sharers, int MostRows>
class SharedTails {
 public:
  TG_INLINE explicit SharedTails(const Streams& streams)
      : rows_(streams.count * streams.first.rows), codebook_(streams.first.codebook) {
    const Tile& tile = streams.first;
    uint8_t* to = blocks_;
    for (int stream = 0; stream < streams.count; ++stream) {
      const uint8_t* first = tile.blocks + stream * streams.apart + tile.columns / kStripSize * kStripBytes<F>;
      for (int row = 0; row < tile.rows; ++row, to += kBytes) std::memcpy(to, first + row * tile.row_bytes, kBytes);
    }
    for (int row = rows_; row % Sharers; ++row) std::memset(blocks_ + row * kBytes, 0, kBytes);
  }

  TG_INLINE Tile tile() const {
    return {blocks_, static_cast<int>(divide_up(rows_, Sharers)), kStripBytes<F>, kStripSize, codebook_};
  }

  // Copies the lanes that the tails add to, from each row's sum to those of `tile`.
  TG_INLINE void gather(const Floats* sums, Floats* shared) const {
    auto* lanes = reinterpret_cast<uint8_t*>(shared);
    for (int row = 0; row < tile().rows * Sharers; ++row) std::memcpy(lanes + row * kSumBytes, sums + row, kSumBytes);
  }

  TG_INLINE void scatter(const Floats* shared, Floats* sums) const {
    const auto* lanes = reinterpret_cast<const uint8_t*>(shared);
    for (int row = 0; row < rows_; ++row)
      std::memcpy(static_cast<void*>(sums + row), lanes + row * kSumBytes, kSumBytes);
  }

 private:
  static constexpr int kBytes = kStripBytes<F> / Sharers, kSumBytes = sizeof(Floats) / Sharers;
  static_assert(MostRows % Sharers == 0);

  alignas(kCacheLine) uint8_t blocks_[MostRows * kBytes];
  int rows_;
  const Codebook* codebook_;
};

}  // namespace tg::TG_ISA
