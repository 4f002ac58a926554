// The vector layer in plain C++, one lane wide. It defines the operations that the other layers speed up.
#pragma once

#include <math.h>

#include "simd/base.h"

namespace tg::scalar {

constexpr int kLanes = 1;
// The register tile of the many-token product: vectors of weight rows, by tokens.
constexpr int kTileVectors = 4, kTileTokens = 2;
constexpr bool kEvenThenOdd = false;  // see order.h
// What `Dot` needs added to codes that span all of int8.
constexpr int kFullRangeZero = 0;

using Words = uint32_t;  // 32-bit lanes, which some operations treat as four bytes or two halves
using Floats = float;
using Mask = bool;             // what comparing two Floats gives
using Quad = Array<Words, 4>;  // 16 bytes for each lane
using Table = Array<uint8_t, 16>;

template <class Byte>
TG_INLINE Words from_bytes(Byte byte) {
  Words word = 0;
  TG_UNROLL
  for (int i = 0; i < 4; ++i) word |= Words{static_cast<uint8_t>(byte(i))} << (8 * i);
  return word;
}

// Memory. No address needs to be aligned.

TG_INLINE Words load_words(const void* from) { return read<Words>(from); }
TG_INLINE Words load_halves(const void* from) { return read<uint16_t>(from); }
TG_INLINE Words load_signed_bytes(const void* from) { return static_cast<Words>(read<int8_t>(from)); }
TG_INLINE void store(void* to, Words words) { std::memcpy(to, &words, 4); }
TG_INLINE void store_halves(void* to, Words words) { std::memcpy(to, &words, 2); }
TG_INLINE void store_bytes(void* to, Words words) { std::memcpy(to, &words, 1); }
// Lane n takes the 16 bytes at `from + n * stride`.
TG_INLINE Quad load_transposed(const void* from, int64_t /*stride*/) { return read<Quad>(from); }
// Lane n's 16 bytes go to `to + n * stride`.
TG_INLINE void store_transposed(void* to, Quad quad, int64_t /*stride*/ = 16) { std::memcpy(to, &quad, sizeof quad); }
// A value that is used several times, and should stay in a register.
TG_INLINE Words held(Words words) { return words; }
TG_INLINE void prefetch(const void*) {}
TG_INLINE void prefetch_to_l2(const void*) {}

// Groups. A vector covers one part of a strip: the kLanes positions from `first`.

template <class Body>
TG_INLINE void for_each_part(Body body) {
  for (int first = 0; first < kGroups; ++first) body(first);
}

template <class Value>
TG_INLINE Words per_lane(int first, Value value) {
  return static_cast<Words>(value(first));
}

// The value of every lane if that is one constant, or else -1.
template <class Value>
constexpr int shared_by_lanes(int /*first*/, Value) {
  return -1;
}

// Byte i of each lane is `from[source(group, i)]`. Nothing past `from + Extent` is read.
template <int Extent, class Source>
TG_INLINE Words gather(const uint8_t* from, int first, Source source) {
  return from_bytes([=](int i) { return source(first, i) == kNoByte ? 0 : from[source(first, i)]; });
}

// Each lane takes the 16 bytes at `from + start(group)`.
template <int Extent, class Start>
TG_INLINE Quad gather_quad(const uint8_t* from, int first, Start start) {
  return read<Quad>(from + start(first));
}

// Integers.

TG_INLINE Words min_signed(Words a, Words b) { return static_cast<int32_t>(a) < static_cast<int32_t>(b) ? a : b; }
TG_INLINE Words max_signed(Words a, Words b) { return static_cast<int32_t>(a) > static_cast<int32_t>(b) ? a : b; }
TG_INLINE uint32_t largest_lane(Words words) { return words; }
TG_INLINE Words add_bytes(Words a, Words b) {
  return from_bytes([=](int i) { return (a >> (8 * i)) + (b >> (8 * i)); });
}
TG_INLINE Words multiply_halves(Words a, Words b) { return ((a * b) & 0xffff) | (((a >> 16) * (b >> 16)) << 16); }

// The first digit in `base` of each half, read as a fraction. The halves' low bytes must be zero.
TG_INLINE Words top_digits(Words a, int base) { return (((a >> 8) * static_cast<uint32_t>(base)) >> 8) & 0x00ff00ff; }

// Moves a field that starts at bit `from` of each byte to bit `to`, and leaves anything in the other bits.
TG_INLINE Words move_field(Words words, Words from, int to) { return (words >> from) << to; }

// Four consecutive fields, from bit First of each lane, each alone in its own byte at bit To.
template <int Width, int First, int To>
TG_INLINE Words spread(Words words) {
  return from_bytes([=](int i) { return (words >> (First + Width * i)) << To; }) & field_mask(Width, To);
}

TG_INLINE Table load_table(const void* from, int added) {
  return tabulate<uint8_t, 16>([=](int i) { return static_cast<const uint8_t*>(from)[i] + added; });
}
// Replaces each byte, which is below 16, with the table's.
TG_INLINE Words lookup(const Table& table, Words indices) {
  return from_bytes([&](int i) { return table[(indices >> (8 * i)) & 15]; });
}
// Replaces each half, which is below Count, with the table's.
template <int Count>
TG_INLINE Words lookup_halves(const uint16_t* table, Words indices) {
  return table[indices & 0xffff] | (Words{table[indices >> 16]} << 16);
}

// Sums, lane by lane, the products of codes from 0 to Largest with activations from -127 to 127.
template <int Largest>
struct Dot {
  Words sum;
  TG_INLINE void add(Words codes, Words x) {
    TG_UNROLL
    for (int i = 0; i < 32; i += 8) sum += static_cast<int8_t>(codes >> i) * static_cast<int8_t>(x >> i);
  }
  TG_INLINE Words result() const { return sum; }
};

// Floats.

TG_INLINE Floats as_floats(Words words) { return read<Floats>(&words); }
TG_INLINE Words as_words(Floats floats) { return read<Words>(&floats); }
TG_INLINE Floats to_floats(Words words) { return static_cast<Floats>(static_cast<int32_t>(words)); }
TG_INLINE Words round_to_words(Floats floats) { return static_cast<Words>(lrintf(floats)); }
TG_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
// The layers differ on NaN.
TG_INLINE Floats minimum(Floats a, Floats b) { return a < b ? a : b; }
TG_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
TG_INLINE Floats blend(Mask mask, Floats yes, Floats no) { return mask ? yes : no; }
TG_INLINE float sum_lanes(Floats floats) { return floats; }

TG_INLINE Floats from_float16(Words half) {
  const Words sign = (half & 0x8000) << 16, magnitude = half & 0x7fff;
  if (magnitude < 0x0400) return as_floats(sign | as_words(to_floats(magnitude) * 0x1p-24f));
  return as_floats(sign | ((magnitude << 13) + (magnitude < 0x7c00 ? 0x38000000 : 0x70000000)));
}
TG_INLINE Floats load_float16(const void* from) { return from_float16(load_halves(from)); }
TG_INLINE Floats repeat_float16(const void* from) { return load_float16(from); }

TG_INLINE Words to_float16(Floats value) {
  const Words sign = (as_words(value) >> 16) & 0x8000, magnitude = as_words(value) & 0x7fffffff;
  if (magnitude > 0x7f800000) return sign | 0x7e00;
  if (magnitude >= as_words(65520.0f)) return sign | 0x7c00;
  if (magnitude < as_words(0x1p-14f)) return sign | round_to_words(as_floats(magnitude) * 0x1p24f);
  return sign | ((magnitude - 0x38000000 + 0xfff + ((magnitude >> 13) & 1)) >> 13);
}

}  // namespace tg::scalar
