// Formats whose weights are -d, 0 or d.
#pragma once

#include "formats/k_quants.h"

namespace tg::TG_ISA {

// A byte is a base-3 fraction. Multiplying by a power of three, modulo 256, brings one digit to the front.
TG_INLINE Words leading_trits(Words packed, Words power) {
  const Words even = multiply_halves(packed, power << 8), odd = multiply_halves(packed & 0xff00ff00, power);
  return top_digits(even, 3) | (top_digits(odd, 3) << 8);
}

// Runs of 32, 16 and 4 bytes hold five, five and four planes of digits.
struct TQ1_0 : Format<256> {
  static constexpr int qs = 0, qh = qs + 48, d = qh + 4, block_bytes = d + 2;
  static constexpr Coding coding{.largest = 2, .zero = 1, .scale_span = 128, .activation_span = 128};
  static constexpr bool has_runs_of_32 = true;
  static constexpr uint32_t power(int digit) { return digit ? 3 * power(digit - 1) : 0x00010001; }

  template <int Step>
  static TG_INLINE Words trits(auto in) {
    const Words packed = number<4>(in, PER_GROUP(g == 15 ? qh : qs + 4 * Step + (g < 10 ? 16 * (g % 2) : 32)));
    return leading_trits(packed, constant(in, PER_GROUP(power(g == 15 ? Step : g < 10 ? g / 2 : g - 10))));
  }
  static TG_INLINE Groups unpack(auto in) {
    return {{trits<0>(in), trits<1>(in), trits<2>(in), trits<3>(in)}, float16<d>(in)};
  }
};

struct TQ2_0 : Format<256> {
  static constexpr int qs = 0, d = qs + 64, block_bytes = d + 2;
  static constexpr Coding coding{.largest = 3, .zero = 1, .scale_span = 128, .activation_span = 128};
  static constexpr bool has_runs_of_32 = true;
  static TG_INLINE Groups unpack(auto in) { return {two_bit_planes<qs>(in), float16<d>(in)}; }
};

}  // namespace tg::TG_ISA
