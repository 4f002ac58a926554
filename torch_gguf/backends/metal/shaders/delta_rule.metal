// The gated delta rule, a token at a time. A SIMD group keeps one column of a head's state in registers.

constant constexpr uint CELLS = (KEY_SIZE + LANES - 1) / LANES;  // for each lane

struct Sizes {
  long tokens, heads, heads_per_key, value_size;
  long query[3], key[3], value[3];  // the strides of the batch, the tokens and the heads
};

// This lane's values of a vector, scaled to unit length.
inline void load_normalized(thread float* mine, device const DTYPE* x, uint lane) {
  float squares = 0.0f;
  UNROLLED for (uint i = 0; i < CELLS; i++) {
    mine[i] = i * LANES + lane < KEY_SIZE ? widen(x[i * LANES + lane]) : 0.0f;
    squares += mine[i] * mine[i];
  }
  float scale = metal::precise::rsqrt(metal::simd_sum(squares) + 1e-6f);
  UNROLLED for (uint i = 0; i < CELLS; i++) mine[i] *= scale;
}

inline float dot_cells(thread const float* a, thread const float* b) {
  float sum = 0.0f;
  UNROLLED for (uint i = 0; i < CELLS; i++) sum += a[i] * b[i];
  return metal::simd_sum(sum);
}

kernel void delta_rule(device DTYPE* out, device float* new_state, device const DTYPE* query, device const DTYPE* key,
                       device const DTYPE* value, device const DECAY* log_decay, device const BETA* beta,
                       device const float* state, constant Sizes& sizes, uint2 group [[threadgroup_position_in_grid]],
                       uint simd_index [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  long column = long(group.x * SIMD_GROUPS + simd_index);
  if (column >= sizes.value_size) return;
  long batch = long(group.y / uint(sizes.heads)), head = long(group.y % uint(sizes.heads));
  long key_head = long(uint(head) / uint(sizes.heads_per_key));
  query += batch * sizes.query[0] + key_head * sizes.query[2];
  key += batch * sizes.key[0] + key_head * sizes.key[2];
  value += batch * sizes.value[0] + head * sizes.value[2] + column;
  long first_cell = (long(group.y) * KEY_SIZE + long(lane)) * sizes.value_size + column;

  float cells[CELLS], q[CELLS], k[CELLS];
  UNROLLED for (uint i = 0; i < CELLS; i++) {
    bool is_given = HAS_STATE && i * LANES + lane < KEY_SIZE;
    cells[i] = is_given ? state[first_cell + long(i * LANES) * sizes.value_size] : 0.0f;
  }
  for (long token = 0; token < sizes.tokens; token++) {
    long row = (batch * sizes.tokens + token) * sizes.heads + head;
    load_normalized(q, query + token * sizes.query[1], lane);
    load_normalized(k, key + token * sizes.key[1], lane);
    float decay = metal::precise::exp(widen(log_decay[row]));
    UNROLLED for (uint i = 0; i < CELLS; i++) cells[i] *= decay;
    float change = widen(beta[row]) * (widen(value[token * sizes.value[1]]) - dot_cells(k, cells));
    UNROLLED for (uint i = 0; i < CELLS; i++) cells[i] += k[i] * change;
    float result = dot_cells(q, cells) * metal::precise::rsqrt(float(KEY_SIZE));
    if (lane == 0) put(out + row * sizes.value_size + column, result);
  }
  UNROLLED for (uint i = 0; i < CELLS; i++) {
    if (i * LANES + lane < KEY_SIZE) new_state[first_cell + long(i * LANES) * sizes.value_size] = cells[i];
  }
}
