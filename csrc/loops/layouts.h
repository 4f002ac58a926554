// Chooses how a strip's weights and activations lie in the vectors, in the matmuls for one token and for a few.
#pragma once

#include "loops/in_order.h"
#include "loops/integer_scales.h"

namespace tg::TG_ISA {

// The most tokens for which the matmul for a few beats that for many, whose panels take longer to unpack with narrower
// vectors. benchmarks/cpu_rows.py shows a wrong choice as a step in the time.
#if defined(TG_ISA_avx2)
constexpr int kFewTokens = 32;
#elif defined(TG_ISA_avx2_vnni)
constexpr int kFewTokens = 20;
#else
constexpr int kFewTokens = 12;
#endif

enum class Layout { kGroupsInLanes, kInOrder, kInQuarters };

// A token must get the same bits in both matmuls, so they may differ only if their lanes hold the same sums.
template <class F>
constexpr Layout layout_of([[maybe_unused]] bool is_one_token) {
#if defined(TG_ISA_avx2)
  if (F::has_integer_scales) return Layout::kInQuarters;
  if (F::has_runs_of_32 && (is_one_token || F::coding.scale_span > 32)) return Layout::kInOrder;
#endif
  return Layout::kGroupsInLanes;
}

// Calls `body(weights, first)` for each part of a strip, in a row that has `left` more groups.
template <class F, Layout layout, class Unpacking, class Body>
TG_INLINE void for_each_unpacked(Unpacking& source, const uint8_t* strip, int64_t left, Body body) {
  if constexpr (layout == Layout::kInQuarters) {
    body(unpack_in_quarters(source, strip), 0);
  } else if constexpr (layout == Layout::kInOrder) {
    body(unpack_strip_in_order(source, strip, left), 0);
  } else {
    for_each_part([&](auto first) TG_INLINE_LAMBDA {
      if ((kJoined<F> == 2 && first != 0) || (F::block_size < kStripSize && group_at(first) >= left)) return;
      Array<decltype(source.unpack(strip, first)), kJoined<F>> weights;
      weights[0] = source.unpack(strip, first);
      if constexpr (kJoined<F> == 2) weights[1] = source.unpack(strip, Constant<kLanes>{});
      cut_off<F>(weights[0], first, left);
      body(weights, first);
    });
  }
}

}  // namespace tg::TG_ISA
