// The matmul for a few tokens with an F16 or BF16 matrix. A SIMD group takes one row for one token.

struct Sizes {
  long rows, columns, experts, slots_per_input;
};

kernel void half_gemv(device DTYPE* out, device const DTYPE* x, device const WEIGHT* weights, device const DTYPE* bias,
                      device const long* ids, constant Sizes& sizes, device c10::metal::ErrorMessages* errors,
                      uint2 group [[threadgroup_position_in_grid]], uint simd_index [[simdgroup_index_in_threadgroup]],
                      uint lane [[thread_index_in_simdgroup]]) {
  uint token = group.x, columns = uint(sizes.columns), whole = columns / 4 * 4;
  long row = long(group.y * SIMD_GROUPS + simd_index), expert = HAS_IDS ? ids[token] : 0;
  if (row >= sizes.rows) return;
  if (HAS_IDS && (expert < 0 || expert >= sizes.experts)) {
    if (row == 0 && lane == 0) TORCH_REPORT_ERROR(errors, "expert index ", expert, " is out of range");
    return;
  }
  x += long(token / uint(sizes.slots_per_input)) * sizes.columns;
  weights += (expert * sizes.rows + row) * sizes.columns;
  float4 products = float4(0.0f);
  for (uint i = 4 * lane; i < whole; i += 4 * LANES) {
    products = metal::fma(four_at(weights + i), four_at(x + i), products);
  }
  if (whole + lane < columns) products.x += widen(weights[whole + lane]) * widen(x[whole + lane]);
  float total = metal::simd_sum(sum_of(products));
  if (lane == 0) put(out + long(token) * sizes.rows + row, HAS_BIAS ? total + widen(bias[row]) : total);
}
