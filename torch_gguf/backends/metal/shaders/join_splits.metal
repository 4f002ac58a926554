// Finishes an attention whose keys were split among threadgroups. A thread takes one value.

kernel void join_splits(device DTYPE* out, device const float* splits, constant long& count,
                        uint2 position [[thread_position_in_grid]]) {
  Joined joined = join_parts(splits + long(position.y) * count * PART, uint(count), position.x);
  put(out + long(position.y) * VALUE_SIZE + long(position.x), normalized(joined.sum, joined.total));
}
