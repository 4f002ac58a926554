// Blocks side by side, one in each lane. Every step of a fit is then elementwise, and no block sees another.
#pragma once

#include "simd/vector.h"

// Fully unrolled, a loop's sums are put off to its end, and their terms spill.
#if defined(__GNUC__) || defined(__clang__)
#define TG_UNROLL_TWICE _Pragma("GCC unroll 2")
#else
#define TG_UNROLL_TWICE
#endif

namespace tg::TG_ISA::encoders {

constexpr float kHuge = 3e38f, kTiny = 1e-30f;
constexpr float kLargestHalf = 65504, kLeastHalf = 0x1p-24f;

// Lane by lane, for any struct of vectors.
template <class T>
TG_INLINE T select(Mask mask, const T& yes, const T& no) {
  constexpr int count = sizeof(T) / sizeof(Floats);
  auto chosen = read<Array<Floats, count>>(&no);
  const auto other = read<Array<Floats, count>>(&yes);
  TG_UNROLL
  for (int i = 0; i < count; ++i) chosen[i] = blend(mask, other[i], chosen[i]);
  return read<T>(&chosen);
}

TG_INLINE Floats absolute(Floats a) { return as_floats(as_words(a) & 0x7fffffff); }
TG_INLINE Floats opposite(Floats a) { return as_floats(as_words(a) ^ 0x80000000); }
TG_INLINE Words sign_bit(Floats a) { return as_words(a) & 0x80000000; }
TG_INLINE Floats square(Floats a) { return a * a; }
TG_INLINE Floats clamp(Floats a, Floats low, Floats high) { return minimum(maximum(a, low), high); }
// Zero where the divisor is next to nothing.
TG_INLINE Floats ratio(Floats a, Floats b) { return blend(Floats(kTiny) < absolute(b), a / b, 0.0f); }

// Rounds `a * b`, if it is below 2^22: a sum of this size has no bits left for a fraction.
TG_INLINE Floats round_product(Floats a, Floats b) { return multiply_add(a, b, 0x1.8p23f) - 0x1.8p23f; }

TG_INLINE Floats nearest_half(Floats a) { return from_float16(to_float16(clamp(a, -kLargestHalf, kLargestHalf))); }
// The nearest float16 that is not zero.
TG_INLINE Floats nonzero_half(Floats a) {
  return as_floats(as_words(nearest_half(maximum(absolute(a), kLeastHalf))) | sign_bit(a));
}

// Whichever candidate has had the least error so far; the first, among equals.
template <class T>
struct Best {
  T value{};
  Floats error = kHuge;

  TG_INLINE void offer(const T& candidate, Floats its_error) {
    value = select(its_error < error, candidate, value);
    error = minimum(its_error, error);
  }
};

// Values that share a scale, and the weight of each one's squared error.
template <int Size>
struct Group {
  const Floats* values;
  const Floats* weights;

  template <int Part>
  TG_INLINE Group<Part> part(int index) const {
    return {values + index * Part, weights + index * Part};
  }

  struct Range {
    Floats low, high;
    TG_INLINE Floats extreme() const { return blend(high < opposite(low), low, high); }
  };

  TG_INLINE Range range() const {
    Range range{values[0], values[0]};
    for (int i = 1; i < Size; ++i) range = {minimum(range.low, values[i]), maximum(range.high, values[i])};
    return range;
  }
};

// Lane n takes the Size floats at `from + n * Size`.
template <int Size>
TG_INLINE void load_blocks(const float* from, Floats* to) {
  for (int i = 0; i < Size; i += 4) {
    const Quad quad = load_transposed(from + i, Size * sizeof(float));
    TG_UNROLL
    for (int j = 0; j < 4; ++j) to[i + j] = as_floats(quad[j]);
  }
}

// The bytes of each lane's block, which start as zeros.
template <int Bytes>
class Packed {
 public:
  // `value` has at most `width` bits. They go `bit` bits after the start of the byte `field`.
  TG_INLINE void put(int field, int bit, int width, Words value) {
    const int word = (8 * field + bit) / 32, shift = (8 * field + bit) % 32;
    words_[word] = words_[word] | (value << shift);
    if (shift + width > 32) words_[word + 1] = words_[word + 1] | (value >> (32 - shift));
  }

  TG_INLINE void put_half(int field, Floats value) { put(field, 0, 16, to_float16(value)); }

  // Width bits of each value, from its bit `lowest`. Run values in a row take the same bits of Run bytes, and the next
  // Run the bits above those.
  template <int Width, int Run = 1>
  TG_INLINE void put_all(int field, const Words* values, int count, int lowest = 0) {
    constexpr int per_byte = 8 / Width;
    TG_UNROLL
    for (int i = 0; i < count; ++i) {
      const int byte = i / (Run * per_byte) * Run + i % Run;
      put(field + byte, i / Run % per_byte * Width, Width, (values[i] >> lowest) & ((1u << Width) - 1));
    }
  }

  TG_INLINE void store_blocks(uint8_t* to) const {
    TG_UNROLL
    for (int first = 0; first < Bytes; first += 16) {
      uint8_t pieces[kLanes][16];
      store_transposed(pieces, read<Quad>(words_ + first / 4));
      for (int lane = 0; lane < kLanes; ++lane)
        std::memcpy(to + lane * Bytes + first, pieces[lane], at_most(Bytes - first, 16));
    }
  }

 private:
  Words words_[divide_up(Bytes, 16) * 4] = {};
};

}  // namespace tg::TG_ISA::encoders
