// The nearest code to each value, for the formats that code values one by one.
//
// A rounder has the `lowest` and `highest` codes, and two methods that take a group and its scale. `each` calls
// `visit(i, code)` for every value, and `store` writes what the format keeps of the codes.
#pragma once

#include "encoders/lanes.h"

namespace tg::TG_ISA::encoders {

// Whole numbers, stored with Zero added.
template <int Lowest, int Highest, int Zero = -Lowest>
struct Integers {
  static constexpr float lowest = Lowest, highest = Highest;

  template <int Size, class Visit>
  TG_INLINE void each(Group<Size> group, Floats scale, Visit visit) const {
    const Floats inverse = ratio(1.0f, scale);
    TG_UNROLL_TWICE
    for (int i = 0; i < Size; ++i) visit(i, clamp(round_product(group.values[i], inverse), lowest, highest));
  }

  template <int Size>
  TG_INLINE void store(Group<Size> group, Floats scale, Words* codes) const {
    each(group, scale, [=](int i, Floats code) { codes[i] = round_to_words(code) + static_cast<uint32_t>(Zero); });
  }
};

// Sixteen uneven levels, stored by their place in the codebook.
class Levels {
 public:
  explicit Levels(const Codebook& codebook) {
    const int8_t* levels = codebook.levels;
    for (int i = 0; i < 16; ++i) {
      int rank = 0;
      for (int j = 0; j < 16; ++j) rank += levels[j] < levels[i] || (levels[j] == levels[i] && j < i);
      levels_[rank] = levels[i], places_[rank] = static_cast<float>(i);
    }
    for (int i = 0; i < 15; ++i) bounds_[i] = (levels_[i] + levels_[i + 1]) / 2;
    lowest = levels_[0], highest = levels_[15];
  }

  template <int Size, class Visit>
  TG_INLINE void each(Group<Size> group, Floats scale, Visit visit) const {
    const Floats inverse = ratio(1.0f, scale);
    for (int i = 0; i < Size; ++i) visit(i, nearest(group.values[i] * inverse, levels_));
  }

  template <int Size>
  TG_INLINE void store(Group<Size> group, Floats scale, Words* codes) const {
    const Floats inverse = ratio(1.0f, scale);
    for (int i = 0; i < Size; ++i) codes[i] = round_to_words(nearest(group.values[i] * inverse, places_));
  }

  float lowest, highest;

 private:
  TG_INLINE Floats nearest(Floats steps, const float* answers) const {
    Floats answer = answers[0];
    TG_UNROLL
    for (int i = 0; i < 15; ++i) answer = blend(Floats(bounds_[i]) < steps, answers[i + 1], answer);
    return answer;
  }

  float levels_[16], places_[16], bounds_[15];  // in rising order
};

}  // namespace tg::TG_ISA::encoders
