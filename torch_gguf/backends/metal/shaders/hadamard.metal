// The fast Walsh-Hadamard transform. A threadgroup takes one block of one row, in its own memory.

kernel void hadamard(device DTYPE* out, device const DTYPE* x, device const SIGN* signs, constant Layout& layout,
                     constant long& width, uint2 group [[threadgroup_position_in_grid]],
                     uint simd_index [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float values[BLOCK];
  uint first = simd_index * LANES + lane, threads = SIMD_GROUPS * LANES, start = group.x * BLOCK;
  x += row_start(layout, group.y) + long(start);
  out += long(group.y) * width + long(start);
  float scale = metal::precise::rsqrt(float(BLOCK));
  for (uint i = first; i < BLOCK; i += threads) {
    values[i] = widen(x[i]) * scale * (SIGNS_FIRST ? widen(signs[start + i]) : 1.0f);
  }
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  for (uint apart = 1; apart < BLOCK; apart *= 2) {
    for (uint pair = first; 2 * pair < BLOCK; pair += threads) {
      uint i = 2 * pair - (pair & (apart - 1));
      float a = values[i], b = values[i + apart];
      values[i] = a + b;
      values[i + apart] = a - b;
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  }
  for (uint i = first; i < BLOCK; i += threads) put(out + i, values[i] * (SIGNS_LAST ? widen(signs[start + i]) : 1.0f));
}
