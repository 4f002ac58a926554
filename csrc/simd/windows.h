// Plans, at compile time, how to collect scattered bytes with a few loads and byte shuffles.
#pragma once

#include "simd/base.h"

namespace tg::TG_ISA {

// Loads of `Size` bytes that together hold the bytes wanted.
template <int Size>
struct Windows {
  int count = 0;
  int starts[16] = {};

  constexpr int holding(int offset) const {
    for (int i = 0; i < count; ++i) {
      if (offset >= starts[i] && offset < starts[i] + Size) return i;
    }
    return -1;
  }
};

// The fewest windows that hold `source(i)` for each i below `count`. They start at multiples of `alignment`, except
// where they would otherwise end past `extent`.
template <int Size, class Source>
constexpr Windows<Size> cover(Source source, int count, int extent, int alignment = 1) {
  Windows<Size> windows;
  for (;;) {
    int lowest = extent;
    for (int i = 0; i < count; ++i) {
      if (source(i) != kNoByte && source(i) < lowest && windows.holding(source(i)) < 0) lowest = source(i);
    }
    if (lowest == extent) return windows;
    windows.starts[windows.count++] = extent < Size ? 0 : at_most(lowest - lowest % alignment, extent - Size);
  }
}

// A gather for shuffles that stay within 16 bytes: the result is the OR of one shuffle per round.
template <int Segments>
struct Shuffles {
  int rounds = 0;
  int starts[16][Segments] = {};
  uint8_t indices[16][16 * Segments] = {};

  constexpr bool is_one_window(int round) const {
    for (const int start : starts[round]) {
      if (start != starts[round][0]) return false;
    }
    return true;
  }
};

template <int Segments, class Source>
constexpr Shuffles<Segments> plan_shuffles(Source source, int extent) {
  Shuffles<Segments> plan;
  const auto shared = cover<16>(source, 16 * Segments, extent);
  for (int segment = 0; segment < Segments; ++segment) {
    const auto own_source = [=](int i) { return source(16 * segment + i); };
    const auto windows = shared.count == 1 ? shared : cover<16>(own_source, 16, extent);
    if (windows.count > plan.rounds) plan.rounds = windows.count;
    for (int round = 0; round < 16; ++round) {
      plan.starts[round][segment] = windows.starts[round];
      for (int i = 0; i < 16; ++i) {
        const int index = windows.holding(own_source(i)) == round ? own_source(i) - windows.starts[round] : 0x80;
        plan.indices[round][16 * segment + i] = static_cast<uint8_t>(index);
      }
    }
  }
  return plan;
}

}  // namespace tg::TG_ISA
