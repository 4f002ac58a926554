// A part is attention over some of the keys: the weighted sums of their values, the top score, and the total weight.

constant constexpr uint TOP = VALUE_SIZE;
constant constexpr uint TOTAL = VALUE_SIZE + 1;
constant constexpr uint PART = VALUE_SIZE + 2;
constant constexpr float LOWEST = -1.7e38f;  // above a score that a mask has added the lowest float to

struct Joined {
  float sum, top, total;
};

// `Pointer` is to floats in any address space.
template <typename Pointer>
inline Joined join_parts(Pointer parts, uint count, uint column) {
  Joined joined = {0.0f, LOWEST, 0.0f};
  for (uint i = 0; i < count; i++) joined.top = metal::fmax(joined.top, float(parts[i * PART + TOP]));
  for (uint i = 0; i < count; i++) {
    float weight = metal::precise::exp(parts[i * PART + TOP] - joined.top);
    joined.sum += weight * parts[i * PART + column];
    joined.total += weight * parts[i * PART + TOTAL];
  }
  return joined;
}

// A query that sees no key gives zeros.
inline float normalized(float sum, float total) { return total == 0.0f ? 0.0f : sum / total; }
