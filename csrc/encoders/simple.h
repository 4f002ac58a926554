// Formats with plain integer codes and one scale per block.
#pragma once

#include "encoders/block.h"
#include "encoders/offsets.h"
#include "encoders/rounding.h"
#include "formats/simple.h"
#include "formats/ternary.h"

namespace tg::TG_ISA::encoders {

inline void pack(Block<Q1_0>& b) {
  Floats sum = 0.0f, weight = 0.0f;
  Words codes[128];
  // Summing differences from one of the magnitudes keeps equal ones exact.
  const Floats first = absolute(b.values[0]);
  for (int i = 0; i < 128; ++i) {
    sum = multiply_add(b.weights[i], absolute(b.values[i]) - first, sum), weight = weight + b.weights[i];
    codes[i] = (as_words(b.values[i]) >> 31) ^ 1u;
  }
  b.put_half(Q1_0::d, nearest_half(first + sum / weight));
  b.put_all<1>(Q1_0::qs, codes, 128);
}

inline void pack(Block<Q2_0>& b) {
  constexpr Ladder ladder{.inward = 0, .outward = 5, .step = 0.4f, .both_ends = true, .refits = 2};
  b.put_all<2>(Q2_0::qs, with_scale(b, Integers<-1, 2>{}, ladder).items, 64);
}

constexpr Ladder kTernary{.inward = 0, .outward = 7, .step = 0.5f, .refits = 2};

inline void pack(Block<TQ2_0>& b) {
  b.put_all<2, 32>(TQ2_0::qs, with_scale(b, Integers<-1, 1>{}, kTernary).items, 256);
}

inline void pack(Block<TQ1_0>& b) {
  const auto codes = with_scale(b, Integers<-1, 1>{}, kTernary);
  // A byte is a base-3 fraction, rounded up so that its digits survive.
  const auto put_trits = [&](int field, int bytes, int digits, int first) {
    for (int i = 0; i < bytes; ++i) {
      Words number = 0u;
      for (int digit = 0; digit < 5; ++digit)
        number = (number << 1) + number + (digit < digits ? codes[first + digit * bytes + i] : Words(0u));
      b.put(field + i, 0, 8, round_to_words(multiply_add(to_floats(number), 256.0f / 243, 0.498f)));
    }
  };
  put_trits(TQ1_0::qs, 32, 5, 0);
  put_trits(TQ1_0::qs + 32, 16, 5, 160);
  put_trits(TQ1_0::qh, 4, 4, 240);
}

// ggml searches in the next four formats only if it has importance, so without it they have less time.

inline void pack(Block<Q4_0>& b) {
  const Ladder ladder = b.weighted ? Ladder{.inward = 7, .outward = 8, .step = 0.04f, .both_ends = true, .refits = 1}
                                   : Ladder{.inward = 1, .outward = 1, .step = 0.055f, .both_ends = true};
  b.put_all<4, 16>(Q4_0::qs, with_scale(b, Integers<-8, 7>{}, ladder).items, 32);
}

inline void pack(Block<Q5_0>& b) {
  const Ladder ladder = b.weighted ? Ladder{.inward = 11, .outward = 4, .step = 0.02f, .both_ends = true, .refits = 1}
                                   : Ladder{.inward = 3, .outward = 1, .step = 0.033f, .both_ends = true};
  const auto codes = with_scale(b, Integers<-16, 15>{}, ladder);
  b.put_all<4, 16>(Q5_0::qs, codes.items, 32);
  b.put_all<1>(Q5_0::qh, codes.items, 32, 4);
}

template <int Top, class F>
TG_INLINE Array<Words, 32> with_line(Block<F>& b) {
  const Line line = fit_line<Top>(b, b.weighted ? Ladder{.inward = 4, .outward = 3, .step = 0.35f, .refits = 2}
                                                : Ladder{.inward = 0, .outward = 1, .step = 0.4f});
  b.put_half(F::d, line.scale);
  b.put_half(F::m, opposite(line.offset));
  Array<Words, 32> codes;
  store_codes<Top>(b, line, codes.items);
  return codes;
}

inline void pack(Block<Q4_1>& b) { b.put_all<4, 16>(Q4_1::qs, with_line<15>(b).items, 32); }

inline void pack(Block<Q5_1>& b) {
  const auto codes = with_line<31>(b);
  b.put_all<4, 16>(Q5_1::qs, codes.items, 32);
  b.put_all<1>(Q5_1::qh, codes.items, 32, 4);
}

// -128 is left out, as other programs' kernels negate codes.
using Bytes = Integers<-127, 127, 0>;

// The scales are not refitted. The extreme value then lands on a code that is tried, so encoding again loses nothing.
template <class F>
TG_INLINE Floats pack_bytes(Block<F>& b, Words* codes) {
  const Floats extreme = absolute(b.range().extreme());
  Best<Floats> best;
  Floats least = 0.0f;
  for (int top = 127; top > 115; --top) {
    // Subnormal scales are so coarse that rounding could give the last one again.
    const Floats scale = nearest_half(maximum(extreme / static_cast<float>(top), least));
    least = scale + kLeastHalf;
    best.offer(scale, probe<Bytes, 32>({}, b, scale).at(scale));
  }
  b.put_half(F::d, best.value);
  Bytes{}.store(b, best.value, codes);
  b.template put_all<8>(F::qs, codes, 32);
  return best.value;
}

TG_INLINE Words sum_of(const Words* codes, int count) {
  Words sum = 0u;
  for (int i = 0; i < count; ++i) sum = sum + codes[i];
  return sum;
}

inline void pack(Block<Q8_0>& b) {
  Words codes[32];
  pack_bytes(b, codes);
}

inline void pack(Block<Q8_1>& b) {
  Words codes[32];
  const Floats d = pack_bytes(b, codes);
  b.put_half(Q8_1::sum, d * to_floats(sum_of(codes, 32)));
}

inline void pack(Block<Q8_K>& b) {
  const Floats d = absolute(b.range().extreme()) / 127.0f;
  const Floats divisor = blend(Floats(0.0f) < d, d, 1.0f);  // a float32 scale may be too small to have an inverse
  Words codes[256];
  for (int i = 0; i < 256; ++i) codes[i] = round_to_words(clamp(b.values[i] / divisor, -127.0f, 127.0f));
  b.put(Q8_K::d, 0, 32, as_words(d));
  b.put_all<8>(Q8_K::qs, codes, 256);
  for (int g = 0; g < 16; ++g) b.put(Q8_K::sums, 16 * g, 16, sum_of(codes + 16 * g, 16) & 0xffff);
}

}  // namespace tg::TG_ISA::encoders
