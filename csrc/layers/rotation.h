// Rotary position embedding.
#pragma once

#include "layers/rows.h"

namespace tg::TG_ISA {

inline void rotate(Row out, Row x, Row cos, Row sin, int64_t half, int64_t second, bool transposed) {
  for_each_vector(half, [=](Lanes at) {
    const Floats a = at.of(x), b = at.of(x, half);
    const Floats minus_sin = Floats(0.0f) - at.of(sin), plus_sin = at.of(sin, second);
    at.set(out, multiply_add(b, transposed ? plus_sin : minus_sin, a * at.of(cos)));
    at.set(out, multiply_add(a, transposed ? minus_sin : plus_sin, b * at.of(cos, second)), half);
  });
}

}  // namespace tg::TG_ISA
