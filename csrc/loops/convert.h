// Conversions between float32 and the dtypes of inputs and outputs.
#pragma once

#include "simd/vector.h"

namespace tg::TG_ISA {

constexpr int item_size(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

TG_INLINE Words to_bfloat16(Floats values) {
  const Words bits = as_words(values);
  // Rounding could carry a NaN's payload into its sign, so every NaN becomes the standard one.
  const Words is_nan = Words(0) - ((Words(0x7f800000) - (bits & 0x7fffffff)) >> 31);
  const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return rounded ^ ((rounded ^ 0x7fc0) & is_nan);
}

TG_INLINE Floats load_as(Dtype dtype, const void* from) {
  if (dtype == Dtype::kFloat32) return load_floats(from);
  return dtype == Dtype::kFloat16 ? load_float16(from) : as_floats(load_halves(from) << 16);
}

TG_INLINE void store_as(Dtype dtype, void* to, Floats values) {
  if (dtype == Dtype::kFloat32) return store(to, values);
  store_halves(to, dtype == Dtype::kFloat16 ? to_float16(values) : to_bfloat16(values));
}

inline void to_floats(const void* in, Dtype dtype, int64_t count, float* out) {
  const auto* from = static_cast<const uint8_t*>(in);
  for (; count >= kLanes; count -= kLanes, from += kLanes * item_size(dtype), out += kLanes)
    store(out, load_as(dtype, from));
  if (count <= 0) return;
  float rest[kLanes] = {};
  std::memcpy(rest, from, count * item_size(dtype));
  store(rest, load_as(dtype, rest));
  std::memcpy(out, rest, count * sizeof(float));
}

// `in` and `bias` are readable in whole vectors.
inline void from_floats(const float* in, const float* bias, int64_t count, Dtype dtype, void* out) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats values = bias ? load_floats(in + i) + load_floats(bias + i) : load_floats(in + i);
    uint8_t* to = static_cast<uint8_t*>(out) + i * item_size(dtype);
    if (i + kLanes <= count) {
      store_as(dtype, to, values);
    } else {
      float rest[kLanes];
      store_as(dtype, rest, values);
      std::memcpy(to, rest, (count - i) * item_size(dtype));
    }
  }
}

}  // namespace tg::TG_ISA
