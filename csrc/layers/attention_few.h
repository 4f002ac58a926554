// Attention for a few queries: one pass over the keys and one over the values, at the speed of memory.
#pragma once

#include "layers/rows.h"

namespace tg::TG_ISA {

constexpr int kAtOnce = kLanes == 8 ? 2 : 4;  // keys, or vectors of a value; AVX2 has half as many registers

// A tile's keys or values. The dtype is a constant, so that no loop tests it.
template <Dtype dtype>
struct CachedRows {
  char* data;
  int64_t stride;

  TG_INLINE Row operator[](int64_t key) const { return {data + key * stride, dtype}; }
};

template <Dtype dtype, int Rows>
TG_INLINE void score_keys(const AttentionTile& tile, const float* queries, int padded, float (*scores)[kFewQueryKeys]) {
  const CachedRows<dtype> keys{tile.keys.data, tile.key_stride}, values{tile.values.data, tile.value_stride};
  for (int64_t key = tile.first; key < tile.end; key += kAtOnce) {
    Row rows[kAtOnce];
    TG_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      rows[i] = keys[key + i < tile.end ? key + i : key];
      for (int line = 0; line < 2 * tile.key_size; line += kCacheLine)
        prefetch(ahead(rows[i].data, 16 * keys.stride + line));
      for (int line = 0; line < 2 * tile.value_size; line += kCacheLine)
        prefetch_to_l2(ahead(values.data, (key + i) * values.stride + line));
    }
    Floats dots[Rows][kAtOnce] = {};
    for_each_vector(tile.key_size, [&](Lanes at) TG_INLINE_LAMBDA {
      TG_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const Floats part = at.of({rows[i].data, dtype});
        TG_UNROLL
        for (int row = 0; row < Rows; ++row)
          dots[row][i] = multiply_add(part, load_floats(queries + row * padded + at.start), dots[row][i]);
      }
    });
    TG_UNROLL
    for (int n = 0; n < Rows * kAtOnce; ++n)
      scores[n / kAtOnce][key - tile.first + n % kAtOnce] = sum_lanes(dots[n / kAtOnce][n % kAtOnce]);
  }
}

// Turns one row's scores into weights.
inline void weigh_keys(const AttentionTile& tile, int row, float* scores) {
  const int count = static_cast<int>(tile.end - tile.first);
  const Visible& visible = tile.visible[row];
  if (tile.softcap != 0)
    for_each_vector(count,
                    [&](Lanes at) { at.set(float_row(scores), soft_capped(at.of(float_row(scores)), tile.softcap)); });
  if (visible.bias) {
    for (int i = 0; i < count; ++i) {
      const float bias = visible.bias[tile.first + i];
      scores[i] = bias == -kInfinity ? bias : scores[i] + bias;
    }
  }
  for (int i = 0; i < at_most(visible.first - tile.first, count); ++i) scores[i] = -kInfinity;
  const int padded = static_cast<int>(divide_up(count, kLanes)) * kLanes;
  for (int i = visible.end < tile.first ? 0 : at_most(visible.end - tile.first, count); i < padded; ++i)
    scores[i] = -kInfinity;

  Floats highest = kLowestScore;
  for (int i = 0; i < padded; i += kLanes) highest = maximum(highest, load_floats(scores + i));
  float lanes[kLanes], largest = kLowestScore;
  store(lanes, highest);
  for (const float lane : lanes) largest = lane > largest ? lane : largest;
  Floats total = 0.0f;
  for (int i = 0; i < padded; i += kLanes) {
    const Floats weights = exponential(load_floats(scores + i) - largest);
    store(scores + i, weights);
    total = total + weights;
  }
  tile.largest[row] = largest, tile.total[row] = sum_lanes(total);
}

// `Vectors` vectors of each row's sum, from `at` on.
template <Dtype dtype, int Rows, int Vectors>
TG_INLINE void sum_values(const AttentionTile& tile, const float (*weights)[kFewQueryKeys], Lanes at) {
  const CachedRows<dtype> values{tile.values.data, tile.value_stride};
  Floats sums[Rows][Vectors] = {};
  for (int64_t key = tile.first; key < tile.end; ++key) {
    TG_UNROLL
    for (int i = 0; i < Vectors; ++i) {
      const Floats part = at.of(values[key], i * kLanes);
      TG_UNROLL
      for (int row = 0; row < Rows; ++row)
        sums[row][i] = multiply_add(part, weights[row][key - tile.first], sums[row][i]);
    }
  }
  TG_UNROLL
  for (int n = 0; n < Rows * Vectors; ++n)
    at.set(float_row(tile.sums + n / Vectors * tile.value_size), sums[n / Vectors][n % Vectors], n % Vectors * kLanes);
}

template <Dtype dtype, int Rows>
TG_NOINLINE void attend_rows(const AttentionTile& tile) {
  const int padded = static_cast<int>(divide_up(tile.key_size, kLanes)) * kLanes;
  for (int row = 0; row < Rows; ++row) {
    for_each_vector(tile.key_size, [&](Lanes at) {
      store(tile.scratch + row * padded + at.start, at.of(tile.queries[row]) * tile.scale);
    });
  }
  alignas(kCacheLine) float scores[Rows][kFewQueryKeys];
  score_keys<dtype, Rows>(tile, tile.scratch, padded, scores);
  for (int row = 0; row < Rows; ++row) weigh_keys(tile, row, scores[row]);
  int start = 0;
  for (; start + kAtOnce * kLanes <= tile.value_size; start += kAtOnce * kLanes)
    sum_values<dtype, Rows, kAtOnce>(tile, scores, {start, kLanes});
  for (; start < tile.value_size; start += kLanes)
    sum_values<dtype, Rows, 1>(tile, scores, {start, at_most(tile.value_size - start, kLanes)});
}

inline void attend_few(const AttentionTile& tile) {
  with_constant<kFewQueries>(tile.rows, [&](auto rows) {
    constexpr int kRows = decltype(rows)::value;
    tile.keys.dtype == Dtype::kFloat16 ? attend_rows<Dtype::kFloat16, kRows>(tile)
                                       : attend_rows<Dtype::kBfloat16, kRows>(tile);
  });
}

}  // namespace tg::TG_ISA
