#include "format.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <stdexcept>
#include <string>

#include "instruction_sets.h"

namespace tg {
namespace {

// A grid draws its codes from at most eight levels, so an entry of four or eight codes fits in 16 bits.
Codebook pack_grid(std::span<const int8_t> table, int codes_per_entry) {
  const std::set<int8_t> levels(table.begin(), table.end());
  const int width = 16 / codes_per_entry;
  if (std::ssize(levels) > std::min(8, 1 << width)) throw std::invalid_argument("the codebook has too many levels");
  Codebook codebook{};
  std::copy(levels.begin(), levels.end(), codebook.levels);
  for (int i = 0; i < 8; ++i) codebook.levels[8 + i] = static_cast<int8_t>(-codebook.levels[i]);
  for (size_t i = 0; i < table.size(); ++i) {
    const auto level = std::distance(levels.begin(), levels.find(table[i]));
    codebook.runs[i] = *levels.begin() < 0 ? static_cast<int8_t>(8 * level) : table[i];
    codebook.entries[i / codes_per_entry] |= static_cast<uint16_t>(level << (i % codes_per_entry * width));
  }
  for (size_t i = 0; i < table.size() / codes_per_entry; ++i) {
    codebook.planes[0][i] = static_cast<uint8_t>(codebook.entries[i]);
    codebook.planes[1][i] = static_cast<uint8_t>(codebook.entries[i] >> 8);
  }
  return codebook;
}

}  // namespace

BlockFormat::BlockFormat(std::string_view name, std::span<const int8_t> table) {
  const InstructionSet& set = *usable_instruction_sets().front();
  while (index < set.format_count && set.formats[index].geometry.name != name) ++index;
  if (index == set.format_count) throw std::invalid_argument("there is no native kernel for " + std::string(name));
  geometry = set.formats[index].geometry;
  if (std::ssize(table) != geometry.codebook_entries * geometry.codes_per_entry) {
    throw std::invalid_argument("the codebook of " + std::string(name) + " has the wrong size");
  }
  if (geometry.codes_per_entry > 1) {
    codebook = pack_grid(table, geometry.codes_per_entry);
  } else {
    std::copy(table.begin(), table.end(), codebook.levels);
  }
}

}  // namespace tg
