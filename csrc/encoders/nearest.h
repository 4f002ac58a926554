// Rounders for the grid formats, which find the nearest of all codewords in the weighted distance.
//
// A codebook entry has four nibbles, each for a quarter of the codeword, and the entries are sorted. A distance is
// the sum of one for the high byte and one for the low byte. So a search tabulates the low bytes' distances, and then
// spends one minimum on each entry and one sum on each run of entries that share a high byte.
#pragma once

#include "encoders/lanes.h"

namespace tg::TG_ISA::encoders {

constexpr int kSignRun = 8;

struct Codeword {
  Words entry;
  Floats distance;
};

// The codebook of format F, whose codewords draw on LevelCount levels.
template <class F, int LevelCount>
class Grid {
 public:
  static constexpr int kSize = F::codes_per_entry, kBits = 16 / kSize;

  explicit Grid(const Codebook& codebook) : codebook_(codebook) {
    bool seen[256] = {};
    for (int i = 0; i < F::codebook_entries; ++i) {
      const uint8_t low = codebook.planes[0][i], high = codebook.planes[1][i];
      if (!seen[low]) seen[low] = true, lows_[low_count_++] = low;
      if (i == 0 || high != codebook.planes[1][i - 1]) ++run_count_;
      run_ends_[run_count_ - 1] = static_cast<uint16_t>(i + 1);
      places_[i] = static_cast<uint16_t>(low * sizeof(Words));
    }
  }

  float level(int index) const { return codebook_.levels[index]; }

  TG_INLINE Floats code(Words entry, int i) const {
    const Words index = (entry >> (i * kBits)) & ((1u << kBits) - 1);
    return to_floats((lookup(load_table(codebook_.levels, 128), index) & 255) - 128u);
  }

  TG_INLINE Words index_of(Words entry) const {
    Words index = 0u;
    for (uint32_t step = F::codebook_entries / 2; step; step /= 2) {
      const Words there = lookup_halves<F::codebook_entries>(codebook_.entries, index + step) & 0xffff;
      index = select(to_floats(entry) < to_floats(there), index, index + step);
    }
    return index;
  }

  // The nearest codeword to `scale * (code + nudge)`. With Ways of 2, also the nearest when one of its codes, whichever
  // costs least, has the wrong sign; the values are then magnitudes.
  template <int Ways>
  Array<Codeword, Ways> nearest(Group<kSize> group, Floats scale, float nudge = 0) const {
    using Costs = Array<Floats, Ways>;
    const auto join = [](const Costs& a, const Costs& b) {
      Costs sum{a[0] + b[0]};
      if constexpr (Ways == 2) sum[1] = minimum(a[0] + b[1], a[1] + b[0]);
      return sum;
    };

    Costs singles[kSize][LevelCount];
    for (int index = 0; index < LevelCount; ++index) {
      const Floats value = scale * (level(index) + nudge);
      for (int i = 0; i < kSize; ++i) {
        singles[i][index][0] = group.weights[i] * square(group.values[i] - value);
        if constexpr (Ways == 2) singles[i][index][1] = group.weights[i] * square(group.values[i] + value);
      }
    }
    Costs quarters[4][16];
    for (int i = 0; i < 4; ++i) {
      for (int a = 0; a < LevelCount; ++a) {
        if constexpr (kSize == 4) {
          quarters[i][a] = singles[i][a];
        } else {
          for (int b = 0; b < LevelCount; ++b)
            quarters[i][a | (b << 2)] = join(singles[2 * i][a], singles[2 * i + 1][b]);
        }
      }
    }

    // Distances are not negative, so they order as integers. Each gives up its last bits to name its byte.
    Words keys[Ways][256];
    for (int i = 0; i < low_count_; ++i) {
      const uint32_t low = lows_[i];
      const Costs costs = join(quarters[0][low & 15], quarters[1][low >> 4]);
      TG_UNROLL
      for (int way = 0; way < Ways; ++way) keys[way][low] = (as_words(costs[way]) & ~255u) | low;
    }

    Best<Words> best[Ways];
    for (int run = 0, i = 0; run < run_count_; ++run) {
      const uint32_t high = codebook_.planes[1][i];
      Words least[Ways];
      TG_UNROLL
      for (int way = 0; way < Ways; ++way) least[way] = as_words(kHuge);
      for (const int end = run_ends_[run]; i < end; ++i) {
        TG_UNROLL
        for (int way = 0; way < Ways; ++way)
          least[way] = min_signed(least[way], load_words(ahead(keys[way], places_[i])));
      }
      const Costs costs = join(quarters[2][high & 15], quarters[3][high >> 4]);
      const auto offer = [&](int way, Floats cost, Words key) {
        best[way].offer((key & 255) | (high << 8), cost + as_floats(key & ~255u));
      };
      offer(0, costs[0], least[0]);
      if constexpr (Ways == 2) offer(1, costs[0], least[1]), offer(1, costs[1], least[0]);
    }
    Array<Codeword, Ways> found;
    for (int way = 0; way < Ways; ++way) found[way] = {best[way].value, best[way].error};
    return found;
  }

 private:
  const Codebook& codebook_;
  uint16_t places_[F::codebook_entries];  // of each entry's low byte among the keys, in bytes
  uint16_t run_ends_[256];
  uint8_t lows_[256];
  int run_count_ = 0, low_count_ = 0;
};

// IQ1: ternary codewords, with an eighth added to or taken from each Span values. It stores each codeword's index,
// with bit 11 set where the eighth is taken away.
template <class F, int Span>
class NudgedGrid {
 public:
  static constexpr float lowest = -1.125f, highest = 1.125f;

  explicit NudgedGrid(const Codebook& codebook) : grid_(codebook) {}

  template <int Size, class Visit>
  TG_INLINE void each(Group<Size> group, Floats scale, Visit visit) const {
    choose(group, scale, [&](int run, Words entry, Floats nudge) {
      for (int i = 0; i < 8; ++i) visit(8 * run + i, grid_.code(entry, i) + nudge);
    });
  }

  template <int Size>
  void store(Group<Size> group, Floats scale, Words* codes) const {
    choose(group, scale,
           [&](int run, Words entry, Floats nudge) { codes[run] = grid_.index_of(entry) | (sign_bit(nudge) >> 20); });
  }

 private:
  template <int Size, class Take>
  TG_INLINE void choose(Group<Size> group, Floats scale, Take take) const {
    struct Choice {
      Words entries[Span / 8];
      Floats nudge;
    };
    for (int first = 0; first < Size / 8; first += Span / 8) {
      Best<Choice> best;
      for (int side = 0; side < 2; ++side) {
        const float nudge = side ? -0.125f : 0.125f;
        Choice choice{{}, nudge};
        Floats distance = 0.0f;
        for (int i = 0; i < Span / 8; ++i) {
          const Codeword found = grid_.template nearest<1>(group.template part<8>(first + i), scale, nudge)[0];
          choice.entries[i] = found.entry, distance = distance + found.distance;
        }
        best.offer(choice, distance);
      }
      for (int i = 0; i < Span / 8; ++i) take(first + i, best.value.entries[i], best.value.nudge);
    }
  }

  Grid<F, 3> grid_;
};

// IQ2 and IQ3: codewords of magnitudes, and a sign for each value. With EvenSigns, each eight have an even number of
// minus signs. It stores each codeword's index, with its signs from bit 16 up.
template <class F, bool EvenSigns>
class SignedGrid {
  static constexpr int kSize = F::codes_per_entry, kLevels = kSize == 8 ? 3 : 8, kParts = kSignRun / kSize;

 public:
  explicit SignedGrid(const Codebook& codebook)
      : lowest(-codebook.levels[kLevels - 1]), highest(-lowest), even(codebook.levels[0]), grid_(codebook) {}

  template <int Size, class Visit>
  TG_INLINE void each(Group<Size> group, Floats scale, Visit visit) const {
    for (int run = 0; run < Size / kSignRun; ++run) {
      const Choice choice = choose(group.template part<kSignRun>(run), scale);
      for (int i = 0; i < kSignRun; ++i) visit(kSignRun * run + i, choice.codes[i]);
    }
  }

  template <int Size>
  void store(Group<Size> group, Floats scale, Words* codes) const {
    for (int run = 0; run < Size / kSignRun; ++run) {
      const Choice choice = choose(group.template part<kSignRun>(run), scale);
      Words signs = 0u;
      for (int i = 0; i < kSignRun; ++i) signs = signs | (sign_bit(choice.codes[i]) >> (15 - i));
      for (int part = 0; part < kParts; ++part) *codes++ = grid_.index_of(choice.entries[part]) | signs;
    }
  }

  float lowest, highest;
  float even;  // the level that has a codeword to itself, which equal magnitudes need

 private:
  struct Choice {
    Words entries[kParts];
    Floats codes[kSignRun];
  };

  Choice choose(Group<kSignRun> group, Floats scale) const {
    Floats magnitudes[kSignRun];
    Words parity = 0u;
    for (int i = 0; i < kSignRun; ++i)
      magnitudes[i] = absolute(group.values[i]), parity = parity ^ sign_bit(group.values[i]);

    Choice choice;
    Words flipped[kParts];
    Best<Floats> cheapest_part;
    for (int part = 0; part < kParts; ++part) {
      const Group<kSize> piece{magnitudes + part * kSize, group.weights + part * kSize};
      const auto found = grid_.template nearest<1 + EvenSigns>(piece, scale);
      choice.entries[part] = found[0].entry, flipped[part] = found[EvenSigns].entry;
      cheapest_part.offer(static_cast<float>(part), found[EvenSigns].distance - found[0].distance);
    }
    // One sign must be wrong if the values' own are odd, and two never gain anything.
    const auto is_flipped = [=](Floats chosen, int index) {
      return absolute(chosen - static_cast<float>(index)) < to_floats(parity >> 31);
    };
    Best<Floats> cheapest;
    for (int i = 0; i < kSignRun; ++i) {
      Words& entry = choice.entries[i / kSize];
      if (EvenSigns) entry = select(is_flipped(cheapest_part.value, i / kSize), flipped[i / kSize], entry);
      const Floats code = grid_.code(entry, i % kSize);
      if (EvenSigns) cheapest.offer(static_cast<float>(i), group.weights[i] * magnitudes[i] * code);
      choice.codes[i] = as_floats(as_words(code) | sign_bit(group.values[i]));
    }
    for (int i = 0; EvenSigns && i < kSignRun; ++i)
      choice.codes[i] = blend(is_flipped(cheapest.value, i), opposite(choice.codes[i]), choice.codes[i]);
    return choice;
  }

  Grid<F, kLevels> grid_;
};

}  // namespace tg::TG_ISA::encoders
