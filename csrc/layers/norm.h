// The RMS norm.
#pragma once

#include "layers/rows.h"

namespace tg::TG_ISA {

TG_INLINE float inverse_rms(Row x, int64_t count, float epsilon) {
  Floats squares = 0.0f;
  for_each_vector(count, [&](Lanes at) {
    const Floats values = at.of(x);
    squares = multiply_add(values, values, squares);
  });
  return 1 / sqrtf(sum_lanes(squares) / static_cast<float>(count) + epsilon);
}

TG_INLINE Floats gain(Lanes at, Row weight, float offset) {
  return weight.data ? at.of(weight) + offset : Floats(1.0f);
}

inline void rms_norm(Row out, Row x, Row weight, int64_t count, float epsilon, float offset) {
  const float scale = inverse_rms(x, count, epsilon);
  for_each_vector(count, [=](Lanes at) { at.set(out, at.of(x) * scale * gain(at, weight, offset)); });
}

inline void rms_norm_backward(Row out, Row grad, Row x, Row weight, int64_t count, float epsilon, float offset) {
  const float scale = inverse_rms(x, count, epsilon);
  Floats along = 0.0f;  // the norm passes nothing of the gradient that lies along `x`
  for_each_vector(count,
                  [&](Lanes at) { along = multiply_add(at.of(grad) * gain(at, weight, offset), at.of(x), along); });
  const float removed = -sum_lanes(along) * scale * scale / static_cast<float>(count);
  for_each_vector(count, [=](Lanes at) {
    at.set(out, multiply_add(at.of(x), removed, at.of(grad) * gain(at, weight, offset)) * scale);
  });
}

}  // namespace tg::TG_ISA
