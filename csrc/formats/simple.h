// Formats with plain integer codes and one scale per block.
#pragma once

#include "formats/reader.h"

namespace tg::TG_ISA {

// Sixteen bytes whose low nibbles are the first group and whose high nibbles are the second.
template <int Start, class In>
TG_INLINE Quad nibbles(In in) {
  return plane<4>(in, PER_GROUP(Start + 16 * (g / 2)), PER_GROUP(4 * (g % 2)));
}

template <int Start, class In>
TG_INLINE Quad fifth_bits(In in) {
  return sequence<1, 4>(number<4>(in, PER_GROUP(Start)) >> constant(in, PER_GROUP(16 * g)));  // one gather for both
}

template <int Start, class In>
TG_INLINE Quad signed_bytes(In in) {
  const Quad codes = bytes(in, PER_GROUP(Start + 16 * g));
  return quad_of([&](auto step) { return codes[step] ^ in_each_byte(kFullRangeZero); });
}

struct Q1_0 : Format<128> {
  static constexpr int d = 0, qs = d + 2, block_bytes = qs + 16;
  static constexpr Coding coding{.largest = 2, .zero = 1, .scale_span = 32, .activation_span = 32};
  static TG_INLINE Groups unpack(auto in) {
    return {sequence<1, 1>(number<2>(in, PER_GROUP(qs + 2 * g))), float16<d>(in)};
  }
};

struct Q2_0 : Format<64> {
  static constexpr int d = 0, qs = d + 2, block_bytes = qs + 16;
  static constexpr Coding coding{.largest = 3, .zero = 1, .scale_span = 32, .activation_span = 32};
  static TG_INLINE Groups unpack(auto in) {
    return {sequence<2>(number<4>(in, PER_GROUP(qs + 4 * g))), float16<d>(in)};
  }
};

struct Q4_0 : Format<32> {
  static constexpr int d = 0, qs = d + 2, block_bytes = qs + 16;
  static constexpr Coding coding{.largest = 15, .zero = 8, .scale_span = 32, .activation_span = 32};
  static TG_INLINE Groups unpack(auto in) { return {nibbles<qs>(in), float16<d>(in)}; }
};

struct Q4_1 : Format<32> {
  static constexpr int d = 0, m = d + 2, qs = m + 2, block_bytes = qs + 16;
  static constexpr Coding coding{.largest = 15, .has_offset = true, .scale_span = 32, .activation_span = 32};
  static TG_INLINE Groups unpack(auto in) { return {nibbles<qs>(in), float16<d>(in), float16<m>(in)}; }
};

struct Q5_0 : Format<32> {
  static constexpr int d = 0, qh = d + 2, qs = qh + 4, block_bytes = qs + 16;
  static constexpr Coding coding{.largest = 31, .zero = 16, .scale_span = 32, .activation_span = 32};
  static TG_INLINE Groups unpack(auto in) { return {nibbles<qs>(in) | fifth_bits<qh>(in), float16<d>(in)}; }
};

struct Q5_1 : Format<32> {
  static constexpr int d = 0, m = d + 2, qh = m + 2, qs = qh + 4, block_bytes = qs + 16;
  static constexpr Coding coding{.largest = 31, .has_offset = true, .scale_span = 32, .activation_span = 32};
  static TG_INLINE Groups unpack(auto in) {
    return {nibbles<qs>(in) | fifth_bits<qh>(in), float16<d>(in), float16<m>(in)};
  }
};

struct Q8_0 : Format<32> {
  static constexpr int d = 0, qs = d + 2, block_bytes = qs + 32;
  static constexpr Coding coding{
      .largest = kFullRange, .zero = kFullRangeZero, .scale_span = 32, .activation_span = 32};
  static constexpr bool has_runs_of_32 = true;
  static TG_INLINE Groups unpack(auto in) { return {signed_bytes<qs>(in), float16<d>(in)}; }
};

struct Q8_1 : Format<32> {
  static constexpr int d = 0, sum = d + 2, qs = sum + 2, block_bytes = qs + 32;
  static constexpr Coding coding = Q8_0::coding;
  static constexpr bool has_runs_of_32 = true;
  static TG_INLINE Groups unpack(auto in) { return {signed_bytes<qs>(in), float16<d>(in)}; }
};

struct Q8_K : Format<256> {
  static constexpr int d = 0, qs = d + 4, sums = qs + 256, block_bytes = sums + 32;
  static constexpr Coding coding = Q8_0::coding;
  static constexpr bool has_runs_of_32 = true;
  static TG_INLINE Groups unpack(auto in) { return {signed_bytes<qs>(in), read<float>(in.strip + d)}; }
};

}  // namespace tg::TG_ISA
