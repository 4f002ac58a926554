// Fits of `scale * code - offset`, with codes from 0 to Top. They follow scales.h, with a bowl for each parabola.
#pragma once

#include "encoders/scales.h"

namespace tg::TG_ISA::encoders {

struct Line {
  Floats scale, offset;
};

// The error of fixed codes. It has no cross term when a line is given by its scale and its value at the mean code.
struct Bowl {
  Floats scale, middle, error;  // at the bottom
  Floats mean_code, spread, weight;

  TG_INLINE Floats offset_for(Floats other_scale) const { return other_scale * mean_code - middle; }
  TG_INLINE Floats scale_for(Floats offset) const {
    const Floats pull = weight * mean_code;
    return scale + ratio(pull * (offset - offset_for(scale)), multiply_add(pull, mean_code, spread));
  }
  TG_INLINE Floats at(Line line) const {
    const Floats tilted = multiply_add(spread, square(line.scale - scale), error);
    return multiply_add(weight, square(line.offset - offset_for(line.scale)), tilted);
  }
  // The best line whose scale and offset are not negative.
  TG_INLINE Line unsigned_line() const {
    const Floats offset = maximum(offset_for(scale), 0.0f);
    return {maximum(scale_for(offset), 0.0f), offset};
  }
};

template <int Top, int Size, class Visit>
TG_INLINE void each_code(Group<Size> group, Line line, Visit visit) {
  const Floats inverse = ratio(1.0f, line.scale);
  TG_UNROLL_TWICE
  for (int i = 0; i < Size; ++i) {
    const Floats raised = group.values[i] + line.offset;
    visit(i, raised, clamp(round_product(raised, inverse), 0.0f, static_cast<float>(Top)));
  }
}

template <int Top, int Size>
TG_INLINE void store_codes(Group<Size> group, Line line, Words* codes) {
  each_code<Top>(group, line, [=](int i, Floats, Floats code) { codes[i] = round_to_words(code); });
}

template <int Top, int Size>
TG_NOINLINE Bowl probe(Group<Size> group, Line line) {
  Floats weight = 0.0f, codes = 0.0f, squares = 0.0f, residuals = 0.0f, slope = 0.0f, error = 0.0f;
  const Floats minus_scale = opposite(line.scale);
  each_code<Top>(group, line, [&](int i, Floats raised, Floats code) {
    const Floats residual = multiply_add(minus_scale, code, raised);
    const Floats weighted_code = group.weights[i] * code, weighted_residual = group.weights[i] * residual;
    weight = weight + group.weights[i], codes = codes + weighted_code, residuals = residuals + weighted_residual;
    squares = multiply_add(weighted_code, code, squares);
    slope = multiply_add(weighted_code, residual, slope);
    error = multiply_add(weighted_residual, residual, error);
  });
  const Floats mean_code = codes / weight, lift = residuals / weight;
  // Equal codes, or one dominant weight, leave only rounding noise here.
  const Floats spread = maximum(squares - mean_code * codes, squares * 0x1p-20f);
  slope = slope - mean_code * residuals;
  const Floats shift = ratio(slope, spread), middle = line.scale * mean_code - line.offset + lift;
  return {line.scale + shift, middle, maximum(error - lift * residuals - shift * slope, 0.0f),
          mean_code,          spread, weight};
}

// The lines to try. The first spans the range; then each end of the range moves by `step` codes a rung, on its own.
template <int Top, int Size, class Take>
TG_INLINE void climb(Group<Size> group, Floats low, Floats high, Ladder ladder, Take take) {
  const auto overhang = [=](int i) {
    return static_cast<float>(i <= ladder.outward ? i : ladder.outward - i) * ladder.step;
  };
  Line best{};
  for (int i = 0; i <= ladder.inward + ladder.outward; ++i) {
    for (int j = 0; j <= ladder.inward + ladder.outward; ++j) {
      const Floats scale = (high - low) / (Top + overhang(i) + overhang(j));
      best = take(probe<Top>(group, {scale, opposite(multiply_add(scale, overhang(i), low))}));
    }
  }
  for (int i = 0; i < ladder.refits; ++i) best = take(probe<Top>(group, best));
}

// A float16 scale and offset.
template <int Top, int Size>
Line fit_line(Group<Size> group, Ladder ladder) {
  const auto range = group.range();
  Best<Line> best;
  climb<Top>(group, range.low, range.high, ladder, [&](const Bowl& fit) {
    const Floats scale = nearest_half(fit.scale);
    const Line line{scale, nearest_half(fit.offset_for(scale))};
    best.offer(line, fit.at(line));
    return best.value;
  });
  return best.value;
}

TG_INLINE Line operator*(Line a, Line b) { return {a.scale * b.scale, a.offset * b.offset}; }

// A group's line is the block's float16 `d` times two whole numbers.
template <int Count>
struct BlockLines {
  Line d;
  Array<Line, Count> n;
};

// The `d` of least error, while each group keeps its codes and its multipliers.
template <int Count>
Line refit(const BlockLines<Count>& lines, const Bowl (&fits)[Count]) {
  // The normal equations of a change to the scale (s) and to the offset (o).
  Floats ss = 0.0f, so = 0.0f, oo = 0.0f, s = 0.0f, o = 0.0f;
  for (int g = 0; g < Count; ++g) {
    const Bowl& fit = fits[g];
    const Line n = lines.n[g], line = lines.d * n;
    const Floats lever = n.scale * fit.mean_code, gap = fit.weight * (line.offset - fit.offset_for(line.scale));
    ss = ss + fit.spread * square(n.scale) + fit.weight * square(lever);
    so = so + fit.weight * lever * n.offset;
    oo = oo + fit.weight * square(n.offset);
    s = s + fit.spread * n.scale * (fit.scale - line.scale) + lever * gap;
    o = o - n.offset * gap;
  }
  const Floats coupling = ratio(so, oo);
  const Floats change = ratio(s + coupling * o, maximum(ss - coupling * so, ss * 0x1p-16f));
  const Floats scale = nearest_half(maximum(lines.d.scale + change, 0.0f));
  return {scale, nearest_half(maximum(lines.d.offset + ratio(o + so * (scale - lines.d.scale), oo), 0.0f))};
}

// Lines in two levels, for groups of Size, with multipliers from 0 to `most`.
template <int Top, int Size>
BlockLines<kStripSize / Size> fit_lines(Group<kStripSize> block, float most, Ladder ladder, Sweep sweep) {
  constexpr int count = kStripSize / Size, kept = 4;
  Shortlist<Bowl, kept> lists[count];
  Floats aims[count][kept];
  Line reach{0.0f, 0.0f};
  for (int g = 0; g < count; ++g) {
    const auto range = block.part<Size>(g).range();
    climb<Top>(block.part<Size>(g), minimum(range.low, 0.0f), range.high, ladder,
               [&](const Bowl& fit) { return lists[g].offer(fit), lists[g].fits[0].unsigned_line(); });
    for (int i = 0; i < kept; ++i) aims[g][i] = lists[g].fits[i].unsigned_line().scale;
    const Line line = lists[g].fits[0].unsigned_line();
    reach = {maximum(reach.scale, line.scale / most), maximum(reach.offset, line.offset / most)};
  }

  const auto whole = [=](Floats value, Floats inverse) { return clamp(round_product(value, inverse), 0.0f, most); };
  const auto inverse_of = [](Line d) { return Line{ratio(1.0f, d.scale), ratio(1.0f, d.offset)}; };
  const auto choose = [&](Line d, Line inverse, int g) {
    Best<Line> best;
    for (int i = 0; i < kept; ++i) {
      const Bowl& fit = lists[g].fits[i];
      const Floats scale = whole(aims[g][i], inverse.scale);
      const Line n{scale, whole(fit.offset_for(d.scale * scale), inverse.offset)};
      best.offer(n, fit.at(d * n));
    }
    return best;
  };
  Best<Line> swept;
  swept.value = {nonzero_half(reach.scale), nonzero_half(reach.offset)};
  for (int turn = 0; turn < 4; ++turn) {  // the scale's `d` and the offset's take turns
    for (int i = 0; i < sweep.count; ++i) {
      Line d = swept.value;
      (turn % 2 ? d.offset : d.scale) = nonzero_half((turn % 2 ? reach.offset : reach.scale) * sweep.at(i));
      const Line inverse = inverse_of(d);
      Floats error = 0.0f;
      for (int g = 0; g < count; ++g) error = error + choose(d, inverse, g).error;
      swept.offer(d, error);
    }
  }

  BlockLines<count> lines{swept.value, {}};
  Bowl fits[count];
  for (int g = 0; g < count; ++g) {
    struct Choice {
      Line n;
      Bowl fit;
    };
    const Line present = choose(lines.d, inverse_of(lines.d), g).value;
    Best<Choice> best;
    for (int i = 0; i < 9; ++i) {  // the present multipliers, and then their neighbours
      constexpr float moves[] = {0, -1, 1};
      const Line n{clamp(present.scale + moves[i / 3], 0.0f, most), clamp(present.offset + moves[i % 3], 0.0f, most)};
      const Bowl fit = probe<Top>(block.part<Size>(g), lines.d * n);
      best.offer({n, fit}, fit.at(lines.d * n));
    }
    lines.n[g] = best.value.n, fits[g] = best.value.fit;
  }
  lines.d = refit(lines, fits);
  return lines;
}

}  // namespace tg::TG_ISA::encoders
