// The vector layer of the instruction set being compiled. scalar.h says what each operation means.
#pragma once

#if defined(TG_ISA_avx512) || defined(TG_ISA_avx512_vnni)
#include "simd/avx512.h"
#elif defined(TG_ISA_avx2) || defined(TG_ISA_avx2_vnni)
#include "simd/avx2.h"
#elif defined(TG_ISA_neon)
#include "simd/neon.h"
#else
#include "simd/scalar.h"
#endif

#include "simd/order.h"

namespace tg::TG_ISA {

// A quad of `step(0)` to `step(3)`, each called with a constant.
template <class Step>
TG_INLINE Quad quad_of(Step step) {
  return {step(Constant<0>{}), step(Constant<1>{}), step(Constant<2>{}), step(Constant<3>{})};
}

TG_INLINE Quad operator|(Quad a, Quad b) { return {a[0] | b[0], a[1] | b[1], a[2] | b[2], a[3] | b[3]}; }
TG_INLINE Quad lookup(const Table& table, Quad q) {
  return {lookup(table, q[0]), lookup(table, q[1]), lookup(table, q[2]), lookup(table, q[3])};
}

TG_INLINE Floats load_floats(const void* from) { return as_floats(load_words(from)); }
TG_INLINE void store(void* to, Floats values) { store(to, as_words(values)); }

#if defined(TG_ISA_neon) || defined(TG_ISA_scalar)
// Lane n is `sum_lanes(vectors[n])`.
TG_INLINE Floats sum_lanes_of_each(const Floats* vectors) {
  float sums[kLanes];
  for (int i = 0; i < kLanes; ++i) sums[i] = sum_lanes(vectors[i]);
  return load_floats(sums);
}
#endif

// The widest range of codes whose `Dot` is the same code as that of `largest`. Formats then share compiled loops.
constexpr int widest_alike([[maybe_unused]] int largest) {
#if defined(TG_ISA_avx2)
  return largest <= 15 ? 15 : largest <= 31 ? 31 : largest <= 63 ? 63 : largest <= 127 ? 127 : kFullRange;
#else
  return kFullRange;
#endif
}

// An address `distance` bytes on, which need not lie in any object.
TG_INLINE const void* ahead(const void* from, int64_t distance) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + distance);
}

// Prefetches `size` bytes.
template <bool ToL1 = false>
TG_INLINE void prefetch_on(const void* from, int64_t size) {
  for (int64_t line = 0; line < size; line += kCacheLine)
    ToL1 ? prefetch(ahead(from, line)) : prefetch_to_l2(ahead(from, line));
}

}  // namespace tg::TG_ISA
