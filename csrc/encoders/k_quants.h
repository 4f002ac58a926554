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
  constexpr Ladder ladder{.inward = 2, .outward = 2, .step = 0.4f, .refits = 1};
  constexpr Sweep sweep{.first = 0.75f, .last = 1.15f, .count = 17};
  const Lined<3, 16> fit(b, /*most=*/15, ladder, sweep);
  b.put_all<4, 16>(Q2_K::scales, fit.scales, 16);
  for (int g = 0; g < 16; ++g) b.put(Q2_K::scales + g, 4, 4, fit.offsets[g]);
  b.put_all<2, 32>(Q2_K::qs, fit.codes, 256);
}

inline void pack(Block<Q3_K>& b) {
  constexpr Ladder ladder{.inward = 3, .outward = 11, .step = 0.08f, .both_ends = true};
  constexpr Sweep sweep{.first = 0.9f, .last = 1.2f, .count = 16};
  const Scaled<16> fit(Integers<-4, 3>{}, b, {.lowest = -32, .highest = 31}, ladder, sweep);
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
    b.put(F::scales + i, 0, 8, fit.scales[i] | ((fit.scales[i + 4] >> 4) << 6));
    b.put(F::scales + 4 + i, 0, 8, fit.offsets[i] | ((fit.offsets[i + 4] >> 4) << 6));
    b.put(F::scales + 8 + i, 0, 8, (fit.scales[i + 4] & 15) | ((fit.offsets[i + 4] & 15) << 4));
  }
}

inline void pack(Block<Q4_K>& b) {
  constexpr Ladder ladder{.inward = 4, .outward = 3, .step = 0.33f, .refits = 1};
  constexpr Sweep sweep{.first = 0.92f, .last = 1.16f, .count = 31};
  const Lined<15, 32> fit(b, /*most=*/63, ladder, sweep);
  put_six_bit_scales(b, fit);
  b.put_all<4, 32>(Q4_K::qs, fit.codes, 256);
}

inline void pack(Block<Q5_K>& b) {
  constexpr Ladder ladder{.inward = 5, .outward = 2, .step = 0.4f, .refits = 1};
  constexpr Sweep sweep{.first = 0.97f, .last = 1.12f, .count = 21};
  const Lined<31, 32> fit(b, /*most=*/63, ladder, sweep);
  put_six_bit_scales(b, fit);
  b.put_all<4, 32>(Q5_K::qs, fit.codes, 256);
  b.put_all<1, 32>(Q5_K::qh, fit.codes, 256, 4);
}

inline void pack(Block<Q6_K>& b) {
  constexpr Ladder ladder{.inward = 18, .outward = 1, .step = 0.016f, .both_ends = true};
  constexpr Sweep sweep{.first = 1.0f, .last = 1.15f, .count = 24};
  Scaled<16> fit(Integers<-32, 31>{}, b, {.lowest = -128, .highest = 127}, ladder, sweep);
  for (Words& scale : fit.scales) scale = scale ^ 128u;
  b.put_half(Q6_K::d, fit.d);
  b.put_all<8>(Q6_K::scales, fit.scales, 16);
  b.put_all<4, 64>(Q6_K::ql, fit.codes, 256);
  b.put_all<2, 32>(Q6_K::qh, fit.codes, 256, 4);
}

}  // namespace tg::TG_ISA::encoders
