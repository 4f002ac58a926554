// The int8 products of one strip of weights and one token, as the matmuls for one token and for a few compute them.
#pragma once

#include "formats/reader.h"

namespace tg::TG_ISA {

// In all streams together. A Zen 5 reads fastest with 8 KB, and a Zen 3 with 4.
constexpr int kPrefetchDistance = kLanes == 16 ? 8192 : 4096;

// The vectors of groups whose products are summed before they are scaled, since they share their scales.
template <class F>
constexpr int kJoined = kEvenThenOdd && F::coding.scale_span > kGroupSize ? 2 : 1;

// Scales each lane's dot product and adds it to `sum`.
template <Coding coding>
TG_INLINE Floats add_scaled(Words dots, const Groups& weights, const Strip& x, int first, Floats sum) {
  const Floats values = to_floats(dots);
  const Floats product = coding.has_offset
                             ? multiply_add(values, weights.scale, weights.offset * load_floats(x.offsets + first))
                             : values * weights.scale;
  return multiply_add(product, load_floats(x.scales + first), sum);
}

// Adds each group's product with one token's activations to that group's lane.
template <Coding coding, class Unpacked, int Parts>
TG_INLINE Floats add_products(const Array<Unpacked, Parts>& weights, const Strip& x, int first, Floats sum) {
  Dot<coding.largest> dot{coding.zero ? load_words(x.offsets + first) : Words(0)};
  TG_UNROLL
  for (int i = 0; i < Parts * kSteps; ++i) {
    const int part = i / kSteps, step = i % kSteps;
    dot.add(weights[part].codes[step], load_words(x.codes[step] + first + part * kLanes));
  }
  return add_scaled<coding>(dot.result(), weights[0], x, first, sum);
}

// Zeroes the scales past a row's last `left` groups. Those lanes hold the next row, whose scales need not be finite.
template <class F, class First>
TG_INLINE void cut_off(Groups& weights, First first, int64_t left) {
  if (F::block_size == kStripSize || left >= kGroups) return;
  const Words live = Words(0) - ((per_lane(first, PER_GROUP(g)) - static_cast<uint32_t>(left)) >> 31);
  weights.scale = as_floats(as_words(weights.scale) & live);
  weights.offset = as_floats(as_words(weights.offset) & live);
}

}  // namespace tg::TG_ISA
