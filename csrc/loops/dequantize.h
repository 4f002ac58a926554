// Packed rows to floats.
#pragma once

#include "loops/convert.h"
#include "loops/unpack.h"

namespace tg::TG_ISA {

constexpr int kRunStrips = 4;
constexpr int kRunSize = kRunStrips * kStripSize;

// Decodes `count` values of a row, at most kRunSize, from a column that starts a strip.
inline void decode_run(const Unpacker& format, const Tile& tile, int row, int64_t column, int count,
                       float* __restrict out) {
  const int strips = (count + kStripSize - 1) / kStripSize;
  const uint8_t* from = tile.blocks + row * tile.row_bytes + column / kStripSize * format.strip_bytes;
  Strip unpacked[kRunStrips];
  format.unpack(from, format.strip_bytes, strips, *tile.codebook, unpacked);

  alignas(kCacheLine) int8_t codes[kRunSize];
  const Words minus_zero = in_each_byte(-format.coding.zero);
  for (int strip = 0; strip < strips; ++strip) {
    for (int first = 0; first < kGroups; first += kLanes) {
      const auto step_codes = [&](int step) {
        return add_bytes(load_words(unpacked[strip].codes[step] + first), minus_zero);
      };
      store_transposed(codes + strip * kStripSize + group_at(first) * kGroupSize, quad_of(step_codes),
                       kGroupStride * kGroupSize);
    }
  }

  // Adding -0 changes nothing, not even the sign of a zero. Where there is an offset the product before it is exact,
  // so a fused multiply-add rounds as ggml does.
  for (int strip = 0; strip < strips; ++strip) {
    const int groups = at_most(count / kGroupSize - strip * kGroups, kGroups);
    for (int group = 0; group < groups; ++group) {
      const Floats scale = unpacked[strip].scales[position_of(group)];
      const Floats offset =
          format.coding.has_offset ? read<float>(unpacked[strip].offsets + position_of(group)) : -0.0f;
      const int start = strip * kStripSize + group * kGroupSize;
      for (int i = 0; i < kGroupSize; i += kLanes) {
        store(out + start + i, multiply_add(to_floats(load_signed_bytes(codes + start + i)), scale, offset));
      }
    }
  }
}

TG_NOINLINE inline void dequantize(const Unpacker& format, const Tile& tile, Dtype dtype, void* out) {
  for (int row = 0; row < tile.rows; ++row) {
    for (int64_t column = 0; column < tile.columns; column += kRunSize) {
      const int count = at_most(tile.columns - column, kRunSize);
      const int64_t start = row * tile.columns + column;
      if (dtype == Dtype::kFloat32) {
        decode_run(format, tile, row, column, count, static_cast<float*>(out) + start);
      } else {
        alignas(kCacheLine) float values[kRunSize];
        decode_run(format, tile, row, column, count, values);
        from_floats(values, nullptr, count, dtype, static_cast<uint16_t*>(out) + start);
      }
    }
  }
}

}  // namespace tg::TG_ISA
