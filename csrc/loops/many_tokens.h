// The int8 matmul for many tokens. One strip of a tile's rows is unpacked into a panel that stays in the L1 cache,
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

// Calls `body(token, vector)` for each accumulator of the register tile.
template <int Tokens, class Body>
TG_INLINE void for_each_cell(Body body) {
  TG_UNROLL
  for (int cell = 0; cell < Tokens * kTileVectors; ++cell) body(cell / kTileVectors, cell % kTileVectors);
}

TG_INLINE Array<Words, kTileVectors> hold_all(const Words* from) {
  Array<Words, kTileVectors> vectors;
  TG_UNROLL
  for (int vector = 0; vector < kTileVectors; ++vector) vectors[vector] = held(from[vector]);
  return vectors;
}

// Adds the products of the groups that share the scale of the one at position `at`.
template <Coding coding, int Tokens>
TG_INLINE void add_group(const Panel& panel, int64_t at, const Strip* x, Floats (&sums)[Tokens][kTileVectors]) {
  Dot<coding.largest> dots[Tokens][kTileVectors];
  for_each_cell<Tokens>([&](int t, int v) { dots[t][v].sum = coding.zero ? x[t].offsets[at] : 0; });
  TG_UNROLL
  for (int i = 0; i < coding.scale_span / 4; ++i) {
    const int64_t part = at + position_of(i / kSteps);
    const auto codes = hold_all(panel.codes[part][i % kSteps]);
    for_each_cell<Tokens>([&](int t, int v) { dots[t][v].add(codes[v], x[t].codes[i % kSteps][part]); });
  }
  const auto scales = hold_all(panel.scales[at]);
  for_each_cell<Tokens>([&](int t, int v) {
    sums[t][v] = multiply_add(to_floats(dots[t][v].result()), as_floats(scales[v]), sums[t][v]);
  });
  if constexpr (coding.has_offset) {
    const auto offsets = hold_all(panel.offsets[at]);
    for_each_cell<Tokens>([&](int t, int v) {
      sums[t][v] = multiply_add(as_floats(offsets[v]), read<float>(x[t].offsets + at), sums[t][v]);
    });
  }
}

template <Coding coding, int Tokens>
TG_NOINLINE void multiply_panel(const Panel& panel, int groups, const Strip* x, float* out) {
  constexpr int kPerScale = coding.scale_span / kGroupSize, kPerSpan = coding.activation_span / kGroupSize;
  constexpr int kPerRun = kPerScale == 1 ? 2 : kPerScale;  // Runs lie evenly apart, so their addresses cost nothing.
  for (int span = 0; span < groups; span += kPerSpan) {
    Floats sums[Tokens][kTileVectors] = {};
    const int64_t first = position_of(span);
    for (int64_t run = 0; run < kPerSpan / kPerRun; ++run) {
      // The next tokens' activations, at the pace that these are used.
      constexpr int kBytesPerGroup = Tokens * sizeof(Strip) / kGroups;
      TG_UNROLL
      for (int line = 0; line < kPerRun * kBytesPerGroup; line += kCacheLine)
        prefetch(ahead(x + Tokens, (span + run * kPerRun) * kBytesPerGroup + line));
      TG_UNROLL
      for (int group = 0; group < kPerRun; group += kPerScale)
        add_group<coding>(panel, first + run * position_of(kPerRun) + position_of(group), x, sums);
    }
    for_each_cell<Tokens>([&](int t, int v) {
      float* total = out + t * kTileRows + v * kLanes;
      store(total, multiply_add(sums[t][v], x[t].scales[first], load_floats(total)));
    });
  }
}

// Brings the rows after a tile into the cache, in equal installments while the tile is multiplied.
class Lookahead {
 public:
  Lookahead(const Tile& tile, int64_t installments)
      : next_(tile.blocks + tile.rows * tile.row_bytes),
        lines_(tile.rows * tile.row_bytes / kCacheLine / installments + 1) {}

  TG_INLINE void advance() {
    for (int64_t line = 0; line < lines_; ++line, next_ = ahead(next_, kCacheLine)) prefetch_to_l2(next_);
  }

 private:
  const void* next_;
  int64_t lines_;
};

#if defined(TG_ISA_avx2)
constexpr int kPanelTokens = 5;  // Some sums spill, but more tokens hide more of each group's last steps.
#else
constexpr int kPanelTokens = kTileTokens;
#endif

template <Coding coding>
TG_NOINLINE void multiply_many(const Unpacker& format, const Tile& tile, const Strip* x, int tokens, float* out,
                               const Destination& destination) {
  const int64_t strips = divide_up(tile.columns, kStripSize);
  Lookahead lookahead(tile, strips * divide_up(tile.rows, kPanelRows) * (kTileVectors + tokens / kPanelTokens));
  std::memset(out, 0, sizeof(float) * tokens * kTileRows);
  Panel panel;
  Strip unpacked[kLanes] = {};  // lanes past the last row keep earlier weights, and nobody reads their results
  for (int64_t strip = 0; strip < strips; ++strip, x += tokens) {
    const int groups = at_most(tile.columns / kGroupSize - strip * kGroups, kGroups);
    for (int first_row = 0; first_row < tile.rows; first_row += kPanelRows) {
      for (int vector = 0; vector < kTileVectors; ++vector) {
        if (const int row = first_row + vector * kLanes; row < tile.rows) {
          format.unpack(tile.blocks + row * tile.row_bytes + strip * format.strip_bytes, tile.row_bytes,
                        at_most(tile.rows - row, kLanes), *tile.codebook, unpacked);
        }
        lookahead.advance();
        transpose_into<coding.has_offset>(panel, vector, unpacked);
      }
      const bool fetches_destination = strip == strips - 1 && first_row == 0;
      int token = 0;
      const auto take = [&](auto count) TG_INLINE_LAMBDA {
        for (; token + count <= tokens; token += count) {
          if (count == kPanelTokens) lookahead.advance();
          for (int t = token; fetches_destination && t < token + count; ++t)
            prefetch_on(ahead(destination.first, t * destination.token_stride), destination.bytes);
          multiply_panel<coding, decltype(count)::value>(panel, groups, x + token, out + token * kTileRows + first_row);
        }
      };
      take(Constant<kPanelTokens>{}), take(Constant<kTileTokens>{}), take(Constant<1>{});
    }
  }
}

}  // namespace tg::TG_ISA
