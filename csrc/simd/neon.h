// The vector layer for 64-bit Arm with the dot-product instructions.
#pragma once

#include <arm_neon.h>

#include "simd/base.h"

namespace tg::neon {

constexpr int kLanes = 4;
constexpr int kTileVectors = 4, kTileTokens = 3;
constexpr bool kEvenThenOdd = false;
constexpr int kFullRangeZero = 0;

struct Words {
  uint32x4_t v;
  Words() = default;
  TG_INLINE Words(uint32x4_t vector) : v(vector) {}
  TG_INLINE Words(uint32_t each) : v(vdupq_n_u32(each)) {}
};
struct Floats {
  float32x4_t v;
  Floats() = default;
  TG_INLINE Floats(float32x4_t vector) : v(vector) {}
  TG_INLINE Floats(float each) : v(vdupq_n_f32(each)) {}
};
using Mask = Words;
using Quad = Array<Words, 4>;
using Table = Words;

TG_INLINE uint8x16_t u8(Words a) { return vreinterpretq_u8_u32(a.v); }
TG_INLINE int8x16_t s8(Words a) { return vreinterpretq_s8_u32(a.v); }
TG_INLINE uint16x8_t u16(Words a) { return vreinterpretq_u16_u32(a.v); }
TG_INLINE int32x4_t s32(Words a) { return vreinterpretq_s32_u32(a.v); }
TG_INLINE Words from_u8(uint8x16_t v) { return vreinterpretq_u32_u8(v); }
TG_INLINE Words from_s32(int32x4_t v) { return vreinterpretq_u32_s32(v); }

TG_INLINE Words load_words(const void* from) { return from_u8(vld1q_u8(static_cast<const uint8_t*>(from))); }
TG_INLINE Words load_halves(const void* from) { return vmovl_u16(vcreate_u16(read<uint64_t>(from))); }
TG_INLINE Words load_signed_bytes(const void* from) {
  return from_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from))))));
}
TG_INLINE Words repeat_segment(const void* from) { return load_words(from); }
TG_INLINE void store(void* to, Words a) { vst1q_u8(static_cast<uint8_t*>(to), u8(a)); }
TG_INLINE void store_halves(void* to, Words a) {
  vst1_u8(static_cast<uint8_t*>(to), vreinterpret_u8_u16(vmovn_u32(a.v)));
}
TG_INLINE void store_bytes(void* to, Words a) {
  const uint32_t bytes = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vuzp1q_u16(u16(a), u16(a)))), 0);
  std::memcpy(to, &bytes, sizeof bytes);
}
#if defined(__GNUC__) || defined(__clang__)
TG_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 3); }
TG_INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }
#else
TG_INLINE void prefetch(const void*) {}
TG_INLINE void prefetch_to_l2(const void*) {}
#endif

template <class Address>
TG_INLINE Words load_segments(Address address) {
  return load_words(address(0));
}
template <class Address>
TG_INLINE void store_segments(Words a, Address address) {
  store(address(0), a);
}
TG_INLINE Quad transpose(Quad q) {
  const uint32x4_t a = vzip1q_u32(q[0].v, q[2].v), b = vzip1q_u32(q[1].v, q[3].v);
  const uint32x4_t c = vzip2q_u32(q[0].v, q[2].v), d = vzip2q_u32(q[1].v, q[3].v);
  return {vzip1q_u32(a, b), vzip2q_u32(a, b), vzip1q_u32(c, d), vzip2q_u32(c, d)};
}

TG_INLINE Words operator&(Words a, Words b) { return vandq_u32(a.v, b.v); }
TG_INLINE Words operator|(Words a, Words b) { return vorrq_u32(a.v, b.v); }
TG_INLINE Words operator^(Words a, Words b) { return veorq_u32(a.v, b.v); }
TG_INLINE Words operator+(Words a, Words b) { return vaddq_u32(a.v, b.v); }
TG_INLINE Words operator-(Words a, Words b) { return vsubq_u32(a.v, b.v); }
TG_INLINE Words operator<<(Words a, int bits) { return vshlq_u32(a.v, vdupq_n_s32(bits)); }
TG_INLINE Words operator>>(Words a, int bits) { return a << -bits; }
TG_INLINE Words operator>>(Words a, Words bits) { return vshlq_u32(a.v, vnegq_s32(s32(bits))); }
TG_INLINE Words min_signed(Words a, Words b) { return from_s32(vminq_s32(s32(a), s32(b))); }
TG_INLINE Words max_signed(Words a, Words b) { return from_s32(vmaxq_s32(s32(a), s32(b))); }
TG_INLINE uint32_t largest_lane(Words a) { return vmaxvq_u32(a.v); }
TG_INLINE Words add_bytes(Words a, Words b) { return from_u8(vaddq_u8(u8(a), u8(b))); }
TG_INLINE Words multiply_halves(Words a, Words b) { return vreinterpretq_u32_u16(vmulq_u16(u16(a), u16(b))); }
TG_INLINE Words top_digits(Words a, int base) {
  return vreinterpretq_u32_u16(vshrq_n_u16(vmulq_n_u16(vshrq_n_u16(u16(a), 8), static_cast<uint16_t>(base)), 8));
}
TG_INLINE Words move_field(Words a, Words from, int to) { return a >> (from - to); }

TG_INLINE Table load_table(const void* from, int added) { return add_bytes(load_words(from), in_each_byte(added)); }
TG_INLINE Words lookup(Table table, Words indices) { return from_u8(vqtbl1q_u8(u8(table), u8(indices))); }

template <int Count>
TG_INLINE Words lookup_halves(const uint16_t* table, Words indices) {
  uint16x8_t entries = u16(indices);
  unroll<0, 8>([&](auto i) {
    constexpr int lane = decltype(i)::value;
    entries = vld1q_lane_u16(table + vgetq_lane_u16(u16(indices), lane), entries, lane);
  });
  return vreinterpretq_u32_u16(entries);
}

template <int Width, int First, int To>
TG_INLINE Words spread(Words a) {
  static constexpr auto source = tabulate<uint8_t, 16>([](int i) { return i / 4 * 4 + (First + i % 4 * Width) / 8; });
  static constexpr auto shifts = tabulate<int8_t, 16>([](int i) { return To - (First + i % 4 * Width) % 8; });
  return from_u8(vshlq_u8(u8(lookup(a, load_words(&source))), s8(load_words(&shifts)))) & field_mask(Width, To);
}

template <int Largest>
struct Dot {
  Words sum;
  TG_INLINE void add(Words codes, Words x) { sum = from_s32(vdotq_s32(s32(sum), s8(codes), s8(x))); }
  TG_INLINE Words result() const { return sum; }
};

TG_INLINE Floats as_floats(Words a) { return vreinterpretq_f32_u32(a.v); }
TG_INLINE Words as_words(Floats a) { return vreinterpretq_u32_f32(a.v); }
TG_INLINE Floats to_floats(Words a) { return vcvtq_f32_s32(s32(a)); }
TG_INLINE Words round_to_words(Floats a) { return from_s32(vcvtnq_s32_f32(a.v)); }
TG_INLINE Floats operator+(Floats a, Floats b) { return vaddq_f32(a.v, b.v); }
TG_INLINE Floats operator-(Floats a, Floats b) { return vsubq_f32(a.v, b.v); }
TG_INLINE Floats operator*(Floats a, Floats b) { return vmulq_f32(a.v, b.v); }
TG_INLINE Floats operator/(Floats a, Floats b) { return vdivq_f32(a.v, b.v); }
TG_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c.v, a.v, b.v); }
TG_INLINE Floats minimum(Floats a, Floats b) { return vminq_f32(a.v, b.v); }
TG_INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a.v, b.v); }
TG_INLINE Mask operator<(Floats a, Floats b) { return vcltq_f32(a.v, b.v); }
TG_INLINE Floats blend(Mask mask, Floats yes, Floats no) { return vbslq_f32(mask.v, yes.v, no.v); }
TG_INLINE float sum_lanes(Floats a) { return vaddvq_f32(a.v); }
TG_INLINE Floats from_float16(Words a) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(a.v))); }
TG_INLINE Floats load_float16(const void* from) { return vcvt_f32_f16(vcreate_f16(read<uint64_t>(from))); }
TG_INLINE Floats repeat_float16(const void* from) { return from_float16(read<uint16_t>(from)); }
TG_INLINE Words to_float16(Floats a) { return vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(a.v))); }

}  // namespace tg::neon

#include "simd/segments.h"

namespace tg::neon {

template <int Extent, int First, class Source>
TG_INLINE Words gather(const uint8_t* from, Constant<First> first, Source source) {
  return gather_by_shuffles<Extent>(from, first, source);
}

template <int Extent, int First, class Start>
TG_INLINE Quad gather_quad(const uint8_t* from, Constant<First> first, Start start) {
  return gather_by_transposing(from, first, start);
}

}  // namespace tg::neon
