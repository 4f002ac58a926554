// Where each of a strip's groups lies among the lanes. A layer includes this once it has set kEvenThenOdd.
#pragma once

#include "simd/base.h"

namespace tg::TG_ISA {

// With kEvenThenOdd, one vector holds the even groups and the next the odd ones. The two then share their scales in
// most formats, and in many their packed bytes too, so that work is done once for both.
constexpr int kGroupStride = kEvenThenOdd ? 2 : 1;  // between neighbouring lanes
constexpr int group_at(int position) { return kEvenThenOdd ? position % 8 * 2 + position / 8 : position; }
constexpr int position_of(int group) { return kEvenThenOdd ? group % 2 * 8 + group / 2 : group; }

}  // namespace tg::TG_ISA
