// Fits of `scale * code`.
//
// While a group's codes stay fixed, its error is a parabola in the scale. So one rounding prices every scale, at no
// less than its true error, and a few of them choose among the scales that a format can store without rounding again.
#pragma once

#include "encoders/lanes.h"

namespace tg::TG_ISA::encoders {

struct Parabola {
  Floats scale, error;  // at the bottom
  Floats curvature;

  TG_INLINE Floats at(Floats other) const { return multiply_add(curvature, square(other - scale), error); }
};

// The Count fits of least error so far, the best first.
template <class Fit, int Count>
struct Shortlist {
  Fit fits[Count];

  TG_INLINE Shortlist() {
    for (Fit& fit : fits) fit = {}, fit.error = kHuge;
  }

  TG_INLINE void offer(Fit fit) {
    for (Fit& kept : fits) {
      const Mask better = fit.error < kept.error;
      const Fit loser = select(better, kept, fit);
      kept = select(better, fit, kept), fit = loser;
    }
  }
};

// Rounds at `scale`. The sums are of residuals, since those of the values would cancel to noise in the finer formats.
template <class Rounder, int Size>
TG_NOINLINE Parabola probe(const Rounder& rounder, Group<Size> group, Floats scale) {
  Floats error = 0.0f, slope = 0.0f, curvature = 0.0f;
  const Floats minus_scale = opposite(scale);
  rounder.each(group, scale, [&](int i, Floats code) {
    const Floats residual = multiply_add(minus_scale, code, group.values[i]), weighted = group.weights[i] * code;
    error = multiply_add(group.weights[i] * residual, residual, error);
    slope = multiply_add(weighted, residual, slope);
    curvature = multiply_add(weighted, code, curvature);
  });
  const Floats shift = ratio(slope, curvature);
  return {scale + shift, maximum(error - shift * slope, 0.0f), curvature};
}

// The scales to try. The first puts a group's extreme value on the last code; each rung moves it by `step` of that
// code. Each format's ladder and sweep trade error against time: benchmarks/encoders.py sets both beside ggml's, and
// the aim is less error in about the same time or less.
struct Ladder {
  int inward, outward;  // rungs
  float step;
  bool both_ends = false;  // whether to try the highest code as well as the lowest, with a scale of either sign
  int refits = 0;          // further roundings, each at the best scale so far
};

// Offers each fit to `take`, which returns the best scale so far.
template <class Rounder, int Size, class Take>
TG_INLINE void climb(const Rounder& rounder, Group<Size> group, Ladder ladder, Take take) {
  const Floats extreme = group.range().extreme();
  Floats best = 0.0f;
  for (int end = 0; end <= ladder.both_ends; ++end) {
    const Floats anchor =
        ladder.both_ends ? extreme / (end ? rounder.highest : rounder.lowest) : absolute(extreme) / rounder.highest;
    for (int i = 0; i <= ladder.inward + ladder.outward; ++i) {
      const int rung = i <= ladder.outward ? i : ladder.outward - i;
      best = take(probe(rounder, group, anchor / (1 + static_cast<float>(rung) * ladder.step)));
    }
  }
  if constexpr (requires { rounder.even; }) best = take(probe(rounder, group, absolute(extreme) / rounder.even));
  for (int i = 0; i < ladder.refits; ++i) best = take(probe(rounder, group, best));
}

// A float16 scale.
template <class Rounder, int Size>
Floats fit_scale(const Rounder& rounder, Group<Size> group, Ladder ladder) {
  Best<Floats> best;
  climb(rounder, group, ladder, [&](const Parabola& fit) {
    const Floats scale = nearest_half(fit.scale);
    best.offer(scale, fit.at(scale));
    return best.value;
  });
  return best.value;
}

// A group's scale is the block's float16 `d` times `base + unit * n`, for a whole n from `lowest` to `highest`.
struct Multipliers {
  float lowest, highest, unit = 1, base = 0;

  TG_INLINE Floats of(Floats n) const { return multiply_add(n, unit, base); }
  TG_INLINE Floats limited(Floats n) const { return clamp(n, lowest, highest); }
  TG_INLINE Floats nearest(Floats factor) const { return limited(round_product(factor - base, 1 / unit)); }
};

// The values of `d` to try: `count` of them, evenly spaced, as multiples of the one that just reaches the largest
// scale.
struct Sweep {
  float first, last;
  int count;

  float at(int i) const { return first + (last - first) * static_cast<float>(i) / static_cast<float>(count - 1); }
};

template <int Count>
struct BlockScales {
  Floats d;
  Array<Floats, Count> n;
};

// Scales in two levels, for groups of Size.
template <int Size, class Rounder>
BlockScales<kStripSize / Size> fit_scales(const Rounder& rounder, Group<kStripSize> block, Multipliers multipliers,
                                          Ladder ladder, Sweep sweep) {
  constexpr int count = kStripSize / Size;
  Shortlist<Parabola, 5> lists[count];
  Floats extreme = 0.0f;
  for (int g = 0; g < count; ++g) {
    const Floats& scale = lists[g].fits[0].scale;
    climb(rounder, block.part<Size>(g), ladder, [&](const Parabola& fit) { return lists[g].offer(fit), scale; });
    extreme = blend(absolute(extreme) < absolute(scale), scale, extreme);
  }

  const auto choose = [&](Floats d, int g) {
    const Floats inverse = ratio(1.0f, d);
    Best<Floats> best;
    for (const Parabola& fit : lists[g].fits) {
      const Floats n = multipliers.nearest(fit.scale * inverse);
      best.offer(n, fit.at(d * multipliers.of(n)));
    }
    return best;
  };
  const Floats reach = extreme / multipliers.of(multipliers.lowest < 0 ? multipliers.lowest : multipliers.highest);
  Best<Floats> swept;
  for (int i = 0; i < sweep.count; ++i) {
    const Floats d = nonzero_half(reach * sweep.at(i));
    Floats error = 0.0f;
    for (int g = 0; g < count; ++g) error = error + choose(d, g).error;
    swept.offer(d, error);
  }

  BlockScales<count> scales{swept.value, {}};
  // Round each group again at scales that can be stored, and refit `d` to those codes.
  Floats slope = 0.0f, curvature = 0.0f;
  for (int g = 0; g < count; ++g) {
    struct Choice {
      Floats n;
      Parabola fit;
    };
    Best<Choice> best;
    const auto attempt = [&](Floats n) {
      const Floats scale = scales.d * multipliers.of(n);
      const Parabola fit = probe(rounder, block.part<Size>(g), scale);
      best.offer({n, fit}, fit.at(scale));
    };
    // The present multiplier, and its neighbour on the side where those codes have their best scale.
    const Floats n = choose(scales.d, g).value;
    attempt(n);
    attempt(multipliers.limited(n + blend(ratio(best.value.fit.scale, scales.d) < multipliers.of(n), -1.0f, 1.0f)));
    const Floats factor = multipliers.of(scales.n[g] = best.value.n), weighted = best.value.fit.curvature * factor;
    slope = multiply_add(weighted, best.value.fit.scale - scales.d * factor, slope);
    curvature = multiply_add(weighted, factor, curvature);
  }
  scales.d = nearest_half(scales.d + ratio(slope, curvature));
  return scales;
}

}  // namespace tg::TG_ISA::encoders
