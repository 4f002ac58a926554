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

// The codes of a tile's strip, with four rows of one column in each word.
struct alignas(kCacheLine) ColumnCodes {
  uint32_t words[kRowQuads][4][kSteps][kGroups];  // the second index is the column within a step
};

// Exchanges the upper part of each of `a`'s fields with the lower part of `b`'s.
TG_INLINE void exchange(Words& a, Words& b, int bits, uint32_t lower) {
  const Words difference = ((a >> bits) ^ b) & lower;
  a = a ^ (difference << bits), b = b ^ difference;
}

inline void transpose_bytes(const Strip* rows, ColumnCodes& __restrict out) {
  for (int quad = 0; quad < kRowQuads; ++quad) {
    for (int step = 0; step < kSteps; ++step) {
      for (int first = 0; first < kGroups; first += kLanes) {
        Quad q = quad_of([&](int row) { return load_words(rows[4 * quad + row].codes[step] + first); });
        exchange(q[0], q[1], 8, 0x00ff00ff), exchange(q[2], q[3], 8, 0x00ff00ff);
        exchange(q[0], q[2], 16, 0x0000ffff), exchange(q[1], q[3], 16, 0x0000ffff);
        for (int column = 0; column < 4; ++column) store(out.words[quad][column][step] + first, q[column]);
      }
    }
  }
}

// Reads up to kLanes tokens' gradients for `rows` rows. The other lanes and rows get zeros.
inline void load_gradient(const Gradient& grad, int first_token, int rows, Floats (&out)[kTileRows]) {
  alignas(kCacheLine) float values[kLanes][kTileRows];
  const int tokens = at_most(grad.tokens - first_token, kLanes);
  if (tokens < kLanes || rows < kTileRows) std::memset(values, 0, sizeof values);
  for (int token = 0; token < tokens; ++token) {
    const auto* from = static_cast<const char*>(grad.values) + (first_token + token) * grad.token_bytes;
    to_floats(from, grad.dtype, rows, values[token]);
    const int bytes = kTileRows * item_size(grad.dtype);
    for (int line = 0; line < bytes; line += kCacheLine) prefetch_to_l2(ahead(from, bytes + line));  // the next tile's
  }
  for (int row = 0; row < kTileRows; row += 4) {
    const Quad quad = load_transposed(values[0] + row, sizeof values[0]);
    for (int i = 0; i < 4; ++i) out[row + i] = as_floats(quad[i]);
  }
}

// One vector of tokens' gradients, times the scales of one column group, in int8.
struct RoundedGradient {
  Words codes[kRowQuads];
  Floats scale;
  Floats added;  // to each column of the group: what its offsets and its zero contribute
};

TG_NOINLINE inline void round_gradient(const Floats (&grad)[kTileRows], const Strip* rows, int position,
                                       const Coding& coding, RoundedGradient& __restrict out) {
  Floats scaled[kTileRows];
  // Compared as integers, where NaN is the largest. Starting above zero keeps the reciprocal finite.
  Words largest = as_words(Floats(0x1p-120f));
  for (int row = 0; row < kTileRows; row += 4) {
    const Quad sizes = quad_of([&](int i) {
      scaled[row + i] = grad[row + i] * rows[row + i].scales[position];
      return as_words(scaled[row + i]) & 0x7fffffff;
    });
    largest = max_signed(largest, max_signed(max_signed(sizes[0], sizes[1]), max_signed(sizes[2], sizes[3])));
  }
  out.scale = as_floats(largest) * (1.0f / 127);

  // Adding this rounds to an integer and leaves it, plus 128, in the lowest byte. Shifts then drop the exponent.
  constexpr float kRounder = 0x1p23f + 128;
  constexpr uint32_t kExponentAndSigns = 0x4b000000 ^ in_each_byte(128);
  const Floats reciprocal = Floats(127.0f) / as_floats(largest);
  Dot<1> sum{0};
  TG_UNROLL
  for (int quad = 0; quad < kRowQuads; ++quad) {
    const Quad bytes =
        quad_of([&](int i) { return as_words(multiply_add(scaled[4 * quad + i], reciprocal, kRounder)); });
    out.codes[quad] = bytes[0] ^ (bytes[1] << 8) ^ (bytes[2] << 16) ^ (bytes[3] << 24) ^ kExponentAndSigns;
    sum.add(in_each_byte(1), out.codes[quad]);
  }

  // Rounding errors are multiplied by the codes, so codes that have an offset are taken about their middle.
  const float middle = coding.has_offset ? 0.5f * coding.largest : coding.zero;
  out.added = to_floats(sum.result()) * out.scale * -middle;
  if (!coding.has_offset) return;
  Floats exact[4] = {};
  for (int row = 0; row < kTileRows; row += 4) {
    TG_UNROLL
    for (int i = 0; i < 4; ++i)
      exact[i] = multiply_add(grad[row + i], read<float>(rows[row + i].offsets + position), exact[i]);
  }
  out.added = out.added + ((exact[0] + exact[1]) + (exact[2] + exact[3]));
}

// Makes each offset the value of the middle code.
inline void center_offsets(Strip* rows, int count, int largest) {
  for (Strip* row = rows; row < rows + count; ++row) {
    for (int first = 0; first < kGroups; first += kLanes) {
      store(row->offsets + first,
            multiply_add(load_floats(row->scales + first), 0.5f * largest, load_floats(row->offsets + first)));
    }
  }
}

// Adds to the 16 columns of the group at `position`.
template <int Largest>
TG_NOINLINE void add_columns(const ColumnCodes& codes, int position, const RoundedGradient* grad, float* sums) {
  for (int step = 0; step < kSteps; ++step, sums += 4 * kBackwardStride) {
    Dot<Largest> dots[4][kTileVectors] = {};
    TG_UNROLL
    for (int quad = 0; quad < kRowQuads; ++quad) {
      Words tokens[kTileVectors];
      TG_UNROLL
      for (int v = 0; v < kTileVectors; ++v) tokens[v] = held(grad[v].codes[quad]);
      TG_UNROLL
      for (int column = 0; column < 4; ++column) {
        const Words weights = held(Words(codes.words[quad][column][step][position]));
        TG_UNROLL
        for (int v = 0; v < kTileVectors; ++v) dots[column][v].add(weights, tokens[v]);
      }
    }
    TG_UNROLL
    for (int cell = 0; cell < 4 * kTileVectors; ++cell) {
      const int column = cell / kTileVectors, v = cell % kTileVectors;
      float* total = sums + column * kBackwardStride + v * kLanes;
      store(total,
            multiply_add(to_floats(dots[column][v].result()), grad[v].scale, load_floats(total) + grad[v].added));
    }
  }
}

using AddColumns = void (*)(const ColumnCodes&, int, const RoundedGradient*, float*);

TG_NOINLINE inline void multiply_backward(const Unpacker& format, AddColumns add, const Tile& tile, int64_t strip,
                                          const Gradient& grad, float* sums) {
  const uint8_t* blocks = tile.blocks + strip * format.strip_bytes;
  Strip rows[kTileRows];
  format.unpack(blocks, tile.row_bytes, tile.rows, *tile.codebook, rows);
  std::memset(rows + tile.rows, 0, sizeof(Strip) * (kTileRows - tile.rows));
  if (format.coding.has_offset) center_offsets(rows, tile.rows, format.coding.largest);
  ColumnCodes codes;
  transpose_bytes(rows, codes);
  for (int row = kTileRows; row < 2 * kTileRows; ++row) {  // the next tile's
    for (int line = 0; line < format.strip_bytes + kCacheLine; line += kCacheLine)
      prefetch_to_l2(ahead(blocks, row * tile.row_bytes + line));
  }

  const int groups = at_most(tile.columns / kGroupSize - strip * kGroups, kGroups);
  for (int token = 0; token < grad.tokens; token += kLaneTokens) {
    Floats gradient[kTileVectors][kTileRows];
    for (int v = 0; v < kTileVectors; ++v) load_gradient(grad, token + v * kLanes, tile.rows, gradient[v]);
    RoundedGradient rounded[kTileVectors];
    for (int group = 0; group < groups; ++group) {
      if (group * kGroupSize % format.coding.scale_span == 0) {
        for (int v = 0; v < kTileVectors; ++v)
          round_gradient(gradient[v], rows, position_of(group), format.coding, rounded[v]);
      }
      add(codes, position_of(group), rounded, sums + group * kGroupSize * kBackwardStride + token);
    }
  }
}

}  // namespace tg::TG_ISA
