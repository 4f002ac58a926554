// The int8 backward matmul, `grad @ W`, with one token to a lane.
//
// The sum runs over rows, and each row has scales of its own, so they cannot be applied after the sum as in the forward
// matmul. Instead the gradient is multiplied by one column group's scales and then rounded, afresh for each group. The
// weights' codes are used as they are.
#pragma once

#include "loops/convert.h"
#include "loops/unpack.h"

namespace tg::TG_ISA {

constexpr int kRowQuads = kTileRows / 4;
constexpr int kLaneTokens = kTileVectors * kLanes;
static_assert(kBackwardTokens % kLaneTokens == 0);

constexpr int sum_at(int token, int column) {
  return token / kBackwardRun * kBackwardStride + column * kBackwardRun + token % kBackwardRun;
}

// A tile's strip, laid out so that all that one column group needs lies together. Groups are at their positions.
struct alignas(kCacheLine) Columns {
  uint32_t codes[kGroups][kSteps][kRowQuads][4];  // each word has four rows of one of a step's columns
  float scales[kGroups][kTileRows];
  float offsets[kGroups][kTileRows];  // the value of the middle code
};

// Exchanges the upper part of each of `a`'s fields with the lower part of `b`'s.
TG_INLINE void exchange(Words& a, Words& b, int bits, uint32_t lower) {
  const Words difference = ((a >> bits) ^ b) & lower;
  a = a ^ (difference << bits), b = b ^ difference;
}

inline void transpose_tile(const Strip* rows, const Coding& coding, Columns& __restrict out) {
  for (int row = 0; row < kTileRows; row += 4) {
    for (int first = 0; first < kGroups; first += kLanes) {
      for (int step = 0; step < kSteps; ++step) {
        Quad q = quad_of([&](int i) { return load_words(rows[row + i].codes[step] + first); });
        exchange(q[0], q[1], 8, 0x00ff00ff), exchange(q[2], q[3], 8, 0x00ff00ff);
        exchange(q[0], q[2], 16, 0x0000ffff), exchange(q[1], q[3], 16, 0x0000ffff);
        store_transposed(out.codes[first][step][row / 4], q, sizeof out.codes[0]);
      }
      const Quad scales = quad_of([&](int i) { return load_words(rows[row + i].scales + first); });
      store_transposed(out.scales[first] + row, scales, sizeof out.scales[0]);
      if (!coding.has_offset) continue;
      const Quad offsets = quad_of([&](int i) {
        const Floats offset = load_floats(rows[row + i].offsets + first);
        return as_words(multiply_add(as_floats(scales[i]), 0.5f * coding.largest, offset));
      });
      store_transposed(out.offsets[first] + row, offsets, sizeof out.offsets[0]);
    }
  }
}

using LaneGradient = Floats[kTileRows][kTileVectors];

// Reads one vector of tokens' gradients for `rows` rows. The other lanes and rows get zeros.
inline void load_gradient(const Gradient& grad, int first_token, int rows, int vector, LaneGradient& out) {
  const auto* from = static_cast<const char*>(ahead(grad.values, first_token * grad.token_bytes));
  const int tokens = at_most(grad.tokens - first_token, kLanes), bytes = kTileRows * item_size(grad.dtype);
  // What this vector reads next: later tokens, or the next tile's first. A whole tile's would evict each other.
  const bool is_last = first_token + kLaneTokens >= grad.tokens;
  const int64_t next =
      is_last ? bytes - first_token / kLaneTokens * kLaneTokens * grad.token_bytes : kLaneTokens * grad.token_bytes;
  for (int token = 0; token < kLanes; ++token) {
    for (int line = 0; line < bytes; line += kCacheLine)
      prefetch_to_l2(ahead(from, next + token * grad.token_bytes + line));
  }
  const auto transpose_from = [&](const char* values, int64_t stride) {
    for (int row = 0; row < kTileRows; row += 4) {
      const Quad quad = load_transposed(values + row * sizeof(float), stride);
      for (int i = 0; i < 4; ++i) out[row + i][vector] = as_floats(quad[i]);
    }
  };
  const bool is_whole = tokens == kLanes && rows == kTileRows;
  if (is_whole && grad.dtype == Dtype::kFloat32) return transpose_from(from, grad.token_bytes);
  alignas(kCacheLine) float values[kLanes][kTileRows];
  if (!is_whole) std::memset(values, 0, sizeof values);
  for (int token = 0; token < tokens; ++token)
    to_floats(from + token * grad.token_bytes, grad.dtype, rows, values[token]);
  transpose_from(reinterpret_cast<const char*>(values), sizeof values[0]);
}

// The tokens' gradients, times the scales of one column group, in int8.
struct RoundedGradient {
  Words codes[kRowQuads][kTileVectors];
  Floats scale[kTileVectors];
  Floats added[kTileVectors];  // to each column of the group: what its offsets and its zero contribute
};

// `middle` is the code that rounding errors are taken about, since they are multiplied by the codes.
template <bool HasOffset>
TG_NOINLINE void round_gradient(const LaneGradient& grad, const float* scales, const float* offsets, float middle,
                                RoundedGradient& __restrict out) {
  LaneGradient scaled;
  Words largest[kTileVectors];  // compared as integers, where NaN is the largest
  Floats exact[2][kTileVectors] = {};
  // Starting above zero keeps the reciprocal finite.
  for (Words& each : largest) each = as_words(Floats(0x1p-112f));
  for (int first = 0; first < kTileRows; first += 4) {
    TG_UNROLL
    for (int cell = 0; cell < 4 * kTileVectors; ++cell) {
      const int i = cell / kTileVectors, v = cell % kTileVectors, row = first + i;
      const Floats values = as_floats(held(as_words(grad[row][v]))), product = values * scales[row];
      scaled[row][v] = product;
      largest[v] = max_signed(largest[v], as_words(product) & 0x7fffffff);
      if constexpr (HasOffset) exact[i % 2][v] = multiply_add(values, offsets[row], exact[i % 2][v]);
    }
  }

  // Adding kHigh rounds to a multiple of 256. Taking kDown off then leaves that code, plus 128, in the second byte of a
  // float whose last bit is worth 1, so the next sum puts a code in the first byte. A shift drops the exponent.
  constexpr float kHigh = 0x1p31f + 128 * 256, kDown = 0x1p31f - (0x1p23f + 128);
  constexpr uint32_t kExponentAndSigns = 0x4b000000 ^ in_each_byte(128);
  TG_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    const Floats top = as_floats(largest[v]), reciprocal = Floats(127.0f) / top, times_256 = reciprocal * 256.0f;
    Dot<1> sum{0};
    TG_UNROLL
    for (int quad = 0; quad < kRowQuads; ++quad) {
      const auto pair = [&](int row) TG_INLINE_LAMBDA {
        const Floats high = multiply_add(scaled[row + 1][v], times_256, kHigh) - kDown;
        return as_words(multiply_add(scaled[row][v], reciprocal, high));
      };
      out.codes[quad][v] = pair(4 * quad) ^ (pair(4 * quad + 2) << 16) ^ kExponentAndSigns;
      sum.add(in_each_byte(1), out.codes[quad][v]);
    }
    out.scale[v] = top * (1.0f / 127);
    out.added[v] = to_floats(sum.result()) * out.scale[v] * -middle;
    if constexpr (HasOffset) out.added[v] = out.added[v] + (exact[0][v] + exact[1][v]);
  }
}

// Adds to the 16 columns of the group at `position`.
template <int Largest>
TG_NOINLINE void add_columns(const Columns& tile, int position, const RoundedGradient& grad, float* sums) {
  for (int step = 0; step < kSteps; ++step) {
    Dot<Largest> dots[4][kTileVectors] = {};
    TG_UNROLL
    for (int quad = 0; quad < kRowQuads; ++quad) {
      Words tokens[kTileVectors];
      TG_UNROLL
      for (int v = 0; v < kTileVectors; ++v) tokens[v] = held(grad.codes[quad][v]);
      TG_UNROLL
      for (int column = 0; column < 4; ++column) {
        const Words weights = held(Words(tile.codes[position][step][quad][column]));
        TG_UNROLL
        for (int v = 0; v < kTileVectors; ++v) dots[column][v].add(weights, tokens[v]);
      }
    }
    TG_UNROLL
    for (int cell = 0; cell < 4 * kTileVectors; ++cell) {
      const int column = cell / kTileVectors, v = cell % kTileVectors;
      float* total = sums + sum_at(v * kLanes, 4 * step + column);
      store(total,
            multiply_add(to_floats(dots[column][v].result()), grad.scale[v], load_floats(total) + grad.added[v]));
    }
  }
}

using AddColumns = void (*)(const Columns&, int, const RoundedGradient&, float*);

TG_NOINLINE inline void multiply_backward(const Unpacker& format, AddColumns add, const Tile& tile, int64_t strip,
                                          const Gradient& grad, float* sums) {
  const Coding& coding = format.coding;
  const uint8_t* blocks = tile.blocks + strip * format.strip_bytes;
  Strip rows[kTileRows];
  format.unpack(blocks, tile.row_bytes, tile.rows, *tile.codebook, rows);
  std::memset(rows + tile.rows, 0, sizeof(Strip) * (kTileRows - tile.rows));
  Columns columns;
  transpose_tile(rows, coding, columns);
  for (int row = kTileRows; row < 2 * kTileRows; ++row) {  // the next tile's
    for (int line = 0; line < format.strip_bytes + kCacheLine; line += kCacheLine)
      prefetch_to_l2(ahead(blocks, row * tile.row_bytes + line));
  }

  const int groups = at_most(tile.columns / kGroupSize - strip * kGroups, kGroups);
  const auto round = coding.has_offset ? round_gradient<true> : round_gradient<false>;
  const float middle = coding.has_offset ? 0.5f * coding.largest : coding.zero;
  for (int token = 0; token < grad.tokens; token += kLaneTokens) {
    LaneGradient gradient;
    for (int v = 0; v < kTileVectors; ++v) load_gradient(grad, token + v * kLanes, tile.rows, v, gradient);
    RoundedGradient rounded;
    for (int group = 0; group < groups; ++group) {
      const int at = position_of(group);
      if (group * kGroupSize % coding.scale_span == 0)
        round(gradient, columns.scales[at], columns.offsets[at], middle, rounded);
      add(columns, at, rounded, sums + sum_at(token, group * kGroupSize));
    }
  }
}

}  // namespace tg::TG_ISA
