// A block format, found by name and joined to its codebook.
#pragma once

#include <span>
#include <string_view>

#include "kernels.h"

namespace tg {

struct BlockFormat {
  // `table` is the int8 codebook `[entries][codes per entry]`, empty for formats that have none. Throws
  // std::invalid_argument if there is no such format or the table does not fit it.
  BlockFormat(std::string_view name, std::span<const int8_t> table);

  int64_t row_bytes(int64_t columns) const { return columns / geometry.block_size * geometry.block_bytes; }

  Codebook codebook{};
  Geometry geometry{};
  int index = 0;  // into InstructionSet::formats
};

}  // namespace tg
