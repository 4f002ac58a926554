// Dot products with weights that are not quantized. Those of 16 bits are converted in registers.
#pragma once

#include "layers/rows.h"

namespace tg::TG_ISA {

template <Dtype Weights>
TG_INLINE void dot_rows_of(float* sums, Row x, char* const* rows, int64_t count) {
  Floats totals[kDotRows];
  TG_UNROLL
  for (int i = 0; i < kDotRows; ++i) totals[i] = 0.0f;
  for_each_vector(count, [&](Lanes at) {
    const Floats values = at.of(x);
    TG_UNROLL
    for (int i = 0; i < kDotRows; ++i) totals[i] = multiply_add(at.of({rows[i], Weights}), values, totals[i]);
  });
  TG_UNROLL
  for (int i = 0; i < kDotRows; ++i) sums[i] = sum_lanes(totals[i]);
}

inline void dot_rows(float* sums, Row x, char* const* rows, Dtype weights, int64_t count) {
  if (weights == Dtype::kFloat32) return dot_rows_of<Dtype::kFloat32>(sums, x, rows, count);
  if (weights == Dtype::kFloat16) return dot_rows_of<Dtype::kFloat16>(sums, x, rows, count);
  dot_rows_of<Dtype::kBfloat16>(sums, x, rows, count);
}

}  // namespace tg::TG_ISA
