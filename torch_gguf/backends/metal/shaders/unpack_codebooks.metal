// The unpackers of the formats with a codebook. `table_on` in matmul.py says how each table is laid out.

inline uint4 words_at(device const uint* table, uint4 index) {
  return uint4(table[index.x], table[index.y], table[index.z], table[index.w]);
}

// For a table with eight codes in each entry.
inline Plane entries_at(device const uint* table, uint4 index) {
  device const uint2* entries = reinterpret_cast<device const uint2*>(table);
  uint2 first = entries[index.x], second = entries[index.y], third = entries[index.z], fourth = entries[index.w];
  return Plane{uint4(first, second), uint4(third, fourth)};
}

inline float2 odd_multiples(float d, uint2 scales, float step) { return d * float2(scales * 2u + 1u) * step; }

// IQ1's `grid +- 1/8`, in eighths. Each of `downward` is the bit of eight weights.
inline Unit nudged(Plane grid, uint4 downward, float2 scales) {
  uint4 up = (downward ^ 1u) * 0x02020202u;
  return scaled(grid.low + up.xxyy, grid.high + up.zzww, 9.0f, scales);
}

inline Unit unpack(IQ1_S f, device const uchar* b, uint u, device const uint* table) {
  uint qh = two_bytes(b + f.qh + 2 * u);
  Plane grid = entries_at(table, fields_of(four_bytes(f, b + f.qs + 4 * u), 8) | (fields_of(qh, 3) << 8u));
  return nudged(grid, uint4(qh >> 15), odd_multiples(half_at(b + f.d), uint2((qh >> 12) & 7u), 0.125f));
}

inline Unit unpack(IQ1_M f, device const uchar* b, uint u, device const uint* table) {
  uint4 qh = fields_of(two_bytes(b + f.qh + 2 * u), 4);
  Plane grid = entries_at(table, fields_of(four_bytes(f, b + f.qs + 4 * u), 8) | ((qh & 7u) << 8u));
  uint2 first = pair_of(four_bytes(f, b + f.scales) >> 12, 16, 4);  // `d` is spread over the scales' top nibbles.
  uint2 second = pair_of(four_bytes(f, b + f.scales + 4) >> 12, 16, 4);
  float d = as_half(first.x | (first.y << 4) | (second.x << 8) | (second.y << 12));
  uint2 scales = pair_of(two_bytes(b + f.scales + 2 * (u / 2)) >> (6 * (u % 2)), 3, 3);
  return nudged(grid, qh >> 3u, odd_multiples(d, scales, 0.125f));
}

// Seven signs of each eight are stored, and the last makes the number of negatives even.
inline uint with_parity(uint4 signs) { return as_type<uint>(uchar4(signs | ((metal::popcount(signs) & 1u) << 7u))); }

// `128 + magnitude` or `128 - magnitude` in each byte.
inline uint4 with_signs(uint4 magnitudes, uint signs) {
  uint4 negative = bits_as_bytes(signs);
  return ((magnitudes | 0x80808080u) ^ (negative * 255u)) + negative;
}

inline Unit signed_grid(Plane grid, uint signs, float2 scales) {
  return scaled(with_signs(grid.low, signs), with_signs(grid.high, signs >> 16), 128.0f, scales);
}

inline Unit unpack(IQ2_XXS f, device const uchar* b, uint u, device const uint* table) {
  uint index = four_bytes(f, b + f.qs + 8 * u), rest = four_bytes(f, b + f.qs + 8 * u + 4);
  float2 scales = odd_multiples(half_at(b + f.d), uint2(rest >> 28), 0.125f);
  return signed_grid(entries_at(table, fields_of(index, 8)), with_parity(fields_of(rest, 7)), scales);
}

inline Unit unpack(IQ2_XS f, device const uchar* b, uint u, device const uint* table) {
  uint4 qs = uint4(ushort4(*reinterpret_cast<device const packed_ushort4*>(b + f.qs + 8 * u)));
  float2 scales = odd_multiples(half_at(b + f.d), pair_of(b[f.scales + u], 4, 4), 0.125f);
  return signed_grid(entries_at(table, qs & 511u), with_parity(qs >> 9u), scales);
}

inline Unit unpack(IQ2_S f, device const uchar* b, uint u, device const uint* table) {
  uint4 index = fields_of(four_bytes(f, b + f.qs + 4 * u), 8) | (fields_of(b[f.qh + u], 2) << 8u);
  float2 scales = odd_multiples(half_at(b + f.d), pair_of(b[f.scales + u], 4, 4), 0.125f);
  return signed_grid(entries_at(table, index), four_bytes(f, b + f.signs + 4 * u), scales);
}

// IQ3's entries have four codes, so a unit takes eight. `ninth_bits` tops up their indices.
template <typename F>
inline Plane short_entries(F f, device const uchar* qs, uint ninth_bits, device const uint* table) {
  uint4 low = fields_of(four_bytes(f, qs), 8) | (fields_of(ninth_bits, 1) << 8u);
  uint4 high = fields_of(four_bytes(f, qs + 4), 8) | (fields_of(ninth_bits >> 4, 1) << 8u);
  return Plane{words_at(table, low), words_at(table, high)};
}

inline Unit unpack(IQ3_XXS f, device const uchar* b, uint u, device const uint* table) {
  uint rest = four_bytes(f, b + f.signs + 4 * u);
  float2 scales = odd_multiples(half_at(b + f.d), uint2(rest >> 28), 0.25f);
  return signed_grid(short_entries(f, b + f.qs + 8 * u, 0, table), with_parity(fields_of(rest, 7)), scales);
}

inline Unit unpack(IQ3_S f, device const uchar* b, uint u, device const uint* table) {
  uint scale = (uint(b[f.scales + u / 2]) >> (4 * (u % 2))) & 15u;
  Plane grid = short_entries(f, b + f.qs + 8 * u, b[f.qh + u], table);
  return signed_grid(grid, four_bytes(f, b + f.signs + 4 * u), odd_multiples(half_at(b + f.d), uint2(scale), 1.0f));
}

// The levels of the low nibbles of 16 bytes, and then of the high ones. One lookup serves both nibbles of a byte.
inline Unit levels_of(uint4 qs, device const uint* table, float2 scales) {
  uint4 first = words_at(table, qs & 255u) | (words_at(table, (qs >> 8u) & 255u) << 8u);
  uint4 second = words_at(table, (qs >> 16u) & 255u) | (words_at(table, qs >> 24u) << 8u);
  return scaled((first & 0xffffu) | (second << 16u), (first >> 16u) | (second & 0xffff0000u), 128.0f, scales);
}

inline Unit unpack(IQ4_NL f, device const uchar* b, uint, device const uint* table) {
  return levels_of(sixteen_bytes(f, b + f.qs), table, float2(half_at(b + f.d)));
}

inline Unit unpack(IQ4_XS f, device const uchar* b, uint u, device const uint* table) {
  uint bottom = (four_bytes(f, b + f.scales_l) >> (4 * u)) & 15u, top = (two_bytes(b + f.scales_h) >> (2 * u)) & 3u;
  float scale = half_at(b + f.d) * (float(bottom | (top << 4)) - 32.0f);
  return levels_of(sixteen_bytes(f, b + f.qs + 16 * u), table, float2(scale));
}

inline Unit unpack(MXFP4 f, device const uchar* b, uint, device const uint* table) {
  uint e = b[f.e];  // The scale is 2 ** (e - 128), which is subnormal for the lowest two.
  float scale = as_type<float>(e < 2 ? (e + 1) << 21 : (e - 1) << 23);
  return levels_of(sixteen_bytes(f, b + f.qs), table, float2(scale));
}

// Unsigned E4M3 is a float16 moved down 7 bits, with its bias 8 lower. ggml reads NaN as 0.
inline float from_e4m3(uint bits) { return as_half(bits == 127 ? 0u : (bits & 127u) << 7) * 128.0f; }

inline Unit unpack(NVFP4 f, device const uchar* b, uint u, device const uint* table) {
  float2 scales = float2(from_e4m3(b[f.d + 2 * u]), from_e4m3(b[f.d + 2 * u + 1]));
  Unit w = levels_of(sixteen_bytes(f, b + f.qs + 16 * u), table, scales);
  return scaled(uint4(w.low.xy, w.high.xy), uint4(w.low.zw, w.high.zw), w.zero, scales);  // A group is 8 bytes.
}
