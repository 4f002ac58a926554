// The gathers of the layers whose byte shuffles stay within 16 bytes.
#pragma once

#include "simd/segments.h"

namespace tg::TG_ISA {

template <int Extent, int First, class Source>
TG_INLINE Words gather(const uint8_t* from, Constant<First> first, Source source) {
  return gather_by_shuffles<Extent>(from, first, source);
}

template <int Extent, int First, class Start>
TG_INLINE Quad gather_quad(const uint8_t* from, Constant<First> first, Start start) {
  return gather_by_transposing(from, first, start);
}

}  // namespace tg::TG_ISA
