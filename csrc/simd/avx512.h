// The vector layer for AVX-512 with VNNI. One vector covers a whole strip. `avx512` also has VBMI and GFNI, as
// Ice Lake, Zen 4 and later do; `avx512_vnni` does without them, for Cascade Lake.
#pragma once

#include "simd/x86.h"

namespace tg::TG_ISA {

constexpr int kLanes = 16;
constexpr int kTileVectors = 4, kTileTokens = 3;
constexpr bool kEvenThenOdd = false;
constexpr int kFullRangeZero = 128;

struct Words {
  __m512i v;
  Words() = default;
  TG_INLINE Words(__m512i vector) : v(vector) {}
  TG_INLINE Words(uint32_t each) : v(_mm512_set1_epi32(static_cast<int>(each))) {}
};
struct Floats {
  __m512 v;
  Floats() = default;
  TG_INLINE Floats(__m512 vector) : v(vector) {}
  TG_INLINE Floats(float each) : v(_mm512_set1_ps(each)) {}
};
using Mask = __mmask16;
using Quad = Array<Words, 4>;
using Table = Words;

TG_INLINE Words load_words(const void* from) { return _mm512_loadu_si512(from); }
TG_INLINE Words load_halves(const void* from) { return _mm512_cvtepu16_epi32(load_256(from)); }
TG_INLINE Words load_signed_bytes(const void* from) { return _mm512_cvtepi8_epi32(load_128(from)); }
TG_INLINE Words repeat_segment(const void* from) { return _mm512_broadcast_i32x4(load_128(from)); }
TG_INLINE void store(void* to, Words a) { _mm512_storeu_si512(to, a.v); }
TG_INLINE void store_halves(void* to, Words a) { store_256(to, _mm512_cvtepi32_epi16(a.v)); }
TG_INLINE void store_bytes(void* to, Words a) { store_128(to, _mm512_cvtepi32_epi8(a.v)); }

template <class Address>
TG_INLINE Words load_segments(Address address) {
  __m512i v = _mm512_castsi128_si512(load_128(address(0)));
  v = _mm512_inserti32x4(v, load_128(address(1)), 1);
  v = _mm512_inserti32x4(v, load_128(address(2)), 2);
  return _mm512_inserti32x4(v, load_128(address(3)), 3);
}
template <class Address>
TG_INLINE void store_segments(Words a, Address address) {
  store_128(address(0), _mm512_castsi512_si128(a.v));
  store_128(address(1), _mm512_extracti32x4_epi32(a.v, 1));
  store_128(address(2), _mm512_extracti32x4_epi32(a.v, 2));
  store_128(address(3), _mm512_extracti32x4_epi32(a.v, 3));
}
TG_INLINE Quad transpose(Quad q) {
  const __m512i a = _mm512_unpacklo_epi32(q[0].v, q[1].v), b = _mm512_unpacklo_epi32(q[2].v, q[3].v);
  const __m512i c = _mm512_unpackhi_epi32(q[0].v, q[1].v), d = _mm512_unpackhi_epi32(q[2].v, q[3].v);
  return {_mm512_unpacklo_epi64(a, b), _mm512_unpackhi_epi64(a, b), _mm512_unpacklo_epi64(c, d),
          _mm512_unpackhi_epi64(c, d)};
}

TG_INLINE Words operator&(Words a, Words b) { return _mm512_and_si512(a.v, b.v); }
TG_INLINE Words operator|(Words a, Words b) { return _mm512_or_si512(a.v, b.v); }
TG_INLINE Words operator^(Words a, Words b) { return _mm512_xor_si512(a.v, b.v); }
TG_INLINE Words operator+(Words a, Words b) { return _mm512_add_epi32(a.v, b.v); }
TG_INLINE Words operator-(Words a, Words b) { return _mm512_sub_epi32(a.v, b.v); }
TG_INLINE Words operator<<(Words a, int bits) { return _mm512_slli_epi32(a.v, bits); }
TG_INLINE Words operator>>(Words a, int bits) { return _mm512_srli_epi32(a.v, bits); }
TG_INLINE Words operator>>(Words a, Words bits) { return _mm512_srlv_epi32(a.v, bits.v); }
TG_INLINE Words min_signed(Words a, Words b) { return _mm512_min_epi32(a.v, b.v); }
TG_INLINE Words max_signed(Words a, Words b) { return _mm512_max_epi32(a.v, b.v); }
TG_INLINE uint32_t largest_lane(Words a) { return _mm512_reduce_max_epu32(a.v); }
TG_INLINE Words add_bytes(Words a, Words b) { return _mm512_add_epi8(a.v, b.v); }
TG_INLINE Words multiply_halves(Words a, Words b) { return _mm512_mullo_epi16(a.v, b.v); }
TG_INLINE Words top_digits(Words a, int base) {
  return _mm512_mulhi_epu16(a.v, _mm512_set1_epi16(static_cast<int16_t>(base)));
}
TG_INLINE Words move_field(Words a, Words from, int to) { return _mm512_rorv_epi32(a.v, (from - to).v); }

TG_INLINE Table load_table(const void* from, int added) { return add_bytes(repeat_segment(from), in_each_byte(added)); }
TG_INLINE Words lookup(Table table, Words indices) { return _mm512_shuffle_epi8(table.v, indices.v); }

// A tree of 64-entry permutes.
template <int Count>
TG_INLINE Words lookup_halves(const uint16_t* table, Words indices) {
  if constexpr (Count == 64) {
    return _mm512_permutex2var_epi16(load_words(table).v, indices.v, load_words(table + 32).v);
  } else {
    const __mmask32 upper = _mm512_test_epi16_mask(indices.v, _mm512_set1_epi16(Count / 2));
    return _mm512_mask_blend_epi16(upper, lookup_halves<Count / 2>(table, indices).v,
                                   lookup_halves<Count / 2>(table + Count / 2, indices).v);
  }
}

#if defined(TG_ISA_avx512)

template <int Width, int First, int To>
TG_INLINE Words spread(Words a) {
  static constexpr auto starts = tabulate<uint8_t, 64>([](int i) { return i / 4 * 32 + First + i % 4 * Width - To; });
  return Words(_mm512_multishift_epi64_epi8(load_words(&starts).v, a.v)) & field_mask(Width, To);
}

// Moves each byte's Width bits at `from(lane)` to bit To, and clears the rest, in one instruction. That multiplies by a
// matrix of bits for each two lanes, which must therefore agree in `from`.
template <int Width, int To, class From>
TG_INLINE Words select_field(Words a, From) {
  static constexpr auto matrices = tabulate<uint8_t, 64>([](int i) {
    const int bit = 7 - i % 8 - To;  // A matrix's last row makes the lowest bit.
    return bit >= 0 && bit < Width ? 1 << (From{}(i / 8 * 2) + bit) : 0;
  });
  return _mm512_gf2p8affine_epi64_epi8(a.v, load_words(&matrices).v, 0);
}

// A tree of 128-entry permutes, for indices that are split into their `low` and `high` bytes.
template <int Count>
TG_INLINE __m512i lookup_bytes(const uint8_t* table, __m512i low, __m512i high) {
  if constexpr (Count == 128) {
    return _mm512_permutex2var_epi8(load_words(table).v, low, load_words(table + 64).v);
  } else {
    const __mmask64 upper =
        Count == 256 ? _mm512_movepi8_mask(low) : _mm512_test_epi8_mask(high, _mm512_set1_epi8(Count / 512));
    return _mm512_mask_blend_epi8(upper, lookup_bytes<Count / 2>(table, low, high),
                                  lookup_bytes<Count / 2>(table + Count / 2, low, high));
  }
}

// `lookup_halves` for two vectors, from a table of low bytes and one of high bytes.
template <int Count>
TG_INLINE Array<Words, 2> lookup_two(const uint8_t (&planes)[2][2048], Words a, Words b) {
  const auto lows = [](Words x, Words y) { return ((x & 0x00ff00ff) | ((y << 8) & 0xff00ff00)).v; };
  const auto highs = [](Words x, Words y) { return (((x >> 8) & 0x00ff00ff) | (y & 0xff00ff00)).v; };
  const Words low = lookup_bytes<Count>(planes[0], lows(a, b), highs(a, b));
  const Words high = lookup_bytes<Count>(planes[1], lows(a, b), highs(a, b));
  return {lows(low, high), highs(low, high)};
}

#else

// Each half of a lane takes the two bytes that hold a field, and a shift by halves brings the field to its place.
template <int Width, int First, int To>
TG_INLINE Words spread(Words a) {
  const auto fields = [=](auto parity) {
    constexpr auto start = [](int half) { return First + (half % 2 * 2 + decltype(parity)::value) * Width; };
    static constexpr auto source = tabulate<uint8_t, 64>([=](int i) { return i % 16 / 4 * 4 + start(i / 2) / 8; });
    static constexpr auto shifts = tabulate<uint16_t, 32>([=](int half) { return (8 + start(half) % 8 - To) % 8; });
    return Words(_mm512_srlv_epi16(lookup(a, load_words(&source)).v, load_words(&shifts).v));
  };
  const Words even = fields(Constant<0>{}), odd = fields(Constant<1>{}) << 8;
  return Words(_mm512_mask_blend_epi8(0xaaaaaaaaaaaaaaaa, even.v, odd.v)) & field_mask(Width, To);
}

#endif

template <int Largest>
struct Dot {
  Words sum;
  TG_INLINE void add(Words codes, Words x) { sum = _mm512_dpbusd_epi32(sum.v, codes.v, x.v); }
  TG_INLINE Words result() const { return sum; }
};

TG_INLINE Floats as_floats(Words a) { return _mm512_castsi512_ps(a.v); }
TG_INLINE Words as_words(Floats a) { return _mm512_castps_si512(a.v); }
TG_INLINE Floats to_floats(Words a) { return _mm512_cvtepi32_ps(a.v); }
TG_INLINE Words round_to_words(Floats a) { return _mm512_cvtps_epi32(a.v); }
TG_INLINE Floats operator+(Floats a, Floats b) { return _mm512_add_ps(a.v, b.v); }
TG_INLINE Floats operator-(Floats a, Floats b) { return _mm512_sub_ps(a.v, b.v); }
TG_INLINE Floats operator*(Floats a, Floats b) { return _mm512_mul_ps(a.v, b.v); }
TG_INLINE Floats operator/(Floats a, Floats b) { return _mm512_div_ps(a.v, b.v); }
TG_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a.v, b.v, c.v); }
TG_INLINE Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a.v, b.v); }
TG_INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a.v, b.v); }
TG_INLINE Mask operator<(Floats a, Floats b) { return _mm512_cmp_ps_mask(a.v, b.v, _CMP_LT_OQ); }
TG_INLINE Floats blend(Mask mask, Floats yes, Floats no) { return _mm512_mask_blend_ps(mask, no.v, yes.v); }
TG_INLINE float sum_lanes(Floats a) { return _mm512_reduce_add_ps(a.v); }
// Adds in the order of `sum_lanes`: a vector's halves, their halves, and so on.
TG_INLINE Floats sum_lanes_of_each(const Floats* vectors) {
  const auto even_and_odd = [](Floats a, Floats b) {
    return Floats(_mm512_shuffle_f32x4(a.v, b.v, 0x88)) + _mm512_shuffle_f32x4(a.v, b.v, 0xdd);
  };
  const auto low_and_high = [](Floats a, Floats b) {
    return Floats(_mm512_shuffle_f32x4(a.v, b.v, 0x44)) + _mm512_shuffle_f32x4(a.v, b.v, 0xee);
  };
  Quad segments;
  TG_UNROLL
  for (int i = 0; i < 4; ++i) {
    segments[i] =
        as_words(even_and_odd(low_and_high(vectors[i], vectors[i + 4]), low_and_high(vectors[i + 8], vectors[i + 12])));
  }
  const Quad lanes = transpose(segments);
  return (as_floats(lanes[0]) + as_floats(lanes[2])) + (as_floats(lanes[1]) + as_floats(lanes[3]));
}
TG_INLINE Floats from_float16(Words a) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(a.v)); }
TG_INLINE Floats load_float16(const void* from) { return _mm512_cvtph_ps(load_256(from)); }
TG_INLINE Floats repeat_float16(const void* from) { return _mm512_cvtph_ps(_mm256_set1_epi16(read<int16_t>(from))); }
TG_INLINE Words to_float16(Floats a) { return _mm512_cvtepu16_epi32(_mm512_cvtps_ph(a.v, _MM_FROUND_TO_NEAREST_INT)); }

}  // namespace tg::TG_ISA

#include "simd/segments.h"

namespace tg::TG_ISA {

#if defined(TG_ISA_avx512)

// Windows at multiples of 64 serve several fields with one load, so they are chosen when they are as few.
template <class Source>
constexpr Windows<64> cover_strip(Source source, int count, int extent) {
  const auto tight = cover<64>(source, count, extent), shared = cover<64>(source, count, extent, 64);
  return shared.count == tight.count ? shared : tight;
}

// A gather by full-width permutes: one over the first two windows, and a masked one for each further window.
struct Permutes {
  Windows<64> windows;
  uint8_t indices[64] = {};
  uint64_t masks[16] = {};

  template <class Source>
  constexpr Permutes(Windows<64> chosen, Source source) : windows(chosen) {
    for (int i = 0; i < 64; ++i) {
      const int window = windows.holding(source(i));
      if (window < 0) continue;
      indices[i] = static_cast<uint8_t>(source(i) - windows.starts[window] + (window == 1 ? 64 : 0));
      masks[window] |= uint64_t{1} << i;
    }
  }
};

template <int Extent, Permutes Plan>
TG_INLINE Words permute(const uint8_t* from) {
  static constexpr Permutes plan = Plan;  // Clang 14 gives wrong values when a template's argument is read at run time
  const auto window = [=](int i) {
    if constexpr (Extent < 64)
      return _mm512_maskz_loadu_epi8((uint64_t{1} << Extent) - 1, from);
    else
      return load_words(from + plan.windows.starts[i]).v;
  };
  constexpr uint64_t wanted = [] {
    uint64_t all = 0;
    for (const uint64_t mask : plan.masks) all |= mask;
    return all;
  }();
  const __m512i indices = load_words(plan.indices).v;
  __m512i v = plan.windows.count == 1 ? _mm512_maskz_permutexvar_epi8(wanted, indices, window(0))
                                      : _mm512_maskz_permutex2var_epi8(wanted, window(0), indices, window(1));
  TG_UNROLL
  for (int i = 2; i < plan.windows.count; ++i) v = _mm512_mask_permutexvar_epi8(v, plan.masks[i], indices, window(i));
  return v;
}

template <int Extent, class Source>
TG_INLINE Words gather(const uint8_t* from, Constant<0> first, Source source) {
  constexpr auto byte = [](int i) { return Source{}(i / 4, i % 4); };
  if constexpr (cover<16>(byte, 64, Extent).count == 1)
    return gather_by_shuffles<Extent>(from, first, source);
  else
    return permute<Extent, Permutes(cover_strip(byte, 64, Extent), byte)>(from);
}

template <int Extent, class Start>
TG_INLINE Quad gather_quad(const uint8_t* from, Constant<0> first, Start start) {
  constexpr auto windows = cover_strip([](int i) { return Start{}(i / 16) + i % 16; }, kStripSize, Extent);
  if constexpr (windows.count > 3) {
    return gather_by_transposing(from, first, start);
  } else {
    constexpr auto step = [](int s) { return [s](int i) { return Start{}(i / 4) + 4 * s + i % 4; }; };
    return {permute<Extent, Permutes(windows, step(0))>(from), permute<Extent, Permutes(windows, step(1))>(from),
            permute<Extent, Permutes(windows, step(2))>(from), permute<Extent, Permutes(windows, step(3))>(from)};
  }
}

#else

template <int Extent, int First, class Source>
TG_INLINE Words gather(const uint8_t* from, Constant<First> first, Source source) {
  return gather_by_shuffles<Extent>(from, first, source);
}

template <int Extent, int First, class Start>
TG_INLINE Quad gather_quad(const uint8_t* from, Constant<First> first, Start start) {
  return gather_by_transposing(from, first, start);
}

#endif

}  // namespace tg::TG_ISA
