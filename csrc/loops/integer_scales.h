// The K formats' products on AVX2, for one token and for a few.
//
// The other loops give each group a 32-bit lane, which takes a full transposition of the weights. Here a group fills a
// quarter of a vector, which takes half of one. The multiplication that widens the 16-bit sums also applies the groups'
// integer scales, so a whole strip is summed before it becomes floats.
#pragma once

#include "formats/k_quants.h"
#include "loops/products.h"

namespace tg::TG_ISA {

#if defined(TG_ISA_avx2)

constexpr int kQuarter = 8;                                // bytes in a quarter of a vector
constexpr int kStripVectors = kStripSize / sizeof(Words);  // vectors of codes in a strip

// The first column in a quarter of a vector. Consecutive vectors continue the same four spans, until those end.
constexpr int column_at(int scale_span, int vector, int quarter) {
  const int steps = scale_span / kQuarter, within = vector / steps * 32 + vector % steps * kQuarter;
  return within + (scale_span == 32 ? 64 * quarter : 128 * (quarter % 2) + 16 * (quarter / 2));
}

// With this reader, step `s` of a part's codes is the strip's vector number `first / 2 + s`. Scales keep their lanes.
template <class F, class First>
struct QuarterReader : Reader<F, First> {};

template <class F, class First>
constexpr int group_in(int step, int quarter) {
  return column_at(F::coding.scale_span, First::value / 2 + step, quarter) / kGroupSize;
}

template <class F, class First, class Offset>
TG_INLINE Quad bytes(QuarterReader<F, First> in, Offset) {
  return quad_of([&](auto step) {
    constexpr auto at = [](int quarter) { return Offset{}(group_in<F, First>(decltype(step)::value, quarter)); };
    // A broadcast and a blend are cheaper than an insertion.
    const auto two_groups = [&](int low, int high) TG_INLINE_LAMBDA {
      if (high == low + kGroupSize) return load_256(in.strip + low);
      const __m256i first = repeat_segment(in.strip + low).v;
      return high == low ? first : _mm256_blend_epi32(first, repeat_segment(in.strip + high).v, 0xf0);
    };
    const __m256i even = two_groups(at(0), at(2)), odd = two_groups(at(1), at(3));
    return Words(step % 2 ? _mm256_unpackhi_epi64(even, odd) : _mm256_unpacklo_epi64(even, odd));
  });
}

template <int Width, int To = 0, class F, class First, class Offset, class Bit>
TG_INLINE Quad plane(QuarterReader<F, First> in, Offset offset, Bit) {
  const Quad packed = bytes(in, offset);
  return quad_of([&](auto step) {
    constexpr auto bit = [](int quarter) { return Bit{}(group_in<F, First>(decltype(step)::value, quarter)); };
    // The first shift is the same for all planes of these bytes, so it is done once.
    constexpr int kFrom = bit(0), b = bit(1) - kFrom, c = bit(2) - kFrom, d = bit(3) - kFrom;
    Words aligned = packed[step];
    if constexpr (b || c || d) aligned = aligned >> Words(_mm256_setr_epi32(0, 0, b, b, c, c, d, d));
    return (kFrom >= To ? aligned >> (kFrom - To) : aligned << (To - kFrom)) & field_mask(Width, To);
  });
}

// Formats with a scale for each 16 weights hold them in 16-bit lanes: the even groups', then the odd ones'.
// A 32-bit lane thus has two groups. This is the first, given the group that a plain reader would have there.
constexpr int first_of_pair(int g) { return g % 8 * 2 + g / 8; }

// One byte for each group, in the low byte of its 16-bit lane, or with `Byte` 1 in the high one.
template <int Byte = 0, class In, class Offset>
TG_INLINE Words group_bytes(In in, Offset) {
  return pick(in, PER_BYTE(i % 2 == Byte ? Offset{}(first_of_pair(g) + i - Byte) : kNoByte));
}

// Those with a scale for each 32 have them in 32-bit lanes, as in the other loops.
template <class F, class First>
TG_INLINE IntegerScales integer_scales(Reader<F, First> in) {
  return six_bit_scales<F>(in);
}

template <class First>
TG_INLINE IntegerScales integer_scales(Reader<Q2_K, First> in) {
  const Words both = group_bytes(in, PER_GROUP(Q2_K::scales + g));
  return {both & 0x000f000f, (both >> 4) & 0x000f000f};
}

template <class First>
TG_INLINE IntegerScales integer_scales(Reader<Q3_K, First> in) {
  const Words low = group_bytes(in, PER_GROUP(Q3_K::scales + g % 8));
  const Words top = group_bytes(in, PER_GROUP(Q3_K::scales + 8 + g % 4));
  const Words scale = ((low >> constant(in, PER_GROUP(first_of_pair(g) / 8 * 4))) & 0x000f000f) |
                      (((top << 4) >> constant(in, PER_GROUP(first_of_pair(g) / 4 * 2))) & 0x00300030);
  return {_mm256_sub_epi16(scale.v, _mm256_set1_epi16(32)), 0};
}

template <class First>
TG_INLINE IntegerScales integer_scales(Reader<Q6_K, First> in) {
  return {_mm256_srai_epi16(group_bytes<1>(in, PER_GROUP(Q6_K::scales + g)).v, 8), 0};
}

// Fills each quarter with the scale of its span number `index`.
template <int ScaleSpan>
TG_INLINE Words scales_of_quarters(Words scales, int index) {
  static constexpr auto sources = tabulate<uint8_t, kStripSize * kQuarter / ScaleSpan>([](int i) {
    const int run = column_at(ScaleSpan, i / 32 * ScaleSpan / kQuarter, i % 32 / kQuarter) / 32;
    return (ScaleSpan == 32 ? run % 4 * 4 : run * 2) + i % 2;
  });
  return lookup(scales, load_words(&sources[32 * index]));
}

TG_INLINE Words multiply_and_widen(Words a, Words b) { return _mm256_madd_epi16(a.v, b.v); }

// Lays out a strip of activations, given its codes in order. With spans of 16, the groups' sums take 16-bit lanes.
template <int ScaleSpan>
TG_INLINE void arrange_in_quarters(Strip& strip, Constant<ScaleSpan>) {
  const Strip plain = strip;
  const auto* from = reinterpret_cast<const uint8_t*>(plain.codes);
  auto* to = reinterpret_cast<uint8_t*>(strip.codes);
  TG_UNROLL
  for (int i = 0; i < 4 * kStripVectors; ++i)
    std::memcpy(to + i * kQuarter, from + column_at(ScaleSpan, i / 4, i % 4), kQuarter);
  if constexpr (ScaleSpan == kGroupSize) {
    const __m256i sums = _mm256_packs_epi32(load_256(plain.offsets), load_256(plain.offsets + kLanes));
    store_256(strip.offsets, _mm256_permute4x64_epi64(sums, 0xd8));
    for (int lane = 0; lane < kLanes; ++lane) strip.scales[lane] = plain.scales[position_of(first_of_pair(2 * lane))];
  }
}

// A strip of weights, unpacked.
template <Coding coding>
struct Quarters {
  static constexpr int kSpanSteps = coding.scale_span / kQuarter;

  Words codes[kStripVectors];
  Words scales[kStripVectors / kSpanSteps];
  Floats d, dmin;  // With spans of 32, each lane of `dmin` includes its span's minimum.
  Words offsets;   // With spans of 16: each group's minimum, or its scale times the zero.
};

template <class F>
TG_INLINE Quarters<F::coding> unpack_in_quarters(const Source<F>& source, const uint8_t* strip) {
  constexpr Coding coding = F::coding;
  constexpr int kSpanSteps = Quarters<coding>::kSpanSteps;
  const auto in = source.reader(strip, Constant<0>{});
  const IntegerScales integers = integer_scales(in);
  Quarters<coding> weights{};
  weights.d = float16<F::d>(in);
  if constexpr (coding.has_offset) weights.dmin = float16<F::dmin>(in);
  if constexpr (coding.scale_span > kGroupSize) weights.dmin = weights.dmin * to_floats(integers.minimum);
  weights.offsets = coding.has_offset ? integers.minimum : multiply_halves(integers.scale, coding.zero * 0x00010001);
  for_each_part([&](auto first) TG_INLINE_LAMBDA {
    const Quad codes = F::unpack(QuarterReader<F, decltype(first)>{source.reader(strip, first)}).codes;
    unroll<0, kSteps>([&](int step) { weights.codes[first / 2 + step] = codes[step]; });
  });
  TG_UNROLL
  for (int i = 0; i < kStripVectors / kSpanSteps; ++i)
    weights.scales[i] = scales_of_quarters<coding.scale_span>(integers.scale, i);
  return weights;
}

template <Coding coding>
TG_INLINE Floats add_products(const Quarters<coding>& weights, const Strip& x, int, Floats sum) {
  constexpr int kSpanSteps = Quarters<coding>::kSpanSteps;
  static_assert(kSpanSteps <= Dot<coding.largest>::kNarrowSteps);
  Words narrow = 0, dots = 0;
  TG_UNROLL
  for (int i = 0; i < kStripVectors; ++i) {
    const Words pairs = multiply_pairs<coding.largest>(weights.codes[i], load_words(x.codes[i / 2] + i % 2 * kLanes));
    narrow = summed(i % kSpanSteps ? Words(_mm256_add_epi16(narrow.v, pairs.v)) : pairs);
    if ((i + 1) % kSpanSteps == 0) dots = summed(dots + multiply_and_widen(narrow, weights.scales[i / kSpanSteps]));
  }
  const Floats scale = load_floats(x.scales);
  Floats offsets = load_floats(x.offsets);
  if constexpr (coding.scale_span == kGroupSize) {
    const Words integers = multiply_and_widen(weights.offsets, load_words(x.offsets));
    if constexpr (!coding.has_offset) return multiply_add(to_floats(dots - integers), weights.d * scale, sum);
    offsets = to_floats(integers);
  }
  return multiply_add(_mm256_fmsub_ps(to_floats(dots).v, weights.d.v, (weights.dmin * offsets).v), scale, sum);
}

#endif

}  // namespace tg::TG_ISA
