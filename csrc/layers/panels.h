// The float32 matmul of attention, on panels that give each of several queries a lane.
#pragma once

#include "layers/rows.h"

namespace tg::TG_ISA {

constexpr int kQueryVectors = kLanes == 8 ? 2 : 4, kPanelQueries = kQueryVectors * kLanes;
constexpr int kPanelHeight = 6;  // with the vectors, a tile that fills the registers

using QueryPanel = Array<Floats, kQueryVectors>;

// `out[i] = kept * out[i] + sum over k of scalars[i * row_stride + k * depth_stride] * panels[k]`, for i below Height.
template <int Height>
TG_NOINLINE void multiply_panels(QueryPanel* out, const QueryPanel* kept, const float* scalars, int64_t row_stride,
                                 int64_t depth_stride, const QueryPanel* panels, int depth) {
  Floats sums[Height][kQueryVectors];
  TG_UNROLL
  for (int n = 0; n < Height * kQueryVectors; ++n) {
    const int i = n / kQueryVectors, v = n % kQueryVectors;
    sums[i][v] = kept ? out[i][v] * (*kept)[v] : Floats(0.0f);
  }
  for (int k = 0; k < depth; ++k, scalars += depth_stride) {
    Floats panel[kQueryVectors];
    TG_UNROLL
    for (int v = 0; v < kQueryVectors; ++v) panel[v] = as_floats(held(as_words(panels[k][v])));
    TG_UNROLL
    for (int n = 0; n < Height * kQueryVectors; ++n) {
      const int i = n / kQueryVectors, v = n % kQueryVectors;
      sums[i][v] = multiply_add(scalars[i * row_stride], panel[v], sums[i][v]);
    }
  }
  TG_UNROLL
  for (int n = 0; n < Height * kQueryVectors; ++n)
    out[n / kQueryVectors][n % kQueryVectors] = sums[n / kQueryVectors][n % kQueryVectors];
}

inline void multiply_all(QueryPanel* out, int height, const QueryPanel* kept, const float* scalars, int64_t row_stride,
                         int64_t depth_stride, const QueryPanel* panels, int depth) {
  for (int i = 0; i < height; i += kPanelHeight) {
    with_constant<kPanelHeight>(at_most(height - i, kPanelHeight), [&](auto rows) {
      multiply_panels<decltype(rows)::value>(out + i, kept, scalars + i * row_stride, row_stride, depth_stride, panels,
                                             depth);
    });
  }
}

TG_INLINE float& lane_of(QueryPanel& panel, int lane) { return reinterpret_cast<float*>(&panel)[lane]; }

// Applies one query's mask to the scores of `count` keys from `first` on.
TG_INLINE void hide(const Visible& visible, int lane, int64_t first, int count, QueryPanel* scores) {
  for (int key = 0; visible.bias && key < count; ++key) {
    const float bias = visible.bias[first + key];
    lane_of(scores[key], lane) = bias == -kInfinity ? bias : lane_of(scores[key], lane) + bias;
  }
  for (int key = 0; key < count && first + key < visible.first; ++key) lane_of(scores[key], lane) = -kInfinity;
  for (int key = count - 1; key >= 0 && first + key >= visible.end; --key) lane_of(scores[key], lane) = -kInfinity;
}

}  // namespace tg::TG_ISA
