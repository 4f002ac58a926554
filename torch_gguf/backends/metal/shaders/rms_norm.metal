// RMS norm. A threadgroup takes one row.

kernel void rms_norm(device DTYPE* out, device const DTYPE* x, device const WEIGHT* weight, constant Layout& layout,
                     constant long& row_width, constant float& epsilon, constant float& offset,
                     uint2 group [[threadgroup_position_in_grid]], uint simd_index [[simdgroup_index_in_threadgroup]],
                     uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float parts[SIMD_GROUPS];
  uint width = uint(row_width), first = simd_index * LANES + lane;
  x += row_start(layout, group.y);
  out += long(group.y) * row_width;

  float squares = 0.0f;
  for (uint i = first; i < width; i += SIMD_GROUPS * LANES) squares += widen(x[i]) * widen(x[i]);
  squares = metal::simd_sum(squares);
  if (lane == 0) parts[simd_index] = squares;
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  squares = metal::simd_sum(lane < SIMD_GROUPS ? parts[lane] : 0.0f);

  float scale = metal::precise::rsqrt(squares / float(width) + epsilon);
  for (uint i = first; i < width; i += SIMD_GROUPS * LANES) {
    put(out + i, widen(x[i]) * scale * (HAS_WEIGHT ? offset + widen(weight[i]) : 1.0f));
  }
}
