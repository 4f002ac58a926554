// The vector layer for AVX2 with FMA and F16C, and as `avx2_vnni` with AVX-VNNI too: Alder Lake and later.
#pragma once

#include "simd/x86.h"

namespace tg::TG_ISA {

constexpr int kLanes = 8;
constexpr int kTileVectors = 2, kTileTokens = 3;
constexpr bool kEvenThenOdd = true;
#if defined(TG_ISA_avx2_vnni)
constexpr int kFullRangeZero = 128;
#else
constexpr int kFullRangeZero = 0;
#endif

struct Words {
  __m256i v;
  Words() = default;
  TG_INLINE Words(__m256i vector) : v(vector) {}
  TG_INLINE Words(uint32_t each) : v(_mm256_set1_epi32(static_cast<int>(each))) {}
};
struct Floats {
  __m256 v;
  Floats() = default;
  TG_INLINE Floats(__m256 vector) : v(vector) {}
  TG_INLINE Floats(float each) : v(_mm256_set1_ps(each)) {}
};
using Mask = Words;
using Quad = Array<Words, 4>;
using Table = Words;

TG_INLINE __m128i low(Words a) { return _mm256_castsi256_si128(a.v); }
TG_INLINE __m128i high(Words a) { return _mm256_extracti128_si256(a.v, 1); }
TG_INLINE __m128i to_halves(Words a) { return _mm_packus_epi32(low(a), high(a)); }

TG_INLINE Words load_words(const void* from) { return load_256(from); }
TG_INLINE Words load_halves(const void* from) { return _mm256_cvtepu16_epi32(load_128(from)); }
TG_INLINE Words load_signed_bytes(const void* from) { return _mm256_cvtepi8_epi32(_mm_loadu_si64(from)); }
TG_INLINE Words repeat_segment(const void* from) { return _mm256_broadcastsi128_si256(load_128(from)); }
TG_INLINE void store(void* to, Words a) { store_256(to, a.v); }
TG_INLINE void store_halves(void* to, Words a) { store_128(to, to_halves(a)); }
TG_INLINE void store_bytes(void* to, Words a) {
  const __m128i halves = _mm_packs_epi32(low(a), high(a));
  _mm_storeu_si64(to, _mm_packs_epi16(halves, halves));
}

template <class Address>
TG_INLINE Words load_segments(Address address) {
  return _mm256_inserti128_si256(_mm256_castsi128_si256(load_128(address(0))), load_128(address(1)), 1);
}
template <class Address>
TG_INLINE void store_segments(Words a, Address address) {
  store_128(address(0), low(a));
  store_128(address(1), high(a));
}
TG_INLINE Words low_segments(Words a, Words b) { return _mm256_inserti128_si256(a.v, low(b), 1); }
TG_INLINE Words high_segments(Words a, Words b) { return _mm256_permute2x128_si256(a.v, b.v, 0x31); }
TG_INLINE Quad transpose(Quad q) {
  const __m256i a = _mm256_unpacklo_epi32(q[0].v, q[1].v), b = _mm256_unpacklo_epi32(q[2].v, q[3].v);
  const __m256i c = _mm256_unpackhi_epi32(q[0].v, q[1].v), d = _mm256_unpackhi_epi32(q[2].v, q[3].v);
  return {_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b), _mm256_unpacklo_epi64(c, d),
          _mm256_unpackhi_epi64(c, d)};
}

TG_INLINE Words operator&(Words a, Words b) { return _mm256_and_si256(a.v, b.v); }
TG_INLINE Words operator|(Words a, Words b) { return _mm256_or_si256(a.v, b.v); }
TG_INLINE Words operator^(Words a, Words b) { return _mm256_xor_si256(a.v, b.v); }
TG_INLINE Words operator+(Words a, Words b) { return _mm256_add_epi32(a.v, b.v); }
TG_INLINE Words operator-(Words a, Words b) { return _mm256_sub_epi32(a.v, b.v); }
TG_INLINE Words operator<<(Words a, int bits) { return _mm256_slli_epi32(a.v, bits); }
TG_INLINE Words operator>>(Words a, int bits) { return _mm256_srli_epi32(a.v, bits); }
TG_INLINE Words operator>>(Words a, Words bits) { return _mm256_srlv_epi32(a.v, bits.v); }
TG_INLINE Words min_signed(Words a, Words b) { return _mm256_min_epi32(a.v, b.v); }
TG_INLINE Words max_signed(Words a, Words b) { return _mm256_max_epi32(a.v, b.v); }
TG_INLINE uint32_t largest_lane(Words a) {
  __m128i v = _mm_max_epu32(low(a), high(a));
  v = _mm_max_epu32(v, _mm_srli_si128(v, 8));
  return static_cast<uint32_t>(_mm_cvtsi128_si32(_mm_max_epu32(v, _mm_srli_si128(v, 4))));
}
TG_INLINE Words add_bytes(Words a, Words b) { return _mm256_add_epi8(a.v, b.v); }
TG_INLINE Words multiply_halves(Words a, Words b) { return _mm256_mullo_epi16(a.v, b.v); }
TG_INLINE Words top_digits(Words a, int base) {
  return _mm256_mulhi_epu16(a.v, _mm256_set1_epi16(static_cast<int16_t>(base)));
}
TG_INLINE Words move_field(Words a, Words from, int to) { return (a >> from) << to; }

TG_INLINE Table load_table(const void* from, int added) { return add_bytes(repeat_segment(from), in_each_byte(added)); }
TG_INLINE Words lookup(Table table, Words indices) { return _mm256_shuffle_epi8(table.v, indices.v); }

template <int Count>
TG_INLINE Words lookup_halves(const uint16_t* table, Words indices) {
  const auto entries = [=](Words at) { return _mm256_i32gather_epi32(reinterpret_cast<const int*>(table), at.v, 2); };
  return _mm256_blend_epi16(entries(indices & 0xffff), _mm256_slli_epi32(entries(indices >> 16), 16), 0xaa);
}

// Large grids are read whole, with plain loads: AMD's gathers are slow, and there are no permutes wide enough.
#define TG_LOADS_GRID_RUNS

struct RunIndices {
  alignas(32) uint16_t halves[2 * kLanes];
  RunIndices() = default;
  TG_INLINE RunIndices(Words indices) { store(halves, indices); }
};

// The runs of Size bytes that `index(lane, half)` chooses from `table`, as Size / 2 steps.
template <int Size, class Index>
TG_INLINE Array<Words, Size / 2> load_runs(const int8_t* table, Index index) {
  const auto run = [=](int lane, int half) TG_INLINE_LAMBDA {
    const int8_t* from = table + Size * size_t{index(lane, half)};
    return Size == 8 ? _mm256_set1_epi64x(read<int64_t>(from)) : _mm256_set1_epi32(read<int32_t>(from));
  };
  Array<Words, Size / 2> steps;
  TG_UNROLL
  for (int half = 0; half < 2; ++half) {
    // Lanes `lane` and `lane + 1` of each 16 bytes.
    const auto pair = [=](int lane) TG_INLINE_LAMBDA {
      constexpr int kSecond = Size == 8 ? 0xcc : 0xaa;
      return _mm256_blend_epi32(_mm256_blend_epi32(run(lane, half), run(lane + 1, half), kSecond),
                                _mm256_blend_epi32(run(lane + 4, half), run(lane + 5, half), kSecond), 0xf0);
    };
    if constexpr (Size == 8) {
      const __m256 a = _mm256_castsi256_ps(pair(0)), b = _mm256_castsi256_ps(pair(2));
      steps[2 * half] = _mm256_castps_si256(_mm256_shuffle_ps(a, b, 0x88));
      steps[2 * half + 1] = _mm256_castps_si256(_mm256_shuffle_ps(a, b, 0xdd));
    } else {
      steps[half] = _mm256_blend_epi32(pair(0), pair(2), 0xcc);
    }
  }
  return steps;
}

// One byte for each of bits 4 * Nibble to 4 * Nibble + 3 of a lane: negative if the bit is set, and otherwise positive.
template <int Nibble>
TG_INLINE Words sign_bytes(Words signs) {
  static constexpr auto source = tabulate<uint8_t, 32>([](int i) { return i % 16 / 4 * 4 + Nibble / 2; });
  // The sum carries a set bit up to the byte's sign, and is never zero.
  const Words bits = Nibble % 2 ? 0x80402010 : 0x08040201, carry = Nibble % 2 ? 0x01406070 : 0x787c7e7f;
  return add_bytes(lookup(signs, load_words(&source)) & bits, carry);
}
TG_INLINE Words with_signs(Words bytes, Words signs) { return _mm256_sign_epi8(bytes.v, signs.v); }

// There is no shift by bytes. A single bit is tested where it lies; wider fields are pulled apart in two halvings.
template <int Width, int First, int To>
TG_INLINE Words spread(Words a) {
  if constexpr (Width == 1) {
    static constexpr auto source = tabulate<uint8_t, 32>([](int i) { return i % 16 / 4 * 4 + First / 8; });
    const Words bits = 0x08040201u << (First % 8);
    const Words found = lookup(a, load_words(&source)) & bits, one = field_mask(1, To);
    static_assert(To <= 4);
    return First % 8 ? _mm256_min_epu8(found.v, one.v) : _mm256_sign_epi8(one.v, found.v);
  } else {
    static constexpr auto source =
        tabulate<uint8_t, 32>([](int i) { return i % 2 ? 0x80 : i % 16 / 4 * 4 + (First + i % 4 * Width) / 8; });
    Words pairs = lookup(a, load_words(&source));
    if constexpr (Width == 2) pairs = _mm256_blend_epi16(pairs.v, (pairs >> 4).v, 0xaa);
    return ((pairs << To) | ((pairs << (To + 8 - Width)) & 0xff00ff00)) & field_mask(Width, To);
  }
}

#if defined(TG_ISA_avx2_vnni)

template <int Largest>
struct Dot {
  Words sum;
  TG_INLINE void add(Words codes, Words x) { sum = _mm256_dpbusd_avx_epi32(sum.v, codes.v, x.v); }
  TG_INLINE Words result() const { return sum; }
};

#else

// A running sum. GCC would otherwise put the additions off, and spill their terms.
TG_INLINE Words summed(Words sum) {
#if defined(__GNUC__)
  __asm__("" : "+x"(sum.v));
#endif
  return sum;
}

// Multiplies bytes, and adds neighbours into 16 bits.
template <int Largest>
TG_INLINE Words multiply_pairs(Words codes, Words x) {
  return Largest == kFullRange ? _mm256_maddubs_epi16(_mm256_abs_epi8(codes.v), _mm256_sign_epi8(x.v, codes.v))
                               : _mm256_maddubs_epi16(codes.v, x.v);
}

// `maddubs` saturates at 16 bits, so sums stay that narrow only for as many steps as the largest code allows.
template <int Largest>
struct Dot {
  static constexpr int kNarrowSteps = Largest == kFullRange ? 1 : 32767 / (2 * 127 * Largest);
  Words sum, narrow = 0;
  int steps = 0;  // known at compile time once the caller's loop is unrolled

  TG_INLINE void add(Words codes, Words x) {
    const __m256i pairs = multiply_pairs<Largest>(codes, x).v;
    narrow = summed(steps ? _mm256_add_epi16(narrow.v, pairs) : pairs);
    if (++steps == kNarrowSteps) sum = summed(result()), steps = 0;
  }
  TG_INLINE Words result() const { return steps ? sum + _mm256_madd_epi16(narrow.v, _mm256_set1_epi16(1)) : sum; }
};

#endif

TG_INLINE Floats as_floats(Words a) { return _mm256_castsi256_ps(a.v); }
TG_INLINE Words as_words(Floats a) { return _mm256_castps_si256(a.v); }
TG_INLINE Floats to_floats(Words a) { return _mm256_cvtepi32_ps(a.v); }
TG_INLINE Words round_to_words(Floats a) { return _mm256_cvtps_epi32(a.v); }
TG_INLINE Floats operator+(Floats a, Floats b) { return _mm256_add_ps(a.v, b.v); }
TG_INLINE Floats operator-(Floats a, Floats b) { return _mm256_sub_ps(a.v, b.v); }
TG_INLINE Floats operator*(Floats a, Floats b) { return _mm256_mul_ps(a.v, b.v); }
TG_INLINE Floats operator/(Floats a, Floats b) { return _mm256_div_ps(a.v, b.v); }
TG_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a.v, b.v, c.v); }
TG_INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a.v, b.v); }
TG_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a.v, b.v); }
TG_INLINE Mask operator<(Floats a, Floats b) { return as_words(_mm256_cmp_ps(a.v, b.v, _CMP_LT_OQ)); }
TG_INLINE Floats blend(Mask mask, Floats yes, Floats no) { return _mm256_blendv_ps(no.v, yes.v, as_floats(mask).v); }
TG_INLINE float sum_lanes(Floats a) {
  __m128 v = _mm_add_ps(_mm256_castps256_ps128(a.v), _mm256_extractf128_ps(a.v, 1));
  v = _mm_add_ps(v, _mm_movehl_ps(v, v));
  return _mm_cvtss_f32(_mm_add_ss(v, _mm_movehdup_ps(v)));
}
TG_INLINE Floats sum_lanes_of_each(const Floats* vectors) {
  Quad halves;
  TG_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Words a = as_words(vectors[i]), b = as_words(vectors[i + 4]);
    halves[i] = as_words(as_floats(low_segments(a, b)) + as_floats(high_segments(a, b)));
  }
  const Quad lanes = transpose(halves);
  return (as_floats(lanes[0]) + as_floats(lanes[2])) + (as_floats(lanes[1]) + as_floats(lanes[3]));
}
TG_INLINE Floats from_float16(Words a) { return _mm256_cvtph_ps(to_halves(a)); }
TG_INLINE Floats load_float16(const void* from) { return _mm256_cvtph_ps(load_128(from)); }
TG_INLINE Floats repeat_float16(const void* from) { return _mm256_cvtph_ps(_mm_set1_epi16(read<int16_t>(from))); }
TG_INLINE Words to_float16(Floats a) { return _mm256_cvtepu16_epi32(_mm256_cvtps_ph(a.v, _MM_FROUND_TO_NEAREST_INT)); }

}  // namespace tg::TG_ISA

#include "simd/segments.h"

namespace tg::TG_ISA {

template <int Extent, int First, class Source>
TG_INLINE Words gather(const uint8_t* from, Constant<First> first, Source source) {
  constexpr auto at = [](int lane, int i) { return Source{}(group_at(First + lane), i); };
  // Which bytes of a lane are wanted, if each lane's lie in one word of its own. Otherwise zero.
  constexpr uint32_t kWanted = [=] {
    uint32_t wanted = 0;
    for (int i = 0; i < 4; ++i) wanted |= at(0, i) == kNoByte ? 0 : 0xffu << 8 * i;
    for (int n = 0; n < 4 * kLanes; ++n) {
      const int start = at(n / 4, 0), expected = wanted >> 8 * (n % 4) & 1 ? start + n % 4 : kNoByte;
      if (start == kNoByte || start + 4 > Extent || at(n / 4, n % 4) != expected) return 0u;
    }
    return wanted;
  }();
  constexpr bool kIsRun = [=] {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (at(lane, 0) != at(0, 0) + 4 * lane) return false;
    }
    return true;
  }();
  if constexpr (kWanted && kIsRun) {
    return load_words(from + at(0, 0)) & kWanted;
  } else if constexpr (kWanted && at(3, 0) - at(0, 0) > 32) {
    // Words that are far apart would take a shuffle each, while a broadcast is only a load.
    const auto word = [=](int lane) { return _mm256_set1_epi32(read<int32_t>(from + at(lane, 0))); };
    const auto pair = [=](int lane) { return _mm256_blend_epi32(word(lane), word(lane + 1), 0xaa); };
    const auto four = [=](int lane) { return _mm256_blend_epi32(pair(lane), pair(lane + 2), 0xcc); };
    return Words(_mm256_blend_epi32(four(0), four(4), 0xf0)) & kWanted;
  } else {
    return gather_by_shuffles<Extent>(from, first, source);
  }
}

template <int Extent, int First, class Start>
TG_INLINE Quad gather_quad(const uint8_t* from, Constant<First> first, Start start) {
  constexpr auto at = [](int lane) { return Start{}(group_at(First + lane)); };
  if constexpr (at(0) == at(1) && at(2) == at(3) && at(4) == at(5) && at(6) == at(7)) {
    // Neighbouring lanes read the same bytes, which halves the shuffles.
    const auto load = [=](int lane) {
      const Words bytes = at(lane) == at(lane + 4)
                              ? repeat_segment(from + at(lane))
                              : load_segments([=](int half) { return from + at(lane + 4 * half); });
      return as_floats(bytes).v;
    };
    const __m256 a = load(0), b = load(2);
    return {as_words(_mm256_shuffle_ps(a, b, 0x00)), as_words(_mm256_shuffle_ps(a, b, 0x55)),
            as_words(_mm256_shuffle_ps(a, b, 0xaa)), as_words(_mm256_shuffle_ps(a, b, 0xff))};
  } else {
    return gather_by_transposing(from, first, start);
  }
}

}  // namespace tg::TG_ISA
