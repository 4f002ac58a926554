// The unpackers of the formats without a codebook. Each gives unit `u` of the block at `b`, as decoders.py defines it.

inline Unit unpack(Q1_0 f, device const uchar* b, uint u, device const uint*) {
  uint bits = four_bytes(f, b + f.qs + 4 * u);
  return scaled(bits_as_bytes(bits) << 1u, bits_as_bytes(bits >> 16) << 1u, 1.0f, float2(half_at(b + f.d)));
}

inline uint4 two_bit_codes(uint word) {
  uint4 bytes = fields_of(word, 8);
  return (bytes | (bytes << 6u) | (bytes << 12u) | (bytes << 18u)) & 0x03030303u;
}

inline Unit unpack(Q2_0 f, device const uchar* b, uint u, device const uint*) {
  uint low = four_bytes(f, b + f.qs + 8 * u), high = four_bytes(f, b + f.qs + 8 * u + 4);
  return scaled(two_bit_codes(low), two_bit_codes(high), 1.0f, float2(half_at(b + f.d)));
}

template <typename F>
inline Unit nibbles(F f, device const uchar* b, float zero) {
  uint4 qs = sixteen_bytes(f, b + f.qs);
  return scaled(in_each_byte(qs, 0, 4), in_each_byte(qs, 4, 4), zero, float2(half_at(b + f.d)));
}

template <typename F>
inline Unit five_bits(F f, device const uchar* b, float zero) {
  Unit w = nibbles(f, b, zero);
  uint qh = four_bytes(f, b + f.qh);
  w.low |= bits_as_bytes(qh) << 4u;
  w.high |= bits_as_bytes(qh >> 16) << 4u;
  return w;
}

inline Unit with_minimum(Unit w, float minimum) { return shifted(w.low, w.high, w.scales, float2(-minimum)); }

inline Unit unpack(Q4_0 f, device const uchar* b, uint, device const uint*) { return nibbles(f, b, 8.0f); }

inline Unit unpack(Q4_1 f, device const uchar* b, uint, device const uint*) {
  return with_minimum(nibbles(f, b, 0.0f), half_at(b + f.m));
}

inline Unit unpack(Q5_0 f, device const uchar* b, uint, device const uint*) { return five_bits(f, b, 16.0f); }

inline Unit unpack(Q5_1 f, device const uchar* b, uint, device const uint*) {
  return with_minimum(five_bits(f, b, 0.0f), half_at(b + f.m));
}

// Flipping its sign bit adds 128 to an int8.
template <typename F>
inline Unit signed_bytes(F f, device const uchar* at, float scale) {
  return scaled(sixteen_bytes(f, at) ^ 0x80808080u, sixteen_bytes(f, at + 16) ^ 0x80808080u, 128.0f, float2(scale));
}

inline Unit unpack(Q8_0 f, device const uchar* b, uint, device const uint*) {
  return signed_bytes(f, b + f.qs, half_at(b + f.d));
}

inline Unit unpack(Q8_1 f, device const uchar* b, uint, device const uint*) {
  return signed_bytes(f, b + f.qs, half_at(b + f.d));
}

inline Unit unpack(Q8_K f, device const uchar* b, uint u, device const uint*) {
  return signed_bytes(f, b + f.qs + 32 * u, as_type<float>(four_bytes(f, b + f.d)));
}

// The K formats store a unit's codes as the same bits of 32 bytes.
struct Plane {
  uint4 low, high;
};

template <typename F>
inline Plane plane_at(F f, device const uchar* at, uint shift, uint width) {
  uint4 low = sixteen_bytes(f, at), high = sixteen_bytes(f, at + 16);
  return Plane{in_each_byte(low, shift, width), in_each_byte(high, shift, width)};
}

inline Plane stacked(Plane bottom, Plane top, uint width) {
  return Plane{bottom.low | (top.low << width), bottom.high | (top.high << width)};
}

template <typename F>
inline Plane two_bit_plane(F f, device const uchar* field, uint u) {
  return plane_at(f, field + 32 * (u / 4), 2 * (u % 4), 2);
}

inline Unit unpack(Q2_K f, device const uchar* b, uint u, device const uint*) {
  Plane codes = two_bit_plane(f, b + f.qs, u);
  uint both = two_bytes(b + f.scales + 2 * u);
  float2 scales = float2(pair_of(both, 8, 4)), minima = float2(pair_of(both >> 4, 8, 4));
  return shifted(codes.low, codes.high, half_at(b + f.d) * scales, half_at(b + f.dmin) * minima);
}

inline Unit unpack(Q3_K f, device const uchar* b, uint u, device const uint*) {
  Plane codes = stacked(two_bit_plane(f, b + f.qs, u), plane_at(f, b + f.hmask, u, 1), 2);
  uint2 bottom = pair_of(two_bytes(b + f.scales + 2 * (u % 4)) >> (4 * (u / 4)), 8, 4);
  uint2 top = pair_of(two_bytes(b + f.scales + 8 + 2 * (u % 2)) >> (2 * (u / 2)), 8, 2);
  return scaled(codes.low, codes.high, 4.0f, half_at(b + f.d) * (float2(bottom | (top << 4u)) - 32.0f));
}

// One load brings `d`, `dmin` and all the 6-bit scales and minima of Q4_K and Q5_K.
template <typename F>
inline Unit with_six_bit_scales(F f, device const uchar* b, uint u, Plane codes) {
  uint4 head = sixteen_bytes(f, b + f.d), bytes = head >> (8 * (u % 4));
  uint2 first = uint2(bytes.y, bytes.z) & 255u;
  uint2 both = first & 63u;
  if (u >= 4) both = pair_of(bytes.w, 4, 4) | ((first >> 6u) << 4u);
  float scale = as_half(head.x) * float(both.x), minimum = as_half(head.x >> 16) * float(both.y);
  return shifted(codes.low, codes.high, float2(scale), float2(minimum));
}

inline Unit unpack(Q4_K f, device const uchar* b, uint u, device const uint*) {
  return with_six_bit_scales(f, b, u, plane_at(f, b + f.qs + 32 * (u / 2), 4 * (u % 2), 4));
}

inline Unit unpack(Q5_K f, device const uchar* b, uint u, device const uint*) {
  Plane bottom = plane_at(f, b + f.qs + 32 * (u / 2), 4 * (u % 2), 4);
  return with_six_bit_scales(f, b, u, stacked(bottom, plane_at(f, b + f.qh, u, 1), 4));
}

inline Unit unpack(Q6_K f, device const uchar* b, uint u, device const uint*) {
  Plane bottom = plane_at(f, b + f.ql + 64 * (u / 4) + 32 * (u % 2), 4 * (u % 4 / 2), 4);
  Plane codes = stacked(bottom, two_bit_plane(f, b + f.qh, u), 4);
  float2 scales = float2(pair_of(two_bytes(b + f.scales + 2 * u) ^ 0x8080u, 8, 8)) - 128.0f;
  return scaled(codes.low, codes.high, 32.0f, half_at(b + f.d) * scales);
}

constant uint POWERS_OF_THREE[5] = {1, 3, 9, 27, 81};

// A byte is a base-3 fraction: multiplying by three brings its next digit to the top. Every other byte makes room.
inline uint4 trits(uint4 bytes, uint4 powers) {
  uint4 even = (((bytes & 0x00ff00ffu) * powers) & 0x00ff00ffu) * 3u;
  uint4 odd = ((((bytes >> 8u) & 0x00ff00ffu) * powers) & 0x00ff00ffu) * 3u;
  return ((even >> 8u) & 0x00030003u) | (odd & 0x03000300u);
}

// A block's 16 runs of 16 weights: five digits of 32 bytes, five of the next 16, and four of the last 4.
inline uint4 ternary_run(TQ1_0 f, device const uchar* b, uint run) {
  if (run == 15) return trits(uint4(four_bytes(f, b + f.qh)), uint4(1u, 3u, 9u, 27u));
  uint start = run < 10 ? 16 * (run % 2) : 32, digit = run < 10 ? run / 2 : run - 10;
  uint power = POWERS_OF_THREE[digit];
  return trits(sixteen_bytes(f, b + f.qs + start), uint4(power));
}

inline Unit unpack(TQ1_0 f, device const uchar* b, uint u, device const uint*) {
  return scaled(ternary_run(f, b, 2 * u), ternary_run(f, b, 2 * u + 1), 1.0f, float2(half_at(b + f.d)));
}

inline Unit unpack(TQ2_0 f, device const uchar* b, uint u, device const uint*) {
  Plane codes = two_bit_plane(f, b + f.qs, u);
  return scaled(codes.low, codes.high, 1.0f, float2(half_at(b + f.d)));
}
