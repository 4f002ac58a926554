// The int8 product for many tokens. One strip of a tile's rows is unpacked into a panel that stays in the L1 cache,
// with one row to a lane, and every token then passes over it.
#pragma once

#include "loops/unpack.h"

namespace tg::TG_ISA {

constexpr int kPanelRows = kTileVectors * kLanes;
static_assert(kTileRows % kPanelRows == 0);

struct Panel {
  Words codes[kGroups][kSteps][kTileVectors];
  Words scales[kGroups][kTileVectors];
  Words offsets[kGroups][kTileVectors];
};

// Turns kLanes strips, each with a group to a lane, into one column of the panel.
template <bool HasOffset>
TG_NOINLINE void transpose_into(Panel& __restrict panel, int vector, const Strip* strips) {
  for (int first = 0; first < kGroups; first += 4) {
    const auto move = [&](const void* from, auto destination) {
      const Quad quad = load_transposed(from, sizeof(Strip));
      TG_UNROLL
      for (int i = 0; i < 4; ++i) destination(first + i)[vector] = quad[i];
    };
    TG_UNROLL
    for (int step = 0; step < kSteps; ++step)
      move(strips->codes[step] + first, [&](int g) { return panel.codes[g][step]; });
    move(strips->scales + first, [&](int g) { return panel.scales[g]; });
    if constexpr (HasOffset) move(strips->offsets + first, [&](int g) { return panel.offsets[g]; });
  }
}

// One value for each accumulator of the register tile.
template <int Tokens, class Body>
TG_INLINE void for_each_cell(Body body) {
  TG_UNROLL
  for (int cell = 0; cell < Tokens * kTileVectors; ++cell) body(cell, cell / kTileVectors, cell % kTileVectors);
}

template <Coding coding, int Tokens>
TG_INLINE void multiply_panel(const Panel& panel, int groups, const Strip* x, float* __restrict out) {
  constexpr int kCells = Tokens * kTileVectors;
  constexpr int kPerScale = coding.scale_span / kGroupSize, kPerSpan = coding.activation_span / kGroupSize;
  const auto total = [=](int token, int vector) { return out + token * kTileRows + vector * kLanes; };
  for (int span = 0; span < groups; span += kPerSpan) {
    Floats sums[kCells] = {};
    for (int group = span; group < span + kPerSpan; group += kPerScale) {
      Dot<coding.largest> dots[kCells];
      for_each_cell<Tokens>(
          [&](int cell, int token, int) { dots[cell].sum = coding.zero ? x[token].offsets[group] : 0; });
      TG_UNROLL
      for (int i = 0; i < kPerScale * kSteps; ++i) {
        const int g = group + i / kSteps, step = i % kSteps;
        for_each_cell<Tokens>([&](int cell, int token, int vector) {
          dots[cell].add(panel.codes[g][step][vector], x[token].codes[step][g]);
        });
      }
      for_each_cell<Tokens>([&](int cell, int token, int vector) {
        const Floats dot = to_floats(dots[cell].result()), scale = as_floats(panel.scales[group][vector]);
        sums[cell] = multiply_add(dot, scale, sums[cell]);
        if constexpr (coding.has_offset) {
          sums[cell] =
              multiply_add(as_floats(panel.offsets[group][vector]), read<float>(x[token].offsets + group), sums[cell]);
        }
      });
    }
    for_each_cell<Tokens>([&](int cell, int token, int vector) {
      store(total(token, vector), multiply_add(sums[cell], x[token].scales[span], load_floats(total(token, vector))));
    });
  }
}

template <Coding coding>
TG_NOINLINE void multiply_many(const Unpacker& format, const Tile& tile, const Strip* x, int tokens, float* out) {
  std::memset(out, 0, sizeof(float) * tokens * kTileRows);
  Panel panel;
  Strip strips[kLanes] = {};
  for (int64_t strip = 0; strip * kStripSize < tile.columns; ++strip, x += tokens) {
    const int groups = at_most(tile.columns / kGroupSize - strip * kGroups, kGroups);
    for (int first_row = 0; first_row < tile.rows; first_row += kPanelRows) {
      for (int vector = 0; vector < kTileVectors; ++vector) {
        // Lanes past the last row keep earlier weights; nobody reads their results.
        const int row = first_row + vector * kLanes;
        if (row < tile.rows) {
          format.unpack(tile.blocks + row * tile.row_bytes + strip * format.strip_bytes, tile.row_bytes,
                        at_most(tile.rows - row, kLanes), *tile.codebook, strips);
        }
        transpose_into<coding.has_offset>(panel, vector, strips);
      }
      for (int token = 0; token < tokens; token += kTileTokens) {
        with_constant<kTileTokens>(at_most(tokens - token, kTileTokens), [&](auto count) {
          multiply_panel<coding, decltype(count)::value>(panel, groups, x + token, out + token * kTileRows + first_row);
        });
      }
    }
  }
}

}  // namespace tg::TG_ISA
