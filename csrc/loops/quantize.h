// Rounds activations to int8, in the layout of unpacked weights.
#pragma once

#include "loops/convert.h"
#include "loops/layouts.h"

namespace tg::TG_ISA {

// Rounds Span values and returns their scale. A NaN or infinity becomes the scale, and so reaches every output.
template <int Span>
TG_INLINE float round_span(const float* values, int8_t* codes) {
  Words magnitudes = 0;  // compared as integers, where NaN is the largest
  for (int i = 0; i < Span; i += kLanes) magnitudes = max_signed(magnitudes, load_words(values + i) & 0x7fffffff);
  const uint32_t bits = largest_lane(magnitudes);
  const float largest = read<float>(&bits);
  if (bits == 0 || bits >= 0x7f800000) {
    std::memset(codes, 0, Span);
  } else {
    // The reciprocal of a tiny number would overflow.
    for (int i = 0; i < Span; i += kLanes)
      store_bytes(codes + i, round_to_words(load_floats(values + i) / largest * 127.0f));
  }
  return largest / 127;
}

template <int Span>
TG_NOINLINE void round_strip(const float* values, bool keeps_order, Strip& out) {
  alignas(kCacheLine) int8_t codes[kStripSize];
  for (int start = 0; start < kStripSize; start += Span) {
    const float scale = round_span<Span>(values + start, codes + start);
    for (int i = 0; i < Span / kGroupSize; ++i) out.scales[position_of(start / kGroupSize + i)] = scale;
  }
  for (int first = 0; first < kGroups; first += kLanes) {
    const Quad quad = load_transposed(codes + group_at(first) * kGroupSize, kGroupStride * kGroupSize);
    Dot<1> sum{0};
    TG_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      store(out.codes[step] + first, quad[step]);
      sum.add(in_each_byte(1), quad[step]);
    }
    store(out.offsets + first, sum.result());
  }
  if (keeps_order) std::memcpy(out.codes, codes, kStripSize);
}

// Groups that share a scale share an offset too, so the first of them takes the sum of all, and the rest take zero.
template <Coding coding>
TG_INLINE void fold_sums(Strip& strip) {
  constexpr int kShared = coding.scale_span / kGroupSize;
  for (int group = 0; group < kGroups; group += kShared) {
    int32_t sum = 0;
    for (int i = 0; i < kShared; ++i) {
      sum += static_cast<int32_t>(strip.offsets[position_of(group + i)]);
      strip.offsets[position_of(group + i)] = 0;
    }
    const auto as_float = static_cast<float>(sum);
    strip.offsets[position_of(group)] =
        coding.has_offset ? read<uint32_t>(&as_float) : static_cast<uint32_t>(-coding.zero * sum);
  }
}

template <Coding coding, Layout OfOne, Layout OfFew>
void quantize(const void* x, Dtype dtype, int64_t columns, Strip* out, int64_t tokens) {
  const Layout layout = tokens == 1 ? OfOne : tokens <= kFewTokens ? OfFew : Layout::kGroupsInLanes;
  for (int64_t column = 0; column < columns; column += kStripSize) {
    const int count = at_most(columns - column, kStripSize);
    alignas(kCacheLine) float values[kStripSize];
    to_floats(static_cast<const uint8_t*>(x) + column * item_size(dtype), dtype, count, values);
    // A partial strip repeats, so that several rows' tails can meet it at once.
    for (int i = count; i < kStripSize; i += kLanes) store(values + i, load_floats(values + i - count));
    Strip& strip = out[column / kStripSize * tokens];
    round_strip<coding.activation_span>(values, layout != Layout::kGroupsInLanes, strip);
    if (layout != Layout::kInQuarters || coding.scale_span > kGroupSize) fold_sums<coding>(strip);
    if constexpr (OfOne == Layout::kInQuarters) {
      if (layout == OfOne) arrange_in_quarters(strip, Constant<coding.scale_span>{});
    }
  }
}

}  // namespace tg::TG_ISA
