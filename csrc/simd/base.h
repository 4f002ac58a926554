// Compile-time helpers for the vector layers.
//
// Code that is compiled once per instruction set lives in that set's namespace and calls no inline function outside
// it. The linker keeps one copy of such a function, and might keep the one that this processor cannot run.
#pragma once

#include <cstring>

#include "kernels.h"

#if defined(__GNUC__) || defined(__clang__)
#define TG_INLINE inline __attribute__((always_inline))
#define TG_INLINE_LAMBDA __attribute__((always_inline))
#define TG_NOINLINE __attribute__((noinline))
#define TG_UNROLL _Pragma("GCC unroll 32")
#else
#define TG_INLINE __forceinline
#define TG_INLINE_LAMBDA
#define TG_NOINLINE __declspec(noinline)
#define TG_UNROLL
#endif

namespace tg::TG_ISA {

template <int N>
struct Constant {
  static constexpr int value = N;
  constexpr operator int() const { return N; }
};

template <class T, int N>
struct Array {
  T items[N];
  constexpr T& operator[](int i) { return items[i]; }
  constexpr const T& operator[](int i) const { return items[i]; }
};

// Calls `body` with each of the constants Begin, Begin + Step... below End.
template <int Begin, int End, int Step = 1, class Body>
TG_INLINE void unroll(Body body) {
  if constexpr (Begin < End) {
    body(Constant<Begin>{});
    unroll<Begin + Step, End, Step>(body);
  }
}

// Calls `body` with `value`, from 1 to Most, as a constant.
template <int Most, class Body>
TG_INLINE void with_constant(int value, Body body) {
  if (value == Most) return body(Constant<Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(value, body);
}

template <class T, int N, class Item>
constexpr Array<T, N> tabulate(Item item) {
  Array<T, N> table{};
  for (int i = 0; i < N; ++i) table[i] = static_cast<T>(item(i));
  return table;
}

template <class T>
TG_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int at_most(int64_t value, int limit) { return value < limit ? static_cast<int>(value) : limit; }
constexpr uint32_t in_each_byte(int byte) { return 0x01010101u * static_cast<uint8_t>(byte); }
constexpr uint32_t field_mask(int width, int lowest_bit) { return in_each_byte(((1 << width) - 1) << lowest_bit); }

// In the plan of a gather, a byte that is to be zero.
constexpr int kNoByte = -1;

// The largest code of the formats whose codes span all of int8.
constexpr int kFullRange = 255;

}  // namespace tg::TG_ISA
