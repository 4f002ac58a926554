// The matmul for a few tokens, with up to three matrices in one dispatch.
//
// A SIMD group takes four rows for one token. Each lane keeps a unit of the token in registers, and multiplies the same
// unit of all four by it. Neighbours in the grid take the same rows for other tokens, so they share a cache.

constant constexpr uint ROWS = 4;

struct Sizes {
  long rows[3];  // of each matrix, or zero
  long row_units, experts, slots_per_input;
};

struct Matrix {
  device const uchar* blocks;
  device const uint* table;
  device const DTYPE* bias;
  bool has_bias;
  uint rows;
};

struct Work {
  device const DTYPE* x;
  long expert;
  uint row_units, first_row, lane;
};

inline float dot_codes(uint4 codes, float zero, thread const float4* x) {
  float4 products = codes_of(codes.x, zero) * x[0];
  UNROLLED for (uint i = 1; i < 4; i++) products = metal::fma(codes_of(codes[i], zero), x[i], products);
  return sum_of(products);
}

// Gives lane `i` the output of row `first_row + i`. Rows past the end repeat the last, which spares the loop a branch.
template <typename F>
inline float dot_rows(F f, Matrix matrix, Work work) {
  uint row_bytes = work.row_units / F::units * F::bytes, last = metal::min(ROWS, matrix.rows - work.first_row) - 1;
  device const uchar* rows = matrix.blocks + (work.expert * long(matrix.rows) + long(work.first_row)) * long(row_bytes);
  float totals[ROWS] = {0.0f, 0.0f, 0.0f, 0.0f};
  for (uint unit = work.lane; unit < work.row_units; unit += LANES) {
    float4 x[8];
    UNROLLED for (uint i = 0; i < 8; i++) x[i] = four_at(work.x + 32 * unit + 4 * i);
    float2 sums = float2(sum_of(x[0] + x[1] + x[2] + x[3]), sum_of(x[4] + x[5] + x[6] + x[7]));
    device const uchar* block = rows + unit / F::units * F::bytes;
    UNROLLED for (uint row = 0; row < ROWS; row++) {
      Unit w = unpack(f, block + metal::min(row, last) * row_bytes, unit % F::units, matrix.table);
      totals[row] += w.scales.x * dot_codes(w.low, w.zero, x) + w.scales.y * dot_codes(w.high, w.zero, x + 4);
      if (w.has_offsets) totals[row] -= w.offsets.x * sums.x + w.offsets.y * sums.y;
    }
  }
  float mine = 0.0f;
  UNROLLED for (uint row = 0; row < ROWS; row++) {
    float total = metal::simd_sum(totals[row]);
    if (row == work.lane) mine = total;
  }
  if (matrix.has_bias) mine += widen(matrix.bias[work.first_row + metal::min(work.lane, last)]);
  return widen(narrow(DTYPE(0), mine));
}

inline void put_rows(device DTYPE* out, uint token, uint rows, Work work, float mine) {
  uint row = work.first_row + work.lane;
  if (work.lane < ROWS && row < rows) put(out + long(token) * long(rows) + long(row), mine);
}

// Multiplies by this matrix if the rows are its own. Gives the work with its rows counted from the next matrix.
template <typename F>
inline Work multiply(F f, device DTYPE* out, uint token, Matrix matrix, Work work) {
  if (work.first_row < matrix.rows) put_rows(out, token, matrix.rows, work, dot_rows(f, matrix, work));
  work.first_row -= (matrix.rows + ROWS - 1) / ROWS * ROWS;  // This wraps around once the rows are done.
  return work;
}

kernel void gemv(device const DTYPE* x, device const long* ids,  //
                 device DTYPE* out0, device const uchar* blocks0, device const uint* table0, device const DTYPE* bias0,
                 device DTYPE* out1, device const uchar* blocks1, device const uint* table1, device const DTYPE* bias1,
                 device DTYPE* out2, device const uchar* blocks2, device const uint* table2, device const DTYPE* bias2,
                 constant Sizes& sizes, device c10::metal::ErrorMessages* errors,
                 uint2 group [[threadgroup_position_in_grid]], uint simd_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  uint token = group.x, row_units = uint(sizes.row_units), first_row = (group.y * SIMD_GROUPS + simd_index) * ROWS;
  long expert = HAS_IDS ? ids[token] : 0;
  if (HAS_IDS && (expert < 0 || expert >= sizes.experts)) {
    if (first_row + lane == 0) TORCH_REPORT_ERROR(errors, "expert index ", expert, " is out of range");
    return;
  }
  Work work = {x + long(token / uint(sizes.slots_per_input)) * long(row_units * 32), expert, row_units, first_row, lane};
  Matrix first = {blocks0, table0, bias0, HAS_BIAS0, uint(sizes.rows[0])};
#ifdef FORMAT1
  Matrix second = {blocks1, table1, bias1, HAS_BIAS1, uint(sizes.rows[1])};
#endif
#ifdef ACTIVATION
  if (first_row >= first.rows) return;
  float gate = dot_rows(FORMAT0(), first, work), up = dot_rows(FORMAT1(), second, work);
  put_rows(out0, token, first.rows, work, ACTIVATION(gate) * up);
#else
  work = multiply(FORMAT0(), out0, token, first, work);
#ifdef FORMAT1
  work = multiply(FORMAT1(), out1, token, second, work);
#endif
#ifdef FORMAT2
  Matrix third = {blocks2, table2, bias2, HAS_BIAS2, uint(sizes.rows[2])};
  multiply(FORMAT2(), out2, token, third, work);
#endif
#endif
}
