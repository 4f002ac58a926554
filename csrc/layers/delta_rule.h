// The gated delta rule (Yang et al., Gated Delta Networks), token by token. The columns of a state do not meet, so a
// few of them stay in the L1 cache for a whole prompt.
#pragma once

#include "layers/rows.h"

namespace tg::TG_ISA {

constexpr int kDeltaVectors = 4;

// The state's columns from `start`, of which `count` exist.
inline void delta_rule_columns(const DeltaTile& tile, int start, int count) {
  const auto each_vector = [=](auto body) TG_INLINE_LAMBDA {
    TG_UNROLL
    for (int v = 0; v < kDeltaVectors; ++v) {
      const int left = count - v * kLanes;
      body(v, Lanes{start + (left > 0 ? v * kLanes : 0), left > 0 ? at_most(left, kLanes) : 0});
    }
  };
  auto* state = reinterpret_cast<Floats(*)[kDeltaVectors]>(tile.scratch);
  Floats recalled[kDeltaVectors] = {};  // what the state holds for the next key
  for (int i = 0; i < tile.key_size; ++i) {
    each_vector([&](int v, Lanes at) TG_INLINE_LAMBDA {
      state[i][v] = tile.state ? at.of(float_row(tile.state + i * tile.state_stride)) : Floats(0.0f);
      recalled[v] = multiply_add(state[i][v], tile.keys[i], recalled[v]);
    });
  }
  for (int64_t token = 0; token < tile.tokens; ++token) {
    const float *query = tile.queries + token * tile.key_size, *key = tile.keys + token * tile.key_size;
    const float* next_key = token + 1 < tile.tokens ? key + tile.key_size : key;
    const Floats decay = tile.decays[token];
    Floats change[kDeltaVectors], out[kDeltaVectors] = {};
    each_vector([&](int v, Lanes at) TG_INLINE_LAMBDA {
      change[v] =
          (at.of(after_bytes(tile.values, token * tile.value_stride)) - recalled[v] * decay) * tile.betas[token];
      recalled[v] = 0.0f;
    });
    for (int i = 0, size = tile.key_size; i < size; ++i) {
      const Floats written = key[i], asked = query[i], next = next_key[i];
      TG_UNROLL
      for (int v = 0; v < kDeltaVectors; ++v) {
        const Floats updated = state[i][v] = multiply_add(change[v], written, state[i][v] * decay);
        out[v] = multiply_add(updated, asked, out[v]);
        recalled[v] = multiply_add(updated, next, recalled[v]);
      }
    }
    each_vector([&](int v, Lanes at)
                    TG_INLINE_LAMBDA { at.set(after_bytes(tile.out, token * tile.out_stride), out[v]); });
  }
  for (int i = 0; i < tile.key_size; ++i)
    each_vector([&](int v, Lanes at)
                    TG_INLINE_LAMBDA { at.set(float_row(tile.new_state + i * tile.state_stride), state[i][v]); });
}

inline void delta_rule(const DeltaTile& tile) {
  constexpr int kAtATime = kDeltaVectors * kLanes;
  static_assert(kAtATime <= kDeltaColumns);
  for (int start = 0; start < tile.columns; start += kAtATime)
    delta_rule_columns(tile, start, at_most(tile.columns - start, kAtATime));
}

}  // namespace tg::TG_ISA
