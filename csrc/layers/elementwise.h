// Copies, sums and activations, plain and gated.
#pragma once

#include "layers/rows.h"

namespace tg::TG_ISA {

inline void copy_row(Row out, Row x, int64_t count) {
  if (out.dtype == x.dtype) {
    std::memmove(out.data, x.data, count * item_size(x.dtype));
  } else {
    for_each_vector(count, [=](Lanes at) { at.set(out, at.of(x)); });
  }
}

inline void add_rows(Row out, Row a, Row b, int64_t count) {
  for_each_vector(count, [=](Lanes at) { at.set(out, at.of(a) + at.of(b)); });
}

// Both activations are `x * sigmoid(linear * x + cubic * x^3)`.
struct Gate {
  float linear, cubic;

  TG_INLINE explicit Gate(Activation activation)
      : linear(activation == Activation::kSilu ? 1 : 1.59576912f),  // 2 * sqrt(2 / pi)
        cubic(activation == Activation::kSilu ? 0 : 0.044715f * linear) {}

  TG_INLINE Floats opening(Floats x) const { return sigmoid(cubic == 0 ? x : x * multiply_add(x * cubic, x, linear)); }
  TG_INLINE Floats inner_slope(Floats x) const { return multiply_add(x * (3 * cubic), x, linear); }
};

TG_INLINE Floats hyperbolic_tangent(Floats x) {
  constexpr float kTaylor[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f};
  const Floats square = x * x;
  Floats series = 62.0f / 2835;  // Near zero, the sigmoid's difference from a half has few digits.
  for (const float term : kTaylor) series = multiply_add(series, square, term);
  return blend(square < Floats(0.0625f), series * x, soft_capped(x, 1));
}

inline void curve(Row out, Row x, int64_t count, Curve kind) {
  const Gate gate(kind == Curve::kGeluTanh ? Activation::kGeluTanh : Activation::kSilu);
  for_each_vector(count, [=](Lanes at) {
    const Floats values = at.of(x);
    if (kind == Curve::kExp) {
      const Floats beyond = exponential(values - 44.0f) * 1.28516001e19f;  // e^44, so that it can overflow
      return at.set(out, blend(Floats(88.0f) < values, beyond, exponential(values)));
    }
    if (kind == Curve::kTanh) return at.set(out, hyperbolic_tangent(values));
    at.set(out, kind == Curve::kSigmoid ? sigmoid(values) : values * gate.opening(values));
  });
}

inline void gated(Row out, Row gate, Row up, int64_t count, Activation activation) {
  const Gate function(activation);
  for_each_vector(count, [=](Lanes at) {
    const Floats x = at.of(gate);
    at.set(out, x * function.opening(x) * at.of(up));
  });
}

inline void gated_backward(Row to_gate, Row to_up, Row grad, Row gate, Row up, int64_t count, Activation activation) {
  const Gate function(activation);
  for_each_vector(count, [=](Lanes at) {
    const Floats x = at.of(gate), opening = function.opening(x), passed = at.of(grad) * opening;
    at.set(to_gate, passed * at.of(up) * multiply_add(x * (Floats(1.0f) - opening), function.inner_slope(x), 1.0f));
    at.set(to_up, passed * x);
  });
}

}  // namespace tg::TG_ISA
