// Unpacks strips to memory, for the loops that do not depend on the format.
#pragma once

#include "formats/reader.h"

namespace tg::TG_ISA {

template <class F>
TG_NOINLINE void unpack_strips(const uint8_t* from, int64_t stride, int count, const Codebook& codebook,
                               Strip* __restrict out) {
  const Source<F> source(codebook);
  for (int i = 0; i < count; ++i) {
    for_each_part([&](auto first) {
      const Groups groups = source.unpack(from + i * stride, first);
      TG_UNROLL
      for (int step = 0; step < kSteps; ++step) store(out[i].codes[step] + first, groups.codes[step]);
      store(out[i].scales + first, groups.scale);
      if constexpr (F::coding.has_offset) store(out[i].offsets + first, groups.offset);
    });
  }
}

struct Unpacker {
  // Unpacks `count` strips that lie `stride` bytes apart.
  void (*unpack)(const uint8_t* from, int64_t stride, int count, const Codebook& codebook, Strip* out);
  int strip_bytes;
  Coding coding;
};

template <class F>
constexpr Unpacker unpacker{unpack_strips<F>, kStripBytes<F>, F::coding};

}  // namespace tg::TG_ISA
