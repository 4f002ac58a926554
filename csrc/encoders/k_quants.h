// Formats with integer codes and scales in two levels.
#pragma once

#include "encoders/block.h"
#include "encoders/offsets.h"
#include "encoders/rounding.h"
#include "formats/k_quants.h"

namespace tg::TG_ISA::encoders {

// Fits a block with offsets, and writes its `d` and `dmin`.
template <int Top, int Size>
struct Lined {
  Words scales[kStripSize / Size], offsets[kStripSize / Size], codes[kStripSize];

  template <class F>
  Lined(Block<F>& b, float most, Ladder ladder, Sweep sweep) {
    const auto fit = fit_lines<Top, Size>(b, most, ladder, sweep);
    b.put_half(F::d, fit.d.scale);
    b.put_half(F::dmin, fit.d.offset);
    for (int g = 0; g < kStripSize / Size; ++g) {
      scales[g] = round_to_words(fit.n[g].scale), offsets[g] = round_to_words(fit.n[g].offset);
      store_codes<Top>(b.template part<Size>(g), fit.d * fit.n[g], codes + g * Size);
    }
  }
};

inline void pack(Block<Q2_K>& b) {
  const Lined<3, 16> fit(b, 15, {2, 2, 0.4f, false, 1}, {0.75f, 1.15f, 17});
  b.put_all<4, 16>(Q2_K::scales, fit.scales, 16);
  for (int g = 0; g < 16; ++g) b.put(Q2_K::scales + g, 4, 4, fit.offsets[g]);
  b.put_all<2, 32>(Q2_K::qs, fit.codes, 256);
}

inline void pack(Block<Q3_K>& b) {
  const Scaled<16> fit(Integers<-4, 3>{}, b, {-32, 31}, {3, 11, 0.08f, true}, {0.9f, 1.2f, 16});
  b.put_half(Q3_K::d, fit.d);
  b.put_all<4, 8>(Q3_K::scales, fit.scales, 16);
  b.put_all<2, 4>(Q3_K::scales + 8, fit.scales, 16, 4);
  b.put_all<2, 32>(Q3_K::qs, fit.codes, 256);
  b.put_all<1, 32>(Q3_K::hmask, fit.codes, 256, 2);
}

// Four scales and four offsets fill six bits of a byte each. The other four's nibbles follow, topped up by the spare
// bits.
template <class F, int Top>
TG_INLINE void put_six_bit_scales(Block<F>& b, const Lined<Top, 32>& fit) {
  for (int i = 0; i < 4; ++i) {
    b.put(F::scales + i, 0, 8, fit.scales[i] | fit.scales[i + 4] >> 4 << 6);
    b.put(F::scales + 4 + i, 0, 8, fit.offsets[i] | fit.offsets[i + 4] >> 4 << 6);
    b.put(F::scales + 8 + i, 0, 8, (fit.scales[i + 4] & 15) | (fit.offsets[i + 4] & 15) << 4);
  }
}

inline void pack(Block<Q4_K>& b) {
  const Lined<15, 32> fit(b, 63, {4, 3, 0.33f, false, 1}, {0.92f, 1.16f, 31});
  put_six_bit_scales(b, fit);
  b.put_all<4, 32>(Q4_K::qs, fit.codes, 256);
}

inline void pack(Block<Q5_K>& b) {
  const Lined<31, 32> fit(b, 63, {5, 2, 0.4f, false, 1}, {0.97f, 1.12f, 21});
  put_six_bit_scales(b, fit);
  b.put_all<4, 32>(Q5_K::qs, fit.codes, 256);
  b.put_all<1, 32>(Q5_K::qh, fit.codes, 256, 4);
}

inline void pack(Block<Q6_K>& b) {
  Scaled<16> fit(Integers<-32, 31>{}, b, {-128, 127}, {18, 1, 0.016f, true}, {1.0f, 1.15f, 24});
  for (Words& scale : fit.scales) scale = scale ^ 128u;
  b.put_half(Q6_K::d, fit.d);
  b.put_all<8>(Q6_K::scales, fit.scales, 16);
  b.put_all<4, 64>(Q6_K::ql, fit.codes, 256);
  b.put_all<2, 32>(Q6_K::qh, fit.codes, 256, 4);
}

}  // namespace tg::TG_ISA::encoders
