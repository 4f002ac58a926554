// The K formats: blocks of 256 whose groups have small integer scales, with codes stored in bit planes.
#pragma once

#include "formats/reader.h"

namespace tg::TG_ISA {

// Each run of 32 bytes holds 128 weights, as four planes of two bits.
template <int Start, int To = 0, class In>
TG_INLINE Quad two_bit_planes(In in) {
  return plane<2, To>(in, PER_GROUP(Start + 32 * (g / 8) + 16 * (g % 2)), PER_GROUP(2 * (g / 2 % 4)));
}

// 32 bytes hold 256 weights, as eight planes of one bit.
template <int Start, int To, class In>
TG_INLINE Quad one_bit_planes(In in) {
  return plane<1, To>(in, PER_GROUP(Start + 16 * (g % 2)), PER_GROUP(g / 2));
}

// Each run of Run bytes holds twice as many weights: the low nibbles, then the high ones.
template <int Start, int Run, class In>
TG_INLINE Quad nibble_planes(In in) {
  return plane<4>(in, PER_GROUP(Start + 8 * g / Run * Run + 16 * g % Run), PER_GROUP(16 * g / Run % 2 * 4));
}

TG_INLINE Floats negated(Floats a) { return as_floats(as_words(a) ^ 0x80000000); }

// What a block's `d` and `dmin` are multiplied by, in each group.
struct IntegerScales {
  Words scale, minimum;
};

// Twelve bytes hold a 6-bit scale and minimum for each 32 weights. The first four pairs fill the low six bits of bytes
// 0-3 and 4-7. The other four have their low nibbles in bytes 8-11, and their top bits in what the first left free.
template <class F, class In>
TG_INLINE IntegerScales six_bit_scales(In in) {
  const Words packed = pick(in, PER_BYTE(F::scales + g / 2 + (g < 8 ? 4 * (i / 2) : i % 2 ? 2 * i - 6 : 4)));
  const Words low = packed >> constant(in, PER_GROUP(g < 8 ? 16 : 20));
  const Words top = packed >> constant(in, PER_GROUP(g < 8 ? 8 : 10));
  return {(packed & 0x0f) | (top & 0x30), (low & 0x0f) | ((top >> 16) & 0x30)};
}

template <class F, class In>
TG_INLINE Groups with_six_bit_scales(In in, Quad codes) {
  const auto [scale, minimum] = six_bit_scales<F>(in);
  return {codes, float16<F::d>(in) * to_floats(scale), negated(float16<F::dmin>(in)) * to_floats(minimum)};
}

struct KFormat : Format<256> {
  static constexpr bool has_integer_scales = true;
};

struct Q2_K : KFormat {
  static constexpr int scales = 0, qs = scales + 16, d = qs + 64, dmin = d + 2, block_bytes = dmin + 2;
  static constexpr Coding coding{.largest = 3, .has_offset = true, .scale_span = 16, .activation_span = 128};
  static TG_INLINE Groups unpack(auto in) {
    const Words both = number<1>(in, PER_GROUP(scales + g));
    return {two_bit_planes<qs>(in), float16<d>(in) * to_floats(both & 15),
            negated(float16<dmin>(in)) * to_floats(both >> 4)};
  }
};

struct Q3_K : KFormat {
  static constexpr int hmask = 0, qs = hmask + 32, scales = qs + 64, d = scales + 12, block_bytes = d + 2;
  static constexpr Coding coding{.largest = 7, .zero = 4, .scale_span = 16, .activation_span = 128};
  static TG_INLINE Groups unpack(auto in) {
    const Words low = field<4, scales>(in, PER_GROUP(g % 8 * 2 + g / 8));
    const Words top = field<2, scales + 8>(in, PER_GROUP(g % 4 * 4 + g / 4));
    return {two_bit_planes<qs>(in) | one_bit_planes<hmask, 2>(in), float16<d>(in) * to_floats((low | (top << 4)) - 32)};
  }
};

struct Q4_K : KFormat {
  static constexpr int d = 0, dmin = d + 2, scales = dmin + 2, qs = scales + 12, block_bytes = qs + 128;
  static constexpr Coding coding{.largest = 15, .has_offset = true, .scale_span = 32, .activation_span = 128};
  static TG_INLINE Groups unpack(auto in) { return with_six_bit_scales<Q4_K>(in, nibble_planes<qs, 32>(in)); }
};

struct Q5_K : KFormat {
  static constexpr int d = 0, dmin = d + 2, scales = dmin + 2, qh = scales + 12, qs = qh + 32, block_bytes = qs + 128;
  static constexpr Coding coding{.largest = 31, .has_offset = true, .scale_span = 32, .activation_span = 128};
  static TG_INLINE Groups unpack(auto in) {
    return with_six_bit_scales<Q5_K>(in, nibble_planes<qs, 32>(in) | one_bit_planes<qh, 4>(in));
  }
};

struct Q6_K : KFormat {
  static constexpr int ql = 0, qh = ql + 128, scales = qh + 64, d = scales + 16, block_bytes = d + 2;
  static constexpr Coding coding{.largest = 63, .zero = 32, .scale_span = 16, .activation_span = 128};
  static TG_INLINE Groups unpack(auto in) {
    const Words scale = pick(in, PER_BYTE(i == 3 ? scales + g : kNoByte));  // in the top byte, which keeps its sign
    return {nibble_planes<ql, 64>(in) | two_bit_planes<qh, 4>(in), float16<d>(in) * 0x1p-24f * to_floats(scale)};
  }
};

}  // namespace tg::TG_ISA
