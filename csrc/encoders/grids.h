// Formats that look up runs of four or eight weights in a grid.
#pragma once

#include "encoders/block.h"
#include "encoders/nearest.h"
#include "formats/grids.h"

namespace tg::TG_ISA::encoders {

constexpr Sweep kGridSweep{.first = 0.7f, .last = 1.2f, .count = 24};

// The odd multiples of `step`, up to the one numbered `highest`.
constexpr Multipliers odd_multiples(float highest, float step) {
  return {.lowest = 0, .highest = highest, .unit = 2 * step, .base = step};
}

inline void pack(Block<IQ1_S>& b) {
  constexpr Ladder ladder{.inward = 0, .outward = 2, .step = 0.8f};
  const Scaled<32, 8> fit(NudgedGrid<IQ1_S, 32>(b.codebook), b, odd_multiples(7, 1), ladder, kGridSweep);
  b.put_half(IQ1_S::d, fit.d);
  b.put_all<8>(IQ1_S::qs, fit.codes, 32);
  for (int i = 0; i < 32; ++i) b.put(IQ1_S::qh + i / 4 * 2, i % 4 * 3, 3, (fit.codes[i] >> 8) & 7);
  for (int g = 0; g < 8; ++g) b.put(IQ1_S::qh + 2 * g, 12, 4, fit.scales[g] | ((fit.codes[4 * g] >> 11) << 3));
}

inline void pack(Block<IQ1_M>& b) {
  constexpr Ladder ladder{.inward = 0, .outward = 2, .step = 0.6f};
  const Scaled<16, 8> fit(NudgedGrid<IQ1_M, 8>(b.codebook), b, odd_multiples(7, 1), ladder, kGridSweep);
  b.put_all<8>(IQ1_M::qs, fit.codes, 32);
  b.put_all<4>(IQ1_M::qh, fit.codes, 32, 8);
  for (int g = 0; g < 16; ++g) b.put(IQ1_M::scales + g / 4 * 2, g % 4 * 3, 3, fit.scales[g]);
  for (int i = 0; i < 4; ++i) b.put(IQ1_M::scales + 2 * i, 12, 4, (to_float16(fit.d) >> (4 * i)) & 15);
}

// A word of four runs of seven signs and then the scale. `codes` has an item for each PerCode values.
template <int PerCode, class F>
TG_INLINE void put_signs_and_scale(Block<F>& b, int field, const Scaled<32, PerCode>& fit, int g) {
  for (int i = 0; i < 4; ++i) b.put(field, 7 * i, 7, (fit.codes[(32 * g + 8 * i) / PerCode] >> 16) & 127);
  b.put(field, 28, 4, fit.scales[g]);
}

inline void pack(Block<IQ2_XXS>& b) {
  constexpr Ladder ladder{.inward = 3, .outward = 6, .step = 0.12f};
  const Scaled<32, 8> fit(SignedGrid<IQ2_XXS, true>(b.codebook), b, odd_multiples(15, 0.125f), ladder, kGridSweep);
  b.put_half(IQ2_XXS::d, fit.d);
  for (int g = 0; g < 8; ++g) {
    b.put_all<8>(IQ2_XXS::qs + 8 * g, fit.codes + 4 * g, 4);
    put_signs_and_scale(b, IQ2_XXS::qs + 8 * g + 4, fit, g);
  }
}

inline void pack(Block<IQ2_XS>& b) {
  constexpr Ladder ladder{.inward = 2, .outward = 4, .step = 0.15f};
  const Scaled<16, 8> fit(SignedGrid<IQ2_XS, true>(b.codebook), b, odd_multiples(15, 0.125f), ladder, kGridSweep);
  b.put_half(IQ2_XS::d, fit.d);
  for (int i = 0; i < 32; ++i)
    b.put(IQ2_XS::qs + 2 * i, 0, 16, (fit.codes[i] & 511) | (((fit.codes[i] >> 16) & 127) << 9));
  b.put_all<4>(IQ2_XS::scales, fit.scales, 16);
}

inline void pack(Block<IQ2_S>& b) {
  constexpr Ladder ladder{.inward = 2, .outward = 4, .step = 0.15f};
  const Scaled<16, 8> fit(SignedGrid<IQ2_S, false>(b.codebook), b, odd_multiples(15, 0.125f), ladder, kGridSweep);
  b.put_half(IQ2_S::d, fit.d);
  b.put_all<8>(IQ2_S::qs, fit.codes, 32);
  b.put_all<2>(IQ2_S::qh, fit.codes, 32, 8);
  b.put_all<8>(IQ2_S::signs, fit.codes, 32, 16);
  b.put_all<4>(IQ2_S::scales, fit.scales, 16);
}

inline void pack(Block<IQ3_XXS>& b) {
  constexpr Ladder ladder{.inward = 4, .outward = 5, .step = 0.09f};
  const Scaled<32, 4> fit(SignedGrid<IQ3_XXS, true>(b.codebook), b, odd_multiples(15, 0.25f), ladder, kGridSweep);
  b.put_half(IQ3_XXS::d, fit.d);
  b.put_all<8>(IQ3_XXS::qs, fit.codes, 64);
  for (int g = 0; g < 8; ++g) put_signs_and_scale(b, IQ3_XXS::signs + 4 * g, fit, g);
}

inline void pack(Block<IQ3_S>& b) {
  constexpr Ladder ladder{.inward = 4, .outward = 5, .step = 0.09f};
  const Scaled<32, 4> fit(SignedGrid<IQ3_S, false>(b.codebook), b, odd_multiples(15, 1), ladder, kGridSweep);
  b.put_half(IQ3_S::d, fit.d);
  b.put_all<8>(IQ3_S::qs, fit.codes, 64);
  b.put_all<1>(IQ3_S::qh, fit.codes, 64, 8);
  for (int i = 0; i < 32; ++i) b.put(IQ3_S::signs + i, 0, 8, fit.codes[2 * i] >> 16);
  b.put_all<4>(IQ3_S::scales, fit.scales, 8);
}

}  // namespace tg::TG_ISA::encoders
