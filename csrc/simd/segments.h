// What the layers with real vectors share, built on their operations over 16-byte segments. Each includes it last.
#pragma once

#include "simd/order.h"
#include "simd/windows.h"

namespace tg::TG_ISA {

constexpr int kSegments = kLanes / 4;

TG_INLINE Words held(Words words) {
#if defined(__GNUC__) && defined(__x86_64__)
  __asm__("" : "+v"(words.v));  // GCC would otherwise load it again for each use
#endif
  return words;
}

template <class Body>
TG_INLINE void for_each_part(Body body) {
  unroll<0, kGroups, kLanes>(body);
}

template <int First, class Value>
TG_INLINE Words per_lane(Constant<First>, Value) {
  static constexpr auto values = tabulate<uint32_t, kLanes>([](int lane) { return Value{}(group_at(First + lane)); });
  return load_words(&values);
}

template <int First, class Value>
constexpr int shared_by_lanes(Constant<First>, Value) {
  for (int lane = 1; lane < kLanes; ++lane) {
    if (Value{}(group_at(First + lane)) != Value{}(group_at(First))) return -1;
  }
  return Value{}(group_at(First));
}

TG_INLINE Quad load_transposed(const void* from, int64_t stride) {
  Quad quad;
  TG_UNROLL
  for (int i = 0; i < 4; ++i) {
    quad[i] =
        load_segments([=](int segment) { return static_cast<const uint8_t*>(from) + (4 * segment + i) * stride; });
  }
  return transpose(quad);
}

TG_INLINE void store_transposed(void* to, Quad quad, int64_t stride = 16) {
  quad = transpose(quad);
  TG_UNROLL
  for (int i = 0; i < 4; ++i) {
    store_segments(quad[i], [=](int segment) { return static_cast<uint8_t*>(to) + (4 * segment + i) * stride; });
  }
}

template <int Extent, int First, class Source>
TG_INLINE Words gather_by_shuffles(const uint8_t* from, Constant<First>, Source) {
  static constexpr auto plan =
      plan_shuffles<kSegments>([](int i) { return Source{}(group_at(First + i / 4), i % 4); }, Extent);
  Words words = 0;
  TG_UNROLL
  for (int round = 0; round < plan.rounds; ++round) {
    const int* starts = plan.starts[round];
    const Words window = plan.is_one_window(round) ? repeat_segment(from + starts[0])
                                                   : load_segments([=](int segment) { return from + starts[segment]; });
    words = words | lookup(window, load_words(plan.indices[round]));
  }
  return words;
}

template <int First, class Start>
TG_INLINE Quad gather_by_transposing(const uint8_t* from, Constant<First>, Start) {
  Quad quad;
  TG_UNROLL
  for (int i = 0; i < 4; ++i) {
    quad[i] = load_segments([=](int segment) { return from + Start{}(group_at(First + 4 * segment + i)); });
  }
  return transpose(quad);
}

}  // namespace tg::TG_ISA
