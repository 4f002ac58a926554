// Dot products with the weights left in their own order, for AVX2.
//
// The other loops give each group a lane, which takes a transposition of every bit plane. Where a format has whole
// bytes, or one scale, it is cheaper to multiply 32 consecutive weights at a time and to transpose only the sums.
#pragma once

#include "formats/ternary.h"
#include "loops/products.h"

namespace tg::TG_ISA {

#if defined(TG_ISA_avx2)

// The dot products of each 16 bytes of four vectors: lane `i` of each segment has that of vector `i`.
template <int Largest>
TG_INLINE Words dot_segments(const Quad& codes, const uint32_t* x) {
  const auto dot = [&](int i) TG_INLINE_LAMBDA {
    return _mm256_madd_epi16(multiply_pairs<Largest>(codes[i], load_words(x + i * kLanes)).v, _mm256_set1_epi16(1));
  };
  const auto pair = [&](int i) TG_INLINE_LAMBDA {
    const __m256i a = dot(i), b = dot(i + 1);
    return as_floats(Words(_mm256_blend_epi32(a, b, 0xcc)) + _mm256_alignr_epi8(b, a, 8)).v;
  };
  const __m256 a = pair(0), b = pair(2);
  return as_words(_mm256_shuffle_ps(a, b, 0x88)) + as_words(_mm256_shuffle_ps(a, b, 0xdd));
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

// A strip of weights, unpacked in their order.
struct OrderedStrip {
  Groups front;  // with the scales of the whole strip
  Quad back;
};

template <class F>
TG_INLINE OrderedStrip unpack_strip_in_order(const Source<F>& source, const uint8_t* strip, int64_t left) {
  static_assert(kJoined<F> == 2, "both parts share their scales");
  const auto unpack = [&](auto first) TG_INLINE_LAMBDA {
    return unpack_in_order(OrderedReader<F, decltype(first)>{source.reader(strip, first)});
  };
  OrderedStrip weights{unpack(Constant<0>{}), unpack(Constant<kLanes>{}).codes};
  cut_off<F>(weights.front, Constant<0>{}, left);
  return weights;
}

template <Coding coding>
TG_INLINE Floats add_products(const OrderedStrip& weights, const Strip& x, int, Floats sum) {
  const auto dots_of = [&](const Quad& codes, int step) TG_INLINE_LAMBDA {
    if constexpr (coding.scale_span == kStripSize / 2) return dot_lanes<coding.largest>(codes, x.codes[step]);
    return dot_segments<coding.largest>(codes, x.codes[step]);
  };
  const Words front = dots_of(weights.front.codes, 0), back = dots_of(weights.back, kSteps / 2);
  Words dots = low_segments(front, back) + high_segments(front, back);
  if constexpr (coding.zero != 0) dots = dots + load_words(x.offsets);
  return add_scaled<coding>(dots, weights.front, x, 0, sum);
}

#endif

}  // namespace tg::TG_ISA
