// Formats that look up runs of four or eight weights in a grid. A lane holds two 16-bit indices at a time.
#pragma once

#include "formats/reader.h"

namespace tg::TG_ISA {

// Two consecutive bytes, one in each half.
template <class In, class Offset>
TG_INLINE Words index_pair(In in, Offset) {
  return pick(in, PER_BYTE(i % 2 ? kNoByte : Offset{}(g) + i / 2));
}

// The two lowest Width-bit fields of `bits`, as the bits above the low byte of each half.
template <int Width>
TG_INLINE Words index_tops(Words bits) {
  return ((bits << 8) | (bits << (24 - Width))) & (((1 << Width) - 1) * 0x01000100u);
}

template <int Pair, class F, class First>
TG_INLINE Words indices_of(Reader<F, First> in) {
  if constexpr (F::codes_per_entry == 8)
    return F::indices(in);
  else
    return F::template indices<Pair>(in);
}

// Bytes of seven signs each gain the eighth, which makes the number of minus signs even.
TG_INLINE Words with_parity(Words signs) {
  static constexpr auto parity = tabulate<uint8_t, 16>([](int nibble) { return ((0x6996 >> nibble) & 1) << 7; });
  return signs | lookup(load_table(&parity, 0), (signs ^ (signs >> 4)) & field_mask(4, 0));
}

// The 32 signs of two groups, from a word that holds four runs of seven signs and then a 4-bit scale.
TG_INLINE Words packed_signs(Words word) {
  const Words halves = (word & 0x00003fff) | ((word << 2) & 0x3fff0000);
  return with_parity(halves + (halves & 0x3f803f80));
}

TG_INLINE Floats odd_multiple(Floats unit, Words scale) { return unit * to_floats(scale + scale + 1); }

// A format in which each index lies in one piece says where, with `index_of(block, run)`.
template <class F>
concept HasWholeIndices = requires { &F::index_of; };

// Below, `signs` has 32 bits: those of an even group, and then those of the next one.

#if defined(TG_LOADS_GRID_RUNS)

// The runs that a group's first two indices choose, or in IQ3 its last two.
template <int Pair = 0, class F, class First>
TG_INLINE auto runs(Reader<F, First> in) {
  constexpr int kSize = F::codes_per_entry;
  if constexpr (HasWholeIndices<F>) {
    return load_runs<kSize>(in.codebook.runs, [=](int lane, int half) TG_INLINE_LAMBDA {
      return F::index_of(in.strip, group_at(First::value + lane) * kGroupSize / kSize + 2 * Pair + half);
    });
  } else {
    const auto chosen_by = [=](const RunIndices& indices) TG_INLINE_LAMBDA {
      return load_runs<kSize>(in.codebook.runs, [&](int lane, int half) { return indices.halves[2 * lane + half]; });
    };
    return in.prepared ? chosen_by(in.prepared[Pair]) : chosen_by(indices_of<Pair>(in));
  }
}

// Groups that also give their codes as magnitudes and signs. A loop uses one form, and the other is never computed.
struct SignedGroups : Groups {
  Quad magnitudes, signs;
};

template <class F, class First>
TG_INLINE SignedGroups signed_groups(Reader<F, First>, Quad magnitudes, Words signs, Floats scale) {
  constexpr int kFirstNibble = group_at(First::value) % 2 * kSteps;
  const auto sign = [&](auto step) TG_INLINE_LAMBDA { return sign_bytes<kFirstNibble + decltype(step)::value>(signs); };
  const auto code = [&](auto step) TG_INLINE_LAMBDA {
    return add_bytes(with_signs(magnitudes[step], sign(step)), in_each_byte(F::coding.zero));
  };
  return {{quad_of(code), scale}, magnitudes, quad_of(sign)};
}

template <class In>
TG_INLINE Quad iq1_levels(In in) {
  return runs(in);
}

template <class In>
TG_INLINE SignedGroups iq2_groups(In in, Words signs, Floats scale) {
  return signed_groups(in, runs(in), signs, scale);
}

template <class In>
TG_INLINE SignedGroups iq3_groups(In in, Words signs, Floats scale) {
  const auto a = runs<0>(in), b = runs<1>(in);
  return signed_groups(in, {a[0], a[1], b[0], b[1]}, signs, scale);
}

#else

template <class F, class First>
TG_INLINE Words grid_entries(Reader<F, First> in, Words indices) {
  return lookup_halves<F::codebook_entries>(in.codebook.entries, indices);
}

// In IQ1 and IQ2, one vector holds all of a group's indices.
template <class F, class First>
TG_INLINE Words grid_entries(Reader<F, First> in) {
  return in.prepared ? *in.prepared : grid_entries(in, F::indices(in));
}

template <class In>
TG_INLINE Quad iq1_levels(In in) {
  return sequence<2, 3>(grid_entries(in));
}

// In IQ2 and IQ3, a sign bit chooses the negative half of the levels.
template <class In>
TG_INLINE Groups signed_groups(In in, Quad levels, Words signs, Floats scale) {
  return {lookup(in.levels, levels | sequence<1, 3>(signs >> constant(in, PER_GROUP(16 * (g % 2))))), scale};
}

template <class In>
TG_INLINE Groups iq2_groups(In in, Words signs, Floats scale) {
  return signed_groups(in, sequence<2>(grid_entries(in)), signs, scale);
}

template <class In>
TG_INLINE Groups iq3_groups(In in, Words signs, Floats scale) {
  const Words a = grid_entries(in, indices_of<0>(in)), b = grid_entries(in, indices_of<1>(in));
  const Quad levels{spread<4, 0, 0>(a), spread<4, 16, 0>(a), spread<4, 0, 0>(b), spread<4, 16, 0>(b)};
  return signed_groups(in, levels, signs, scale);
}

#endif

// In IQ1 a weight is -1, 0 or 1, plus or minus 1/8: in eighths, 8 * level + (0 or 2) - 9. Each byte of `first_minus`
// and `last_minus` has the sign of eight weights' shift in its bit 1.
template <class In>
TG_INLINE Quad iq1_codes(In in, Words first_minus, Words last_minus) {
  const Words bit = field_mask(1, 1), first = (first_minus & bit) ^ bit, last = (last_minus & bit) ^ bit;
  return iq1_levels(in) | Quad{first, first, last, last};
}

struct IQ1_S : Format<256, 2048, 8> {
  static constexpr int d = 0, qs = d + 2, qh = qs + 32, block_bytes = qh + 16;
  static constexpr Coding coding{.largest = 18, .zero = 9, .scale_span = 32, .activation_span = 128};
  // Four index tops, a scale and a sign.
  static TG_INLINE Words high(auto in) { return number<2>(in, PER_GROUP(qh + 2 * (g / 2))); }
  static TG_INLINE Words indices(auto in) {
    return index_pair(in, PER_GROUP(qs + 2 * g)) | index_tops<3>(high(in) >> constant(in, PER_GROUP(6 * (g % 2))));
  }
  static TG_INLINE Groups unpack(auto in) {
    const Words minus = pick(in, PER_BYTE(qh + 2 * (g / 2) + 1)) >> 6;
    return {iq1_codes(in, minus, minus), odd_multiple(float16<d>(in) * 0.125f, (high(in) >> 12) & 7)};
  }
};

struct IQ1_M : Format<256, 2048, 8> {
  static constexpr int qs = 0, qh = qs + 32, scales = qh + 16, block_bytes = scales + 8;
  static constexpr Coding coding{.largest = 18, .zero = 9, .scale_span = 16, .activation_span = 128};
  // In each nibble, an index top and a sign.
  static TG_INLINE Words high(auto in) { return pick(in, PER_BYTE(qh + g)); }
  static TG_INLINE Words indices(auto in) {
    return index_pair(in, PER_GROUP(qs + 2 * g)) | (high(in) & 0x00000700) | ((high(in) >> 4) & 0x07000000);
  }
  static TG_INLINE Groups unpack(auto in) {
    const Words scale = number<2>(in, PER_GROUP(scales + 2 * (g / 4))) >> constant(in, PER_GROUP(3 * (g % 4))) & 7;
    // The block's float16 is spread over the top nibbles of the four words of scales.
    const uint64_t pieces = (read<uint64_t>(in.strip + scales) >> 12) & 0x000f000f000f000f;
    const auto d = static_cast<uint16_t>((pieces * 0x0001001001001000) >> 48);
    return {iq1_codes(in, high(in) >> 2, high(in) >> 6), odd_multiple(repeat_float16(&d) * 0.125f, scale)};
  }
};

struct IQ2_XXS : Format<256, 256, 8> {
  static constexpr int d = 0, qs = d + 2, block_bytes = qs + 64;
  static constexpr Coding coding{.largest = 86, .zero = 43, .scale_span = 32, .activation_span = 128};
  static TG_INLINE Words indices(auto in) { return index_pair(in, PER_GROUP(qs + 8 * (g / 2) + 2 * (g % 2))); }
  static TG_INLINE uint32_t index_of(const uint8_t* block, int run) { return block[qs + 8 * (run / 4) + run % 4]; }
  static TG_INLINE auto unpack(auto in) {
    const Words word = number<4>(in, PER_GROUP(qs + 8 * (g / 2) + 4));
    return iq2_groups(in, packed_signs(word), odd_multiple(float16<d>(in) * 0.125f, word >> 28));
  }
};

struct IQ2_XS : Format<256, 512, 8> {
  static constexpr int d = 0, qs = d + 2, scales = qs + 64, block_bytes = scales + 8;
  static constexpr Coding coding{.largest = 86, .zero = 43, .scale_span = 16, .activation_span = 128};
  // Each 16 bits hold a 9-bit index and seven signs.
  static TG_INLINE Words indices(auto in) { return number<4>(in, PER_GROUP(qs + 4 * g)) & 0x01ff01ff; }
  static TG_INLINE uint32_t index_of(const uint8_t* block, int run) {
    return read<uint16_t>(block + qs + 2 * run) & 0x1ff;
  }
  static TG_INLINE auto unpack(auto in) {
    const Words signs = with_parity((pick(in, PER_BYTE(qs + 8 * (g / 2) + 2 * i + 1)) >> 1) & field_mask(7, 0));
    return iq2_groups(in, signs, odd_multiple(float16<d>(in) * 0.125f, field<4, scales>(in, PER_GROUP(g))));
  }
};

struct IQ2_S : Format<256, 1024, 8> {
  static constexpr int d = 0, qs = d + 2, signs = qs + 32, qh = signs + 32, scales = qh + 8, block_bytes = scales + 8;
  static constexpr Coding coding = IQ2_XS::coding;
  static TG_INLINE Words indices(auto in) {
    return index_pair(in, PER_GROUP(qs + 2 * g)) | index_tops<2>(field<4, qh>(in, PER_GROUP(g)));
  }
  static TG_INLINE auto unpack(auto in) {
    return iq2_groups(in, number<4>(in, PER_GROUP(signs + 4 * (g / 2))),
                      odd_multiple(float16<d>(in) * 0.125f, field<4, scales>(in, PER_GROUP(g))));
  }
};

struct IQ3_XXS : Format<256, 256, 4> {
  static constexpr int d = 0, qs = d + 2, signs = qs + 64, block_bytes = signs + 32;
  static constexpr Coding coding{.largest = 124, .zero = 62, .scale_span = 32, .activation_span = 128};
  template <int Pair>
  static TG_INLINE Words indices(auto in) {
    return index_pair(in, PER_GROUP(qs + 4 * g + 2 * Pair));
  }
  static TG_INLINE uint32_t index_of(const uint8_t* block, int run) { return block[qs + run]; }
  static TG_INLINE auto unpack(auto in) {
    const Words word = number<4>(in, PER_GROUP(signs + 4 * (g / 2)));
    return iq3_groups(in, packed_signs(word), odd_multiple(float16<d>(in) * 0.25f, word >> 28));
  }
};

struct IQ3_S : Format<256, 512, 4> {
  static constexpr int d = 0, qs = d + 2, qh = qs + 64, signs = qh + 8, scales = signs + 32, block_bytes = scales + 4;
  static constexpr Coding coding{.largest = 30, .zero = 15, .scale_span = 32, .activation_span = 128};
  template <int Pair>
  static TG_INLINE Words indices(auto in) {
    return index_pair(in, PER_GROUP(qs + 4 * g + 2 * Pair)) | index_tops<1>(field<4, qh>(in, PER_GROUP(g)) >> 2 * Pair);
  }
  static TG_INLINE auto unpack(auto in) {
    return iq3_groups(in, number<4>(in, PER_GROUP(signs + 4 * (g / 2))),
                      odd_multiple(float16<d>(in), field<4, scales>(in, PER_GROUP(g / 2))));
  }
};

}  // namespace tg::TG_ISA
