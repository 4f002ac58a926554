// The matmuls of a low-rank update whose outputs are wide. Each adds four rows at a time, times four factors.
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

// The matrix has rows too short for dot products, so each of them takes a lane.
inline void expand_rank(const ExpansionTile& tile) {
  constexpr int kQuads = 4;  // of the rank, which stay in the L1 cache
  const int vectors = static_cast<int>(tile.rows / kLanes);
  for (int64_t first = 0; first < tile.rank; first += 4 * kQuads) {
    const int quads = at_most((tile.rank - first) / 4, kQuads);
    Quad columns[kQuads][kLowRankWidth / kLanes];
    for (int v = 0; v < vectors; ++v) {
      for (int quad = 0; quad < quads; ++quad)
        columns[quad][v] =
            load_transposed(tile.matrix + v * kLanes * tile.rank + first + 4 * quad, tile.rank * sizeof(float));
    }
    for (int64_t token = 0; token < tile.tokens; ++token) {
      float* out = tile.out + token * tile.out_stride;
      for (int line = 0; line < tile.rows * 4; line += kCacheLine) prefetch(ahead(out, 8 * tile.out_stride + line));
      for (int quad = 0; quad < quads; ++quad) {
        const float* inner = tile.inner + token * tile.rank + first + 4 * quad;
        add_four_rows(out, vectors, {inner[0], inner[1], inner[2], inner[3]},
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

}  // namespace tg::TG_ISA
