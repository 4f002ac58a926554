// Dequantizes all rows of a matrix, or the chosen ones. A thread takes one unit.

struct Sizes {
  long stored_rows, row_units;
};

inline void put_codes(device DTYPE* out, uint4 codes, float zero, float scale, float offset) {
  UNROLLED for (uint i = 0; i < 4; i++) {
    float4 values = scale * codes_of(codes[i], zero) - offset;
    UNROLLED for (uint j = 0; j < 4; j++) put(out + 4 * i + j, values[j]);
  }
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
