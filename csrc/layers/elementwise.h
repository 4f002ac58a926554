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

  TG_INLINE Floats argument(Floats x) const { return cubic == 0 ? x : x * multiply_add(x * cubic, x, linear); }
  TG_INLINE Floats opening(Floats x) const { return sigmoid(argument(x)); }
  TG_INLINE Floats inner_slope(Floats x) const { return multiply_add(x * (3 * cubic), x, linear); }
};

TG_INLINE Floats hyperbolic_tangent(Floats x) {
  constexpr float kTaylor[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f};
  const Floats square = x * x;
  Floats series = 62.0f / 2835;  // Near zero, the sigmoid's difference from a half has few digits.
  for (const float term : kTaylor) series = multiply_add(series, square, term);
  return blend(square < Floats(0.0625f), series * x, soft_capped(x, 1));
}

// e^x, which overflows where it should.
TG_INLINE Floats unlimited_exponential(Floats x) {
  constexpr float kExp44 = 1.28516001e19f;
  const Mask is_large = Floats(88.0f) < x;
  return exponential(blend(is_large, x - 44.0f, x)) * blend(is_large, kExp44, 1.0f);
}

// The normal distribution's cumulative probability, by Abramowitz and Stegun's formula 7.1.26, to about 10^-7.
TG_INLINE Floats normal_probability(Floats x) {
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  const Mask is_negative = x < Floats(0.0f);
  const Floats z = x * blend(is_negative, -0.707106781f, 0.707106781f);
  const Floats t = Floats(1.0f) / multiply_add(z, 0.3275911f, 1.0f);
  Floats series = 1.061405429f;
  for (const float term : kTerms) series = multiply_add(series, t, term);
  const Floats tail = series * t * exponential(x * x * -0.5f) * 0.5f;
  return blend(is_negative, tail, Floats(1.0f) - tail);
}

inline void curve(Row out, Row x, int64_t count, Curve kind) {
  const Gate gate(kind == Curve::kGeluTanh ? Activation::kGeluTanh : Activation::kSilu);
  for_each_vector(count, [=](Lanes at) {
    const Floats values = at.of(x);
    if (kind == Curve::kExp) return at.set(out, unlimited_exponential(values));
    if (kind == Curve::kTanh) return at.set(out, hyperbolic_tangent(values));
    if (kind == Curve::kGelu) return at.set(out, values * normal_probability(values));
    const Floats divisor = unlimited_exponential(Floats(0.0f) - gate.argument(values)) + 1.0f;
    at.set(out, (kind == Curve::kSigmoid ? Floats(1.0f) : values) / divisor);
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
