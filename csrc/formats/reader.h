// The vocabulary of the unpackers.
//
// An unpacker describes one group of 16 weights, and a vector runs it for several groups at once. It says where a
// group's bits lie with a formula in `g`, the group's index within its block. The vector layer turns each formula
// into loads and shuffles at compile time.
#pragma once

#include "simd/vector.h"

#define PER_GROUP(formula) []([[maybe_unused]] int g) { return (formula); }
#define PER_BYTE(formula) []([[maybe_unused]] int g, [[maybe_unused]] int i) { return (formula); }

namespace tg::TG_ISA {

// All that the loops know of a format: value = scale * (code - zero) + offset.
struct Coding {
  int largest;  // codes run from 0 to this
  int zero = 0;
  bool has_offset = false;
  int scale_span;       // weights that share a scale, up to `activation_span`
  int activation_span;  // activations that share a scale: 32 where llama.cpp has 32, and 128 where it has 256
};

// The codings for which the loops are compiled: few, since they are most of the time that a build takes.
constexpr Coding for_rounding(Coding c) { return {0, c.zero, c.has_offset, c.scale_span, c.activation_span}; }
constexpr Coding for_panels(Coding c) {
  return {widest_alike(c.largest), c.zero != 0, c.has_offset, c.scale_span, c.activation_span};
}

// The weights of one vector of groups.
struct Groups {
  Quad codes;
  Floats scale;
  Floats offset = 0.0f;
};

template <int BlockSize, int CodebookEntries = 0, int CodesPerEntry = 0>
struct Format {
  static constexpr int block_size = BlockSize, codebook_entries = CodebookEntries, codes_per_entry = CodesPerEntry;
  static constexpr bool has_runs_of_32 = false;      // true where loops/in_order.h can read it, and is faster
  static constexpr bool has_integer_scales = false;  // the same for loops/integer_scales.h
};

template <class F>
constexpr int kStripBytes = kStripSize / F::block_size * F::block_bytes;

// What loops/grid_batches.h works out ahead of time for a vector of groups.
#if defined(TG_LOADS_GRID_RUNS)
using Prepared = RunIndices;  // one for each two runs
#else
using Prepared = Words;  // grid entries
#endif

template <class F, class First>
struct Reader {
  const uint8_t* strip;
  First first;  // the position in lane 0
  const Table& levels;
  const Codebook& codebook;
  const Prepared* prepared;  // or null
};

template <class F>
constexpr int within_block(int group) {
  return group % (F::block_size / kGroupSize);
}

template <class F>
constexpr int within_strip(int group, int offset) {
  return offset == kNoByte ? kNoByte : group / (F::block_size / kGroupSize) * F::block_bytes + offset;
}

// A format's codebook, ready for its unpacker.
template <class F>
struct Source {
  Table levels;
  const Codebook& codebook;

  TG_INLINE explicit Source(const Codebook& book) : levels(load_table(book.levels, F::coding.zero)), codebook(book) {}

  TG_INLINE explicit Source(const Tile& tile) : Source(*tile.codebook) {}

  template <class First>
  TG_INLINE Reader<F, First> reader(const uint8_t* strip, First first, const Prepared* prepared = nullptr) const {
    return {strip, first, levels, codebook, prepared};
  }

  template <class First>
  TG_INLINE auto unpack(const uint8_t* strip, First first) const {
    return F::unpack(reader(strip, first));
  }
};

template <class F, class First, class Value>
TG_INLINE Words constant(Reader<F, First> in, Value) {
  return per_lane(in.first, [](int group) { return Value{}(within_block<F>(group)); });
}

// Four bytes for each group, each from anywhere in the block.
template <class F, class First, class Offset>
TG_INLINE Words pick(Reader<F, First> in, Offset) {
  return gather<kStripBytes<F>>(
      in.strip, in.first, [](int group, int i) { return within_strip<F>(group, Offset{}(within_block<F>(group), i)); });
}

// An unsigned integer of Size bytes for each group.
template <int Size, class In, class Offset>
TG_INLINE Words number(In in, Offset) {
  return pick(in, PER_BYTE(i < Size ? Offset{}(g) + i : kNoByte));
}

// For each group, one of the Width-bit fields that fill the bytes from Start, lowest bits first.
template <int Width, int Start, class In, class Index>
TG_INLINE Words field(In in, Index) {
  return number<1>(in, PER_GROUP(Start + Index{}(g)*Width / 8)) >> constant(in, PER_GROUP(Index{}(g)*Width % 8)) &
         ((1 << Width) - 1);
}

// The float16 at this offset of each group's block.
template <int Offset, class F, class First>
TG_INLINE Floats float16(Reader<F, First> in) {
  if constexpr (F::block_size >= kLanes * kGroupStride * kGroupSize)
    return repeat_float16(in.strip + within_strip<F>(group_at(in.first), Offset));
  else
    return from_float16(number<2>(in, PER_GROUP(Offset)));
}

// Sixteen consecutive bytes for each group.
template <class F, class First, class Offset>
TG_INLINE Quad bytes(Reader<F, First> in, Offset) {
  return gather_quad<kStripBytes<F>>(
      in.strip, in.first, [](int group) { return within_strip<F>(group, Offset{}(within_block<F>(group))); });
}

template <class Value>
constexpr bool is_shared_by_pairs(Value value) {
  for (int group = 0; group < kGroups; group += 2) {
    if (value(group) != value(group + 1)) return false;
  }
  return true;
}

// The Width bits at `bit` of each of sixteen consecutive bytes, moved to bit To.
template <int Width, int To = 0, class F, class First, class Offset, class Bit>
TG_INLINE Quad plane(Reader<F, First> in, Offset offset, Bit bit) {
  constexpr auto kBitOf = [](int group) { return Bit{}(within_block<F>(group)); };
  constexpr int kFrom = shared_by_lanes(First{}, kBitOf);
  const Quad packed = bytes(in, offset);
#if defined(TG_ISA_avx512)
  if constexpr (is_shared_by_pairs(kBitOf))
    return quad_of([&](auto step) { return select_field<Width, To>(packed[step], kBitOf); });
#endif
  const Words from = constant(in, bit);
  return quad_of([&](auto step) {
    if constexpr (kFrom >= To)
      return (packed[step] >> (kFrom - To)) & field_mask(Width, To);
    else
      return move_field(packed[step], from, To) & field_mask(Width, To);
  });
}

// Sixteen consecutive Width-bit fields of each lane, one to a byte, at bit To.
template <int Width, int To = 0>
TG_INLINE Quad sequence(Words packed) {
  return quad_of([&](auto step) { return spread<Width, 4 * Width* decltype(step)::value, To>(packed); });
}

}  // namespace tg::TG_ISA
