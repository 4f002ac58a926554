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

// Each sum takes the steps that it would in `dot_rows_of`, so a token has the same bits alone and among others.
template <Dtype Weights>
TG_INLINE void dot_tokens_of(float* sums, const float* x, char* const* rows, int64_t count) {
  constexpr int kRows = 4;  // With their totals, these fill AVX2's registers.
  for (int first = 0; first < kDotRows; first += kRows) {
    Floats totals[kDotTokens * kRows];
    TG_UNROLL
    for (int i = 0; i < kDotTokens * kRows; ++i) totals[i] = 0.0f;
    for_each_vector(count, [&](Lanes at) TG_INLINE_LAMBDA {
      Floats values[kDotTokens];
      TG_UNROLL
      for (int token = 0; token < kDotTokens; ++token) values[token] = at.of(float_row(x + token * count));
      TG_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Floats weights = at.of({rows[first + i], Weights});
        TG_UNROLL
        for (int token = 0; token < kDotTokens; ++token)
          totals[token * kRows + i] = multiply_add(weights, values[token], totals[token * kRows + i]);
      }
    });
    TG_UNROLL
    for (int i = 0; i < kDotTokens * kRows; ++i) sums[i / kRows * kDotRows + first + i % kRows] = sum_lanes(totals[i]);
  }
}

inline void dot_tokens(float* sums, const float* x, char* const* rows, Dtype weights, int64_t count) {
  if (weights == Dtype::kFloat32) return dot_tokens_of<Dtype::kFloat32>(sums, x, rows, count);
  if (weights == Dtype::kFloat16) return dot_tokens_of<Dtype::kFloat16>(sums, x, rows, count);
  dot_tokens_of<Dtype::kBfloat16>(sums, x, rows, count);
}

}  // namespace tg::TG_ISA
