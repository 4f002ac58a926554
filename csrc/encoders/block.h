// What each format's `pack` is given.
#pragma once

#include "encoders/scales.h"

namespace tg::TG_ISA::encoders {

template <class F>
struct Block : Group<F::block_size>, Packed<F::block_bytes> {
  Block(Group<F::block_size> group, const Dense& dense)
      : Group<F::block_size>(group), weighted(dense.importance != nullptr), codebook(*dense.codebook) {}

  bool weighted;
  const Codebook& codebook;
};

// A block's scales in two levels, and what the rounder stores for each PerCode values.
template <int Size, int PerCode = 1>
struct Scaled {
  static constexpr int kCount = kStripSize / Size;
  Floats d;
  Words scales[kCount], codes[kStripSize / PerCode];  // each multiplier counts from the lowest

  template <class Rounder>
  Scaled(const Rounder& rounder, Group<kStripSize> block, Multipliers multipliers, Ladder ladder, Sweep sweep) {
    const auto fit = fit_scales<Size>(rounder, block, multipliers, ladder, sweep);
    d = fit.d;
    for (int g = 0; g < kCount; ++g) {
      scales[g] = round_to_words(fit.n[g] - multipliers.lowest);
      rounder.store(block.part<Size>(g), d * multipliers.of(fit.n[g]), codes + g * Size / PerCode);
    }
  }
};

// Fits and writes the block's one float16 scale, and returns the codes.
template <class F, class Rounder>
TG_INLINE Array<Words, F::block_size> with_scale(Block<F>& block, const Rounder& rounder, Ladder ladder) {
  const Floats d = fit_scale(rounder, block, ladder);
  block.put_half(F::d, d);
  Array<Words, F::block_size> codes;
  rounder.store(block, d, codes.items);
  return codes;
}

}  // namespace tg::TG_ISA::encoders
