// One token's dot products with the weights left in their own order, for AVX2.
//
// The other loops give each group a lane, which takes a transposition of every bit plane. Where a format has several
// planes, or whole bytes, it is cheaper to multiply 32 consecutive weights at a time and to transpose only the sums.
#pragma once

#include "formats/ternary.h"
#include "loops/products.h"

namespace tg::TG_ISA {

#if defined(TG_ISA_avx2)

template <class F>
constexpr bool kReadsInOrder = F::has_runs_of_32;

// The dot products of each 16 bytes of four vectors: lane `i` of each segment has that of vector `i`.
template <int Largest>
TG_INLINE Words dot_segments(const Quad& codes, const uint32_t* x) {
  // Sums stay 16 bits wide for as long as they fit.
  constexpr int kNarrowSums = Dot<Largest>::kNarrowSteps;
  const auto widened = [](Words a) { return _mm256_madd_epi16(a.v, _mm256_set1_epi16(1)); };
  const auto pair = [&](int i) TG_INLINE_LAMBDA -> Words {
    Words a = multiply_pairs<Largest>(codes[i], load_words(x + i * kLanes));
    Words b = multiply_pairs<Largest>(codes[i + 1], load_words(x + (i + 1) * kLanes));
    if constexpr (kNarrowSums < 2) a = widened(a), b = widened(b);
    const Words own = _mm256_blend_epi32(a.v, b.v, 0xcc), crossed = _mm256_alignr_epi8(b.v, a.v, 8);
    if constexpr (kNarrowSums < 2) return own + crossed;
    const Words sums = _mm256_add_epi16(own.v, crossed.v);
    return kNarrowSums < 4 ? Words(widened(sums)) : sums;
  };
  const __m256 a = as_floats(pair(0)).v, b = as_floats(pair(2)).v;
  const Words even = as_words(_mm256_shuffle_ps(a, b, 0x88)), odd = as_words(_mm256_shuffle_ps(a, b, 0xdd));
  return kNarrowSums < 4 ? even + odd : Words(widened(_mm256_add_epi16(even.v, odd.v)));
}

// Where four vectors share a scale, any lane may take any product.
template <int Largest>
TG_INLINE Words dot_lanes(const Quad& codes, const uint32_t* x) {
  Dot<Largest> dot{0};
  TG_UNROLL
  for (int i = 0; i < kSteps; ++i) dot.add(codes[i], load_words(x + i * kLanes));
  return dot.result();
}

// With this reader, step `s` of a part's codes is the strip's run of 32 weights number `first / 2 + s`. Scales keep
// their lanes.
template <class F, class First>
struct OrderedReader : Reader<F, First> {};

template <class F, class First, class Offset>
TG_INLINE Quad bytes(OrderedReader<F, First> in, Offset) {
  return quad_of([&](auto step) {
    constexpr auto at = [](int group) { return within_strip<F>(group, Offset{}(within_block<F>(group))); };
    constexpr int kGroup = First::value + 2 * decltype(step)::value;
    static_assert(at(kGroup + 1) == at(kGroup) + kGroupSize);
    return load_words(in.strip + at(kGroup));
  });
}

template <int Width, int To = 0, class F, class First, class Offset, class Bit>
TG_INLINE Quad plane(OrderedReader<F, First> in, Offset offset, Bit) {
  const Quad packed = bytes(in, offset);
  return quad_of([&](auto step) {
    constexpr int kFrom = Bit{}(within_block<F>(First::value + 2 * decltype(step)::value));
    return (kFrom >= To ? packed[step] >> (kFrom - To) : packed[step] << (To - kFrom)) & field_mask(Width, To);
  });
}

template <class F, class First>
TG_INLINE Groups unpack_in_order(OrderedReader<F, First> in) {
  return F::unpack(in);
}

// In this order a vector's digits mostly share their power of three, so sums and comparisons of bytes find them.
// Tripling keeps the offset of 128 that signed comparisons need.
template <class First>
TG_INLINE Groups unpack_in_order(OrderedReader<TQ1_0, First> in) {
  const auto tripled = [](Words a) -> Words { return _mm256_add_epi8(_mm256_add_epi8(a.v, a.v), a.v); };
  const auto digits = [](Words a) -> Words {
    const auto is_above = [&](int limit) {
      return _mm256_cmpgt_epi8(a.v, _mm256_set1_epi8(static_cast<char>(limit - 128)));
    };
    return _mm256_abs_epi8(_mm256_add_epi8(is_above(85), is_above(170)));
  };
  const auto offset = [](Words a) -> Words { return _mm256_xor_si256(a.v, _mm256_set1_epi8(-128)); };
  const Words first = offset(load_words(in.strip + TQ1_0::qs));
  const Words second = tripled(first), third = tripled(second), fourth = tripled(third);
  const Floats scale = float16<TQ1_0::d>(in);
  if constexpr (First::value == 0) return {{digits(first), digits(second), digits(third), digits(fourth)}, scale};

  const auto halves = [](Words low, Words high) -> Words { return _mm256_blend_epi32(low.v, high.v, 0xf0); };
  const auto* rest = reinterpret_cast<const __m128i*>(in.strip + TQ1_0::qs + 32);
  const Words sixteen = _mm256_broadcastsi128_si256(_mm_loadu_si128(rest));
  const Words sixth = halves(offset(sixteen), tripled(offset(sixteen))), seventh = tripled(tripled(sixth));
  // The last 16 weights are four digits of each of four bytes.
  uint32_t four;
  std::memcpy(&four, in.strip + TQ1_0::qh, sizeof four);
  const Words last = halves(sixteen, four);
  const Words powers = _mm256_setr_epi16(81, 81, 81, 81, 81, 81, 81, 81, 1, 1, 3, 3, 9, 9, 27, 27);
  return {{digits(tripled(fourth)), digits(sixth), digits(seventh), leading_trits(last, powers)}, scale};
}

// Adds a strip's products to the lanes of `sum`.
template <class F>
TG_INLINE Floats add_strip_in_order(const Source<F>& source, const uint8_t* strip, const Strip& x, int64_t left,
                                    Floats sum) {
  const auto unpack = [&](auto first) TG_INLINE_LAMBDA {
    return unpack_in_order(OrderedReader<F, decltype(first)>{source.reader(strip, first)});
  };
  const Groups even = unpack(Constant<0>{}), odd = unpack(Constant<kLanes>{});
  const auto dots_of = [&](const Quad& codes, int step) TG_INLINE_LAMBDA {
    if constexpr (F::coding.scale_span == kStripSize / 2) return dot_lanes<F::coding.largest>(codes, x.codes[step]);
    return dot_segments<F::coding.largest>(codes, x.codes[step]);
  };
  const Words front = dots_of(even.codes, 0), back = dots_of(odd.codes, kSteps / 2);
  const auto add = [&](Words dots, Groups weights, auto first) TG_INLINE_LAMBDA {
    if constexpr (F::coding.zero != 0) dots = dots + load_words(x.offsets + first);
    cut_off<F>(weights, first, left);
    sum = add_scaled<F::coding>(dots, weights, x, first, sum);
  };
  if constexpr (F::coding.scale_span > kGroupSize) {
    add(low_segments(front, back) + high_segments(front, back), even, Constant<0>{});
  } else {
    add(low_segments(front, back), even, Constant<0>{});
    add(high_segments(front, back), odd, Constant<kLanes>{});
  }
  return sum;
}

#else

template <class F>
constexpr bool kReadsInOrder = false;

template <class F>
Floats add_strip_in_order(const Source<F>&, const uint8_t*, const Strip&, int64_t, Floats);

#endif

}  // namespace tg::TG_ISA
