// Mamba's recurrence, token by token. One head's state stays in the cache for a whole prompt.
#pragma once

#include "layers/rows.h"

namespace tg::TG_ISA {

inline void selective_scan(const ScanTile& tile) {
  for (int64_t token = 0; token < tile.tokens; ++token) {
    const float step = tile.steps[token * tile.step_stride];
    const Row writes = float_row(tile.writes + token * tile.group_stride);
    const Row reads = float_row(tile.reads + token * tile.group_stride);
    const Floats shared_decay = tile.has_one_rate ? exponential(Floats(step * *tile.rates)) : Floats(0.0f);
    for (int64_t channel = 0; channel < tile.channels; ++channel) {
      const Row state = float_row(tile.state + channel * tile.size);
      const Floats input = step * tile.x[token * tile.token_stride + channel];
      Floats total = 0.0f;
      for_each_vector(tile.size, [&](Lanes at) TG_INLINE_LAMBDA {
        const Floats decay = tile.has_one_rate ? shared_decay : exponential(at.of(float_row(tile.rates)) * step);
        const Floats updated = multiply_add(at.of(state), decay, input * at.of(writes));
        at.set(state, updated);
        total = multiply_add(updated, at.of(reads), total);
      });
      tile.out[token * tile.token_stride + channel] = sum_lanes(total);
    }
  }
}

}  // namespace tg::TG_ISA
