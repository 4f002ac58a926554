// The second product of a low-rank update. Its matrix has rows too short for dot products, so each row takes a lane.
#pragma once

#include "layers/rows.h"

namespace tg::TG_ISA {

inline void add_low_rank(const LowRankTile& tile) {
  constexpr int kQuads = 16;
  for (int64_t row = 0; row < tile.rows; row += kLanes) {
    for (int64_t first = 0; first < tile.rank; first += 4 * kQuads) {
      const int quads = at_most((tile.rank - first) / 4, kQuads);
      Quad columns[kQuads];
      for (int i = 0; i < quads; ++i)
        columns[i] = load_transposed(tile.matrix + row * tile.rank + first + 4 * i, tile.rank * sizeof(float));
      for (int64_t token = 0; token < tile.tokens; ++token) {
        const float* inner = tile.inner + token * tile.rank + first;
        Floats sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
        for (int i = 0; i < quads; ++i) {
          TG_UNROLL
          for (int j = 0; j < 4; ++j) sums[j] = multiply_add(as_floats(columns[i][j]), inner[4 * i + j], sums[j]);
        }
        float* out = tile.out + token * tile.out_stride + row;
        store(out, load_floats(out) + ((sums[0] + sums[1]) + (sums[2] + sums[3])));
      }
    }
  }
}

}  // namespace tg::TG_ISA
