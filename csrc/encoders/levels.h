// Formats whose codes are sixteen uneven levels.
#pragma once

#include "encoders/block.h"
#include "encoders/rounding.h"
#include "formats/levels.h"

namespace tg::TG_ISA::encoders {

inline void pack(Block<IQ4_NL>& b) {
  constexpr Ladder ladder{.inward = 7, .outward = 5, .step = 0.055f, .both_ends = true, .refits = 1};
  b.put_all<4, 16>(IQ4_NL::qs, with_scale(b, Levels(b.codebook), ladder).items, 32);
}

inline void pack(Block<IQ4_XS>& b) {
  constexpr Ladder ladder{.inward = 7, .outward = 5, .step = 0.055f, .both_ends = true};
  constexpr Sweep sweep{.first = 0.95f, .last = 1.2f, .count = 32};
  const Scaled<32> fit(Levels(b.codebook), b, {.lowest = -32, .highest = 31}, ladder, sweep);
  b.put_half(IQ4_XS::d, fit.d);
  b.put_all<4>(IQ4_XS::scales_l, fit.scales, 8);
  b.put_all<2>(IQ4_XS::scales_h, fit.scales, 8, 4);
  b.put_all<4, 16>(IQ4_XS::qs, fit.codes, 256);
}

// The scale is 2^(e - 128). It spans all of float32, so the fit is in units of the largest scale worth trying.
inline void pack(Block<MXFP4>& b) {
  const Levels levels(b.codebook);
  // At this exponent the extreme value is from 4 to 8 steps, out of 12. A higher one could round up to infinity.
  const Floats top = clamp(to_floats(as_words(absolute(b.range().extreme())) >> 23) - 1.0f, 2.0f, 252.0f);
  const Floats inverse = as_floats((Words(255u) - round_to_words(top)) << 23);
  Floats values[32];
  for (int i = 0; i < 32; ++i) values[i] = b.values[i] * inverse;
  const Group<32> group{values, b.weights};
  Best<Array<Floats, 2>> best;
  for (int down = 0; down < 3; ++down) {
    const Floats scale = 1.0f / static_cast<float>(1 << down);
    best.offer({top - static_cast<float>(down), scale}, probe(levels, group, scale).at(scale));
  }
  Words codes[32];
  levels.store(group, best.value[1], codes);
  b.put(MXFP4::e, 0, 8, round_to_words(best.value[0]));
  b.put_all<4, 16>(MXFP4::qs, codes, 32);
}

// A scale is half an unsigned E4M3 number, which is a float16 moved down 7 bits, with its bias 8 lower.
inline void pack(Block<NVFP4>& b) {
  const Levels levels(b.codebook);
  for (int g = 0; g < 4; ++g) {
    const Group<16> group = b.part<16>(g);
    const Floats first = to_floats(to_float16(absolute(group.range().extreme()) / (128 * levels.highest)) >> 7);
    Best<Array<Floats, 2>> best;
    for (int step = -3; step <= 8; ++step) {  // eight steps double the scale
      const Floats byte = clamp(first + static_cast<float>(step), 0.0f, 126.0f);
      const Floats scale = from_float16(round_to_words(byte) << 7) * 128.0f;
      best.offer({byte, scale}, probe(levels, group, scale).at(scale));
    }
    Words codes[16];
    levels.store(group, best.value[1], codes);
    b.put(NVFP4::d + g, 0, 8, round_to_words(best.value[0]));
    b.put_all<4, 8>(NVFP4::qs + 8 * g, codes, 16);
  }
}

}  // namespace tg::TG_ISA::encoders
