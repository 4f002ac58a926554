// A unit is 32 consecutive weights of a row, which one thread unpacks. This file has the unpackers' shared tools.
//
// A format is an empty struct that launch.py writes from formats.py. Its constants are `bytes`, `units` and
// `alignment` of a block, and the offset of each field.

// Each weight is `scale * (code - zero) - offset`. The first 16 take `x` of the scales and offsets, and the others `y`.
struct Unit {
  uint4 low, high;  // a code in each byte
  float zero;
  float2 scales;
  float2 offsets;
  bool has_offsets;
};

inline Unit scaled(uint4 low, uint4 high, float zero, float2 scales) {
  return Unit{low, high, zero, scales, float2(0.0f), false};
}

inline Unit shifted(uint4 low, uint4 high, float2 scales, float2 offsets) {
  return Unit{low, high, 0.0f, scales, offsets, true};
}

// `code - zero` of four codes. A byte under the exponent of 1024 is a half, which spares the slow integer conversion.
inline float4 codes_of(uint word, float zero) {
  half2 bias = half2(half(1024.0f + zero));
  float2 even = float2(as_type<half2>((word & 0x00ff00ffu) | 0x64006400u) - bias);
  float2 odd = float2(as_type<half2>(((word >> 8) & 0x00ff00ffu) | 0x64006400u) - bias);
  return float4(even.x, odd.x, even.y, odd.y);
}

inline uint two_bytes(device const uchar* at) { return uint(*reinterpret_cast<device const ushort*>(at)); }
inline float as_half(uint bits) { return float(as_type<half>(ushort(bits))); }
inline float half_at(device const uchar* at) { return as_half(two_bytes(at)); }

// These two take the widest loads that the format's blocks are aligned for.
template <typename F>
inline uint four_bytes(F, device const uchar* at) {
  if (F::alignment >= 4) return *reinterpret_cast<device const uint*>(at);
  if (F::alignment == 2) return as_type<uint>(ushort2(*reinterpret_cast<device const packed_ushort2*>(at)));
  return as_type<uint>(uchar4(*reinterpret_cast<device const packed_uchar4*>(at)));
}

template <typename F>
inline uint4 sixteen_bytes(F f, device const uchar* at) {
  if (F::alignment == 16) return *reinterpret_cast<device const uint4*>(at);
  if (F::alignment >= 4) return uint4(*reinterpret_cast<device const packed_uint4*>(at));
  if (F::alignment == 2) {
    device const packed_ushort4* halves = reinterpret_cast<device const packed_ushort4*>(at);
    return uint4(as_type<uint2>(ushort4(halves[0])), as_type<uint2>(ushort4(halves[1])));
  }
  return uint4(four_bytes(f, at), four_bytes(f, at + 4), four_bytes(f, at + 8), four_bytes(f, at + 12));
}

// The `width` bits of each byte that start at bit `shift`.
inline uint4 in_each_byte(uint4 words, uint shift, uint width) {
  return (words >> shift) & (((1u << width) - 1u) * 0x01010101u);
}

// The four lowest fields of `width` bits.
inline uint4 fields_of(uint word, uint width) {
  return (uint4(word) >> (uint4(0u, 1u, 2u, 3u) * width)) & ((1u << width) - 1u);
}

// The lowest 16 bits, each in a byte of its own.
inline uint4 bits_as_bytes(uint bits) { return (fields_of(bits, 4) * 0x00204081u) & 0x01010101u; }

// Two fields of `width` bits that lie `step` bits apart.
inline uint2 pair_of(uint word, uint step, uint width) { return uint2(word, word >> step) & ((1u << width) - 1u); }
