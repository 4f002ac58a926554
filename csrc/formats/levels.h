// Formats whose nibbles choose among 16 unevenly spaced levels.
#pragma once

#include "formats/simple.h"

namespace tg::TG_ISA {

struct IQ4_NL : Format<32, 16, 1> {
  static constexpr int d = 0, qs = d + 2, block_bytes = qs + 16;
  static constexpr Coding coding = Q8_0::coding;
  static TG_INLINE Groups unpack(auto in) { return {lookup(in.levels, nibbles<qs>(in)), float16<d>(in)}; }
};

struct IQ4_XS : Format<256, 16, 1> {
  static constexpr int d = 0, scales_h = d + 2, scales_l = scales_h + 2, qs = scales_l + 4, block_bytes = qs + 128;
  static constexpr Coding coding{
      .largest = kFullRange, .zero = kFullRangeZero, .scale_span = 32, .activation_span = 128};
  static TG_INLINE Groups unpack(auto in) {
    const Words scale = field<4, scales_l>(in, PER_GROUP(g / 2)) | field<2, scales_h>(in, PER_GROUP(g / 2)) << 4;
    return {lookup(in.levels, nibbles<qs>(in)), float16<d>(in) * to_floats(scale - 32)};
  }
};

// The FP4 levels are stored doubled, to be integers, so both formats halve their scales.

struct MXFP4 : Format<32, 16, 1> {
  static constexpr int e = 0, qs = e + 1, block_bytes = qs + 16;
  static constexpr Coding coding{.largest = 24, .zero = 12, .scale_span = 32, .activation_span = 32};
  static TG_INLINE Groups unpack(auto in) {
    const Words exponent = number<1>(in, PER_GROUP(e));
    // The scale is 2^(exponent - 128). The second term is the larger for the two exponents that make it subnormal.
    return {lookup(in.levels, nibbles<qs>(in)), as_floats(max_signed((exponent - 1) << 23, (exponent + 1) << 21))};
  }
};

struct NVFP4 : Format<64, 16, 1> {
  static constexpr int d = 0, qs = d + 4, block_bytes = qs + 32;
  static constexpr Coding coding{.largest = 24, .zero = 12, .scale_span = 16, .activation_span = 32};
  static TG_INLINE Groups unpack(auto in) {
    const Words a = number<4>(in, PER_GROUP(qs + 8 * g)), b = number<4>(in, PER_GROUP(qs + 8 * g + 4));
    const Words mask = field_mask(4, 0);
    // An E4M3 scale, read as float16, is 256 times too small. ggml ignores its sign and takes 0x7f for zero.
    const Words e4m3 = number<1>(in, PER_GROUP(d + g));
    const Words unless_7f = (Words(0) - (e4m3 ^ 0x7f)) >> 25;
    return {lookup(in.levels, Quad{a & mask, b & mask, (a >> 4) & mask, (b >> 4) & mask}),
            from_float16((e4m3 & unless_7f) << 7) * 128.0f};
  }
};

}  // namespace tg::TG_ISA
