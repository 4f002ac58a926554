// The passes over a whole row of float32 scores that sampling and softmax make.
#pragma once

#include "layers/cross_entropy.h"

namespace tg::TG_ISA {

inline bool block_tops(float* tops, const float* scores, int64_t count) {
  Words magnitudes = 0u;  // As integers, those of NaNs are the largest.
  for (int64_t first = 0; first < count; first += kScoreBlock) {
    Floats highest = -kInfinity;
    for_each_vector(at_most(count - first, kScoreBlock), [&](Lanes at) {
      const Floats values = logits_at(at, float_row(scores + first));
      highest = maximum(highest, values), magnitudes = max_signed(magnitudes, as_words(values) & 0x7fffffff);
    });
    float lanes[kLanes], top = -kInfinity;
    store(lanes, highest);
    for (const float lane : lanes) top = lane > top ? lane : top;
    *tops++ = top;
  }
  return largest_lane(magnitudes) <= 0x7f800000;
}

inline float exponentials(float* scores, int64_t count, float largest, float temperature) {
  Floats total = 0.0f;
  for_each_vector(count, [&](Lanes at) {
    const Floats weights = exponential((logits_at(at, float_row(scores)) - largest) / temperature);
    at.set(float_row(scores), weights);
    total = total + weights;
  });
  return sum_lanes(total);
}

}  // namespace tg::TG_ISA
