// Reading and writing rows of any dtype and length in vectors, and the functions that layers apply to them.
#pragma once

#include <math.h>

#include "loops/convert.h"

namespace tg::TG_ISA {

constexpr float kInfinity = HUGE_VALF;

TG_INLINE Row after_bytes(Row row, int64_t bytes) { return {row.data + bytes, row.dtype}; }
TG_INLINE Row float_row(const float* values) {
  return {reinterpret_cast<char*>(const_cast<float*>(values)), Dtype::kFloat32};
}

TG_NOINLINE inline Floats load_rest(Dtype dtype, const char* from, int count) {
  float rest[kLanes] = {};
  std::memcpy(rest, from, count * item_size(dtype));
  return load_as(dtype, rest);
}

TG_NOINLINE inline void store_rest(Dtype dtype, char* to, int count, Floats values) {
  float rest[kLanes];
  store_as(dtype, rest, values);
  std::memcpy(to, rest, count * item_size(dtype));
}

// One vector's place in a row. The lanes past `count` read as zero, and are not written.
struct Lanes {
  int64_t start;
  int count;

  TG_INLINE Floats of(Row row, int64_t shift = 0) const {
    const char* from = row.data + (start + shift) * item_size(row.dtype);
    return count == kLanes ? load_as(row.dtype, from) : load_rest(row.dtype, from, count);
  }
  TG_INLINE void set(Row row, Floats values, int64_t shift = 0) const {
    char* to = row.data + (start + shift) * item_size(row.dtype);
    count == kLanes ? store_as(row.dtype, to, values) : store_rest(row.dtype, to, count, values);
  }
};

template <class Body>
TG_INLINE void for_each_vector(int64_t count, Body body) {
  int64_t start = 0;
  for (; start + kLanes <= count; start += kLanes) body(Lanes{start, kLanes});
  if (start < count) body(Lanes{start, static_cast<int>(count - start)});
}

// e^x, to about 2 parts in 10^7. It is zero below e^-87, stops growing at e^88, and keeps NaN.
TG_INLINE Floats exponential(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kRounder = 0x1.8p23f;  // a sum of this size has no bits left for a fraction
  constexpr float kTaylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  const Floats limited = blend(Floats(88.0f) < x, 88.0f, x);
  const Floats shifted = multiply_add(limited, kLog2E, kRounder), power = shifted - kRounder;
  const Floats rest = multiply_add(power, -kLn2Low, multiply_add(power, -kLn2High, limited));
  Floats series = 1.0f / 720;
  TG_UNROLL
  for (const float term : kTaylor) series = multiply_add(series, rest, term);
  return blend(x < Floats(-87.0f), 0.0f, series * as_floats((as_words(shifted) + 127) << 23));
}

TG_INLINE Floats sigmoid(Floats x) { return Floats(1.0f) / (exponential(Floats(0.0f) - x) + 1.0f); }

// `cap * tanh(score / cap)`
TG_INLINE Floats soft_capped(Floats score, float cap) {
  return multiply_add(sigmoid(score * (2 / cap)), 2 * cap, -cap);
}

}  // namespace tg::TG_ISA
