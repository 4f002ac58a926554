// Copies the new keys and values into their caches, in one dispatch. A thread takes one value of each.

struct Copy {
  Layout cache, states;
  long rows, width;
};

inline void copy_value(device CACHED* cache, device const DTYPE* states, constant Copy& copy, uint2 position) {
  long column = long(position.x);
  if (long(position.y) >= copy.rows || column >= copy.width) return;
  float value = widen(states[row_start(copy.states, position.y) + column]);
  put(cache + row_start(copy.cache, position.y) + column, value);
}

kernel void store(device CACHED* cache0, device const DTYPE* states0, constant Copy& copy0,  //
                  device CACHED* cache1, device const DTYPE* states1, constant Copy& copy1,
                  uint2 position [[thread_position_in_grid]]) {
  copy_value(cache0, states0, copy0, position);
  copy_value(cache1, states1, copy1, position);
}
