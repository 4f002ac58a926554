// The cross-entropy of one token's logits. They are read where they lie, and no probabilities are stored.
#pragma once

#include "layers/rows.h"

namespace tg::TG_ISA {

// Lanes past the end get no weight.
TG_INLINE Floats logits_at(Lanes at, Row logits) {
  if (at.count == kLanes) return at.of(logits);
  float rest[kLanes];
  store(rest, Floats(-kInfinity));
  at.set(float_row(rest), at.of(logits), -at.start);
  return load_floats(rest);
}

struct Softmax {
  float largest = -kInfinity, total;  // the sum of `exp(logit - largest)`

  Softmax(Row logits, int64_t count) {
    Floats highest = largest, sum = 0.0f;
    for_each_vector(count, [&](Lanes at) { highest = maximum(highest, logits_at(at, logits)); });
    float lanes[kLanes];
    store(lanes, highest);
    for (const float lane : lanes) largest = lane > largest ? lane : largest;
    for_each_vector(count, [&](Lanes at) { sum = sum + exponential(logits_at(at, logits) - largest); });
    total = sum_lanes(sum);
  }
};

inline float cross_entropy(Row logits, int64_t count, int64_t label) {
  const Softmax softmax(logits, count);
  return logf(softmax.total) + (softmax.largest - sum_lanes(Lanes{label, 1}.of(logits)));
}

inline void cross_entropy_backward(Row out, Row logits, int64_t count, int64_t label, float grad) {
  const Softmax softmax(logits, count);
  const auto gradient = [&](Lanes at, float target) TG_INLINE_LAMBDA {
    at.set(out, multiply_add(exponential(at.of(logits) - softmax.largest), 1 / softmax.total, -target) * grad);
  };
  for_each_vector(count, [&](Lanes at) { gradient(at, 0); });
  gradient({label, 1}, 1);
}

}  // namespace tg::TG_ISA
