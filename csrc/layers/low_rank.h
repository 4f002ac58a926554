// The matmuls of a low-rank update that are no dot products of long rows.
#pragma once

#include "layers/rows.h"

namespace tg::TG_ISA {

template <class RowAt>
TG_INLINE void add_four_rows(float* out, int vectors, const Array<Floats, 4>& factors, RowAt row_at) {
  for (int v = 0; v < vectors; ++v) {
    Floats sum = load_floats(out + v * kLanes);
    TG_UNROLL
    for (int i = 0; i < 4; ++i) sum = multiply_add(row_at(i, v), factors[i], sum);
    store(out + v * kLanes, sum);
  }
}

// Four columns of kLanes rows, or the last few and zeros.
TG_INLINE Quad load_columns(const float* first, int64_t stride, int64_t left) {
  if (left >= 4) return load_transposed(first, stride * sizeof(float));
  float padded[kLanes][4] = {};
  for (int row = 0; row < kLanes; ++row) {
    for (int i = 0; i < left; ++i) padded[row][i] = first[row * stride + i];
  }
  return load_transposed(padded, sizeof padded[0]);
}

// The matrix has rows too short for dot products, so each of them takes a lane.
inline void expand_rank(const ExpansionTile& tile) {
  constexpr int kQuads = 4;  // of the rank, which stay in the L1 cache
  const int vectors = static_cast<int>(tile.rows / kLanes);
  for (int64_t first = 0; first < tile.rank; first += 4 * kQuads) {
    const int quads = at_most(divide_up(tile.rank - first, 4), kQuads);
    Quad columns[kQuads][kLowRankWidth / kLanes];
    for (int v = 0; v < vectors; ++v) {
      for (int64_t quad = 0, column = first; quad < quads; ++quad, column += 4)
        columns[quad][v] = load_columns(tile.matrix + v * kLanes * tile.rank + column, tile.rank, tile.rank - column);
    }
    for (int64_t token = 0; token < tile.tokens; ++token) {
      float* out = tile.out + token * tile.out_stride;
      for (size_t line = 0; line < vectors * sizeof(Floats); line += kCacheLine)
        prefetch(ahead(out, 2 * tile.out_stride * sizeof(float) + line));
      for (int quad = 0; quad < quads; ++quad) {
        const int64_t column = first + 4 * quad;
        const auto factor = [&](int i) {
          return column + i < tile.rank ? tile.inner[token * tile.rank + column + i] : 0;
        };
        add_four_rows(out, vectors, {factor(0), factor(1), factor(2), factor(3)},
                      [&](int i, int v) TG_INLINE_LAMBDA { return as_floats(columns[quad][v][i]); });
      }
    }
  }
}

inline void sum_outer_products(const OuterProductTile& tile) {
  constexpr int kRanks = 16;  // whose sums stay in the L1 cache
  const int vectors = static_cast<int>(tile.columns / kLanes), bytes = vectors * sizeof(Floats);
  alignas(kCacheLine) static constexpr float kZeros[kLowRankWidth] = {};
  for (int64_t first = 0; first < tile.rank; first += kRanks) {
    const int ranks = at_most(tile.rank - first, kRanks);
    alignas(kCacheLine) float sums[kRanks][kLowRankWidth] = {};
    for (int64_t token = 0; token < tile.tokens; token += 4) {
      const float *rows[4], *inner[4];
      for (int i = 0; i < 4; ++i) {
        const bool is_past = token + i >= tile.tokens;
        rows[i] = is_past ? kZeros : tile.x + (token + i) * tile.stride;
        inner[i] = is_past ? kZeros : tile.inner + (token + i) * tile.rank + first;
      }
      for (int r = 0; r < ranks; ++r) {
        for (int line = 0; r < 4 && line < bytes; line += kCacheLine)
          prefetch_to_l2(ahead(rows[r], 8 * tile.stride * sizeof(float) + line));
        add_four_rows(sums[r], vectors, {inner[0][r], inner[1][r], inner[2][r], inner[3][r]},
                      [&](int i, int v) TG_INLINE_LAMBDA { return load_floats(rows[i] + v * kLanes); });
      }
    }
    for (int r = 0; r < ranks; ++r) std::memcpy(tile.out + (first + r) * tile.stride, sums[r], bytes);
  }
}

// Memory is the limit here, since a cache line holds one value of each of 16 matrices.
inline void dot_strided(const StridedRow& p) {
  const int64_t lines_per_pass = divide_up(p.line_count, divide_up(p.slots, kStridedSlots));
  for (int64_t first = 0, line = 0; first < p.slots; first += kStridedSlots, line += lines_per_pass) {
    const int64_t lines = at_most(p.line_count - line, static_cast<int>(lines_per_pass));
    const char* weights = p.row;
    int64_t starts[kStridedSlots];
    float sums[kStridedSlots] = {};
    for (int i = 0; i < kStridedSlots; ++i) starts[i] = p.starts[first + i];
    const float* x = p.x + first * p.columns;
    for (int64_t column = 0; column < p.columns; ++column, weights += p.stride, x += kStridedSlots) {
      for (int64_t i = 0; i < lines; ++i) prefetch_to_l2(ahead(weights, p.ahead + p.lines[line + i]));
      TG_UNROLL
      for (int i = 0; i < kStridedSlots; ++i) sums[i] += read<float>(weights + starts[i]) * x[i];
    }
    std::memcpy(p.out + first, sums, sizeof sums);
  }
}

// Each column has a load instruction of its own, by which the processor prefetches it.
template <int Columns>
TG_INLINE void add_columns_to(Row out, const char* first, int64_t stride, const float* x, int64_t rows) {
  Array<Floats, Columns> factors;
  for (int i = 0; i < Columns; ++i) factors[i] = x[i];
  for_each_vector(rows, [&](Lanes at) TG_INLINE_LAMBDA {
    Floats sum = at.of(out);
    TG_UNROLL
    for (int i = 0; i < Columns; ++i)
      sum = sum + at.of(float_row(reinterpret_cast<const float*>(first + i * stride))) * factors[i];
    at.set(out, sum);
  });
}

// `dot_strided`'s very bits, for one matrix whose columns are contiguous and `stride` bytes apart.
inline void sum_columns(float* out, Row matrix, int64_t stride, const float* x, int64_t rows, int64_t columns) {
  constexpr int kTogether = 8;
  std::memset(out, 0, rows * sizeof(float));
  int64_t column = 0;
  for (; column + kTogether <= columns; column += kTogether)
    add_columns_to<kTogether>(float_row(out), matrix.data + column * stride, stride, x + column, rows);
  for (; column < columns; ++column)
    add_columns_to<1>(float_row(out), matrix.data + column * stride, stride, x + column, rows);
}

}  // namespace tg::TG_ISA
