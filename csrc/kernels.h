// What one instruction set offers for one format. Kernels neither allocate nor start threads; matmul.cpp does.
#pragma once

#include <cstddef>
#include <cstdint>

#include "layer_kernels.h"

namespace tg {

// Every format is read in strips of 256 columns, as 16 groups of 16.
constexpr int kGroupSize = 16;
constexpr int kGroups = 16;
constexpr int kStripSize = kGroups * kGroupSize;
constexpr int kSteps = kGroupSize / 4;  // a dot-product instruction takes four bytes of a group at a time
constexpr int kCacheLine = 64;

// A strip of weights or activations as one byte per value. Each 32-bit lane belongs to one group, so four dot-product
// instructions leave each group's sum in its own lane, beside its scale.
struct alignas(kCacheLine) Strip {
  uint32_t codes[kSteps][kGroups];
  float scales[kGroups];
  // Weights: the float added to each value of the group. Activations: the sum of the group's codes, as a float if the
  // format has offsets, and otherwise as an integer times minus the format's zero.
  uint32_t offsets[kGroups];
};

// A codebook, shrunk so that lookups can stay in registers. An entry holds 2-bit or 4-bit indices into `levels`.
struct alignas(kCacheLine) Codebook {
  uint8_t planes[2][2048];     // the entries' low bytes, and their high bytes
  int8_t runs[2048 * 8];       // for sets that load whole entries: IQ1's as 8 times their indices, others' as they are
  uint16_t entries[2048 + 1];  // a 32-bit gather reads one entry too many
  int8_t levels[16];           // for grids, the second half is the negative of the first
};

// Consecutive packed rows. Memory is readable to the end of the last row's last strip, even if that strip is partial.
struct Tile {
  const uint8_t* blocks;
  int rows;
  int64_t row_bytes;
  int64_t columns;
  const Codebook* codebook;
};

// The most distant places at which the matmul for one token reads a matrix at once: see `stream_count`.
constexpr int kStreams = 4;

// Tiles of one size that lie `apart` bytes from each other. Their rows are numbered tile by tile.
struct Streams {
  Tile first;
  int count = 1;
  int64_t apart = 0;
};

constexpr int kDenseBlocks = 16;  // one for each lane of the widest vector

// kDenseBlocks consecutive blocks to encode. The values are finite, and in the format's range.
struct Dense {
  const float* values;
  const float* importance;  // null, or a positive weight of at most 1 for each value
  uint8_t* blocks;
  const Codebook* codebook;
};

constexpr int kTileRows = 64;  // the most rows in a tile, and the distance between tokens in a matmul's `out`

// A backward matmul takes this many tokens at a time. Its sums are `[kStripSize][kBackwardRun]` for each run of tokens,
// and those lie kBackwardStride apart, so that they start in different cache sets.
constexpr int kBackwardTokens = 256, kBackwardRun = 16, kBackwardStride = (kStripSize + 1) * kBackwardRun;

// The gradient of a tile's rows.
struct Gradient {
  const void* values;
  Dtype dtype;
  int tokens;
  int64_t token_bytes;
};

// Where the caller will write a tile's results, `bytes` for each token. A long matmul prefetches that memory.
struct Destination {
  const char* first = nullptr;
  int64_t bytes = 0, token_stride = 0;
};

struct Geometry {
  const char* name;
  int block_size;
  int block_bytes;
  int codebook_entries;
  int codes_per_entry;
};

struct Kernels {
  Geometry geometry;
  // Writes the tile's values to `out[rows][columns]`.
  void (*dequantize)(const Tile& tile, Dtype dtype, void* out);
  // Rounds one of `tokens` tokens to int8, as `multiply` takes it: in strips that lie `tokens` apart.
  void (*quantize)(const void* x, Dtype dtype, int64_t columns, Strip* out, int64_t tokens);
  // From `x[strips]` to `out[kTileRows]`.
  void (*multiply_one)(const Streams& streams, const Strip* x, float* out);
  // From `x[strips][tokens]`, of two tokens or more, to `out[tokens][kTileRows]`.
  void (*multiply)(const Tile& tile, const Strip* x, int tokens, float* out, const Destination& destination);
  // From `x[tokens][columns]` to `out[tokens][kTileRows]`.
  void (*multiply_exact)(const Tile& tile, const float* x, int tokens, float* out);
  // Adds `grad @ tile`, for the columns of one strip, to `sums`. It rounds `grad` to int8.
  void (*multiply_backward)(const Tile& tile, int64_t strip, const Gradient& grad, float* sums);
};

// Fits and packs blocks. No block's bytes depend on its neighbours.
using Encoder = void (*)(const Dense& dense);

struct InstructionSet {
  const char* name;
  const Kernels* formats;  // in the same order in every instruction set
  const Encoder* encoders;
  int format_count;
  int few_tokens;  // the most that a matmul takes without unpacking a panel
  const LayerKernels* layers;
  void (*to_floats)(const void* in, Dtype dtype, int64_t count, float* out);
  // Rounds `in + bias` to `dtype`; `bias` may be null.
  void (*from_floats)(const float* in, const float* bias, int64_t count, Dtype dtype, void* out);
};

}  // namespace tg
