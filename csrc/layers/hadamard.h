// The fast Walsh-Hadamard transform of each block of a row, in Sylvester's order.
#pragma once

#include "layers/rows.h"

namespace tg::TG_ISA {

// The Hadamard matrix of a vector's size. An entry is negative where its row and column share an odd number of bits.
inline constexpr auto kLaneHadamard = tabulate<float, kLanes * kLanes>([](int i) {
  int sign = 1;
  for (int shared = (i / kLanes) & (i % kLanes); shared; shared &= shared - 1) sign = -sign;
  return sign;
});

// The stages within each vector, as a product with that matrix. It costs what shuffles would, on every processor.
TG_INLINE void mix_lanes(float* values, int64_t count) {
  for (float* at = values; at < values + count; at += kLanes) {
    Floats sum = Floats(at[0]);
    TG_UNROLL
    for (int lane = 1; lane < kLanes; ++lane)
      sum = multiply_add(Floats(at[lane]), load_floats(&kLaneHadamard[lane * kLanes]), sum);
    store(at, sum);
  }
}

// The stages between vectors, two at a time.
TG_INLINE void mix_vectors(float* values, int64_t count, int64_t block) {
  int64_t apart = kLanes;
  for (; 4 * apart <= block; apart *= 4) {
    for (float* group = values; group < values + count; group += 4 * apart) {
      for (float* at = group; at < group + apart; at += kLanes) {
        const Floats a = load_floats(at), b = load_floats(at + apart);
        const Floats c = load_floats(at + 2 * apart), d = load_floats(at + 3 * apart);
        store(at, (a + b) + (c + d));
        store(at + apart, (a - b) + (c - d));
        store(at + 2 * apart, (a + b) - (c + d));
        store(at + 3 * apart, (a - b) - (c - d));
      }
    }
  }
  if (apart == block) return;
  for (float* group = values; group < values + count; group += block) {
    for (float* at = group; at < group + apart; at += kLanes) {
      const Floats a = load_floats(at), b = load_floats(at + apart);
      store(at, a + b);
      store(at + apart, a - b);
    }
  }
}

// All stages, for blocks that are shorter than a vector.
TG_INLINE void mix_singly(float* values, int64_t count, int64_t block) {
  for (int64_t apart = 1; apart < block; apart *= 2) {
    for (int64_t i = 0; i < count; ++i) {
      if (i & apart) continue;
      const float a = values[i], b = values[i + apart];
      values[i] = a + b, values[i + apart] = a - b;
    }
  }
}

inline void hadamard(Row out, Row x, Row signs, int64_t count, int64_t block, bool inverse, float* scratch) {
  const Row wide = float_row(scratch);
  const float scale = 1 / sqrtf(static_cast<float>(block));
  const bool signs_first = signs.data && !inverse, signs_last = signs.data && inverse;
  for_each_vector(count, [=](Lanes at) { at.set(wide, (signs_first ? at.of(x) * at.of(signs) : at.of(x)) * scale); });
  if (block < kLanes) {
    mix_singly(scratch, count, block);
  } else {
    mix_lanes(scratch, count);
    mix_vectors(scratch, count, block);
  }
  for_each_vector(count, [=](Lanes at) { at.set(out, signs_last ? at.of(wide) * at.of(signs) : at.of(wide)); });
}

}  // namespace tg::TG_ISA
