// The matmul in float32, for token counts too small to repay a call to torch's GEMM.
#pragma once

#include "loops/dequantize.h"

namespace tg::TG_ISA {

constexpr int kExactRows = 4;
constexpr int kExactTokens = kLanes == 8 ? 2 : 4;  // AVX2 has half as many registers

template <int Tokens>
TG_INLINE void add_exact_products(const float (*weights)[kRunSize], int count, const float* x, int64_t columns,
                                  float* out) {
  Floats sums[Tokens][kExactRows] = {};
  for (int i = 0; i < count; i += kLanes) {
    TG_UNROLL
    for (int n = 0; n < Tokens * kExactRows; ++n) {
      const int token = n / kExactRows, row = n % kExactRows;
      sums[token][row] =
          multiply_add(load_floats(weights[row] + i), load_floats(x + token * columns + i), sums[token][row]);
    }
  }
  TG_UNROLL
  for (int n = 0; n < Tokens * kExactRows; ++n) {
    out[n / kExactRows * kTileRows + n % kExactRows] += sum_lanes(sums[n / kExactRows][n % kExactRows]);
  }
}

TG_NOINLINE inline void multiply_exact(const Unpacker& format, const Tile& tile, const float* x, int tokens,
                                       float* out) {
  std::memset(out, 0, sizeof(float) * tokens * kTileRows);
  alignas(kCacheLine) float weights[kExactRows][kRunSize];
  for (int row = 0; row < tile.rows; row += kExactRows) {
    for (int64_t column = 0; column < tile.columns; column += kRunSize) {
      const int count = at_most(tile.columns - column, kRunSize);
      for (int i = 0; i < kExactRows; ++i)
        decode_run(format, tile, at_most(row + i, tile.rows - 1), column, count, weights[i]);
      for (int token = 0; token < tokens; token += kExactTokens) {
        with_constant<kExactTokens>(at_most(tokens - token, kExactTokens), [&](auto n) {
          add_exact_products<decltype(n)::value>(weights, count, x + token * tile.columns + column, tile.columns,
                                                 out + token * kTileRows + row);
        });
      }
    }
  }
}

}  // namespace tg::TG_ISA
