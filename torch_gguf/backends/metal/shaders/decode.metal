// Dequantizes all rows of a matrix, or the chosen ones. A thread takes one unit.

struct Sizes {
  long stored_rows, row_units;
};

// Four values in one store. The result is a new tensor, so they are aligned for that.
inline void put_four(device float* at, float4 x) { *reinterpret_cast<device float4*>(at) = x; }
inline void put_four(device half* at, float4 x) { *reinterpret_cast<device half4*>(at) = half4(x); }
inline void put_four(device bfloat_bits* at, float4 x) {
  bfloat_bits type = 0;
  *reinterpret_cast<device ushort4*>(at) =
      ushort4(narrow(type, x.x), narrow(type, x.y), narrow(type, x.z), narrow(type, x.w));
}

inline void put_codes(device DTYPE* out, uint4 codes, float zero, float scale, float offset) {
  UNROLLED for (uint i = 0; i < 4; i++) put_four(out + 4 * i, scale * codes_of(codes[i], zero) - offset);
}

kernel void decode(device DTYPE* out, device const uchar* blocks, device const uint* table, device const long* ids,
                   constant Sizes& sizes, device c10::metal::ErrorMessages* errors,
                   uint2 position [[thread_position_in_grid]]) {
  uint unit = position.x, row_units = uint(sizes.row_units);
  long row = long(position.y), source = HAS_IDS ? ids[row] : row;
  if (source < 0 || source >= sizes.stored_rows) {
    if (unit == 0) TORCH_REPORT_ERROR(errors, "index ", source, " is out of range for a packed weight");
    return;
  }
  long block = source * long(row_units / FORMAT::units) + long(unit / FORMAT::units);
  Unit w = unpack(FORMAT(), blocks + block * FORMAT::bytes, unit % FORMAT::units, table);
  out += (row * sizes.row_units + long(unit)) * 32;
  put_codes(out, w.low, w.zero, w.scales.x, w.offsets.x);
  put_codes(out + 16, w.high, w.zero, w.scales.y, w.offsets.y);
}
