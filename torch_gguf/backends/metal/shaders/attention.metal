// Attention for a few queries. A threadgroup takes one query of one head, over one split of the keys.
//
// A SIMD group takes 32 keys at a time. Each lane scores one of them, and then adds up four columns of all their values.
// With several splits, each leaves its sums, its top score and its total weight for `join_splits`.

constant constexpr uint QUADS = (VALUE_SIZE / 4 + LANES - 1) / LANES;  // of columns, for each lane

struct Sizes {
  long heads, heads_per_key, queries, keys, splits, keys_per_split, causal;
  long query[3], key[3], value[3], mask[3];  // the strides of the batch, the heads and the tokens
};

inline float masked(float score, uchar is_seen) { return is_seen != 0 ? score : -INFINITY; }

template <typename T>
inline float masked(float score, T added) {
  return score + widen(added);
}

kernel void attention(device DTYPE* out, device float* splits, device const DTYPE* query, device const CACHED* key,
                      device const CACHED* value, device const MASK* mask, device const SINK* sinks,
                      constant Sizes& sizes, constant float& scale, constant float& softcap,
                      uint2 group [[threadgroup_position_in_grid]], uint simd_index [[simdgroup_index_in_threadgroup]],
                      uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float4 asked[KEY_SIZE / 4];
  threadgroup float parts[SIMD_GROUPS * PART];
  // Heads are neighbours in the grid, so those that share their keys find them in a cache.
  uint row = group.x, split = group.y, index = simd_index * LANES + lane, heads = uint(sizes.heads);
  uint head = row % heads, token = row / heads % uint(sizes.queries);
  long batch = long(row / heads / uint(sizes.queries)), key_head = long(head / uint(sizes.heads_per_key));
  query += batch * sizes.query[0] + long(head) * sizes.query[1] + long(token) * sizes.query[2];
  mask += batch * sizes.mask[0] + long(head) * sizes.mask[1] + long(token) * sizes.mask[2];
  key += batch * sizes.key[0] + key_head * sizes.key[1];
  value += batch * sizes.value[0] + key_head * sizes.value[1];
  for (uint i = index; i < KEY_SIZE / 4; i += SIMD_GROUPS * LANES) asked[i] = four_at(query + 4 * i) * scale;
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);

  uint begin = split * uint(sizes.keys_per_split);
  uint end = metal::min(begin + uint(sizes.keys_per_split), uint(sizes.keys));
  if (sizes.causal != 0) end = metal::min(end, token + 1);
  bool has_sink = HAS_SINKS && split == 0 && simd_index == 0;
  float top = has_sink ? metal::fmax(widen(sinks[head]), LOWEST) : LOWEST;
  float total = has_sink ? metal::precise::exp(widen(sinks[head]) - top) : 0.0f;
  float4 sums[QUADS];
  UNROLLED for (uint i = 0; i < QUADS; i++) sums[i] = float4(0.0f);

  for (uint first = begin + simd_index * LANES; first < end; first += SIMD_GROUPS * LANES) {
    float score = -INFINITY;
    if (first + lane < end) {
      device const CACHED* mine = key + long(first + lane) * sizes.key[2];
      float4 products = float4(0.0f);
      for (uint i = 0; i < KEY_SIZE / 4; i++) products += asked[i] * four_at(mine + 4 * i);
      score = sum_of(products);
      if (softcap != 0.0f) score = softcap * metal::precise::tanh(score / softcap);
      if (HAS_MASK) score = masked(score, mask[first + lane]);
    }
    float new_top = metal::fmax(top, metal::simd_max(score));
    float decay = metal::precise::exp(top - new_top), weight = metal::precise::exp(score - new_top);
    top = new_top;
    total = total * decay + metal::simd_sum(weight);
    UNROLLED for (uint i = 0; i < QUADS; i++) sums[i] *= decay;
    for (uint other = 0; other < metal::min(LANES, end - first); other++) {
      float theirs = metal::simd_shuffle(weight, ushort(other));
      device const CACHED* values = value + long(first + other) * sizes.value[2];
      UNROLLED for (uint i = 0; i < QUADS; i++) {
        uint column = 4 * (i * LANES + lane);
        if (column < VALUE_SIZE) sums[i] += theirs * four_at(values + column);
      }
    }
  }

  UNROLLED for (uint i = 0; i < 4 * QUADS; i++) {
    uint column = 4 * (i / 4 * LANES + lane) + i % 4;
    if (column < VALUE_SIZE) parts[simd_index * PART + column] = sums[i / 4][i % 4];
  }
  if (lane == 0) {
    parts[simd_index * PART + TOP] = top;
    parts[simd_index * PART + TOTAL] = total;
  }
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  for (uint column = index; column < VALUE_SIZE; column += SIMD_GROUPS * LANES) {
    Joined joined = join_parts(parts, SIMD_GROUPS, column);
    if (sizes.splits == 1) {
      put(out + long(row) * VALUE_SIZE + long(column), normalized(joined.sum, joined.total));
      continue;
    }
    device float* part = splits + (long(row) * sizes.splits + long(split)) * PART;
    part[column] = joined.sum;
    if (column == 0) {
      part[TOP] = joined.top;
      part[TOTAL] = joined.total;
    }
  }
}
