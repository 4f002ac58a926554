#include "operations.h"

#include <cstring>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

namespace tg {
namespace {

constexpr int kBatchTokens = 258;          // tokens that pass over one unpacking of the weights
constexpr int64_t kRoundValues = 1 << 24;  // activations prepared at a time, which bounds the scratch memory
constexpr int kFewTokenRows = 16;          // short tiles, so that even a small matrix has work for every thread

// The least work that repays waking a thread.
constexpr int64_t kProductsPerThread = 1 << 16, kValuesPerThread = 1 << 14, kEncodedPerThread = 1 << 12;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t item_size(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

void check_ids(std::span<const int64_t> ids, int64_t count) {
  for (const int64_t id : ids) {
    if (id < 0 || id >= count) {
      throw std::out_of_range("index " + std::to_string(id) + " is out of range for size " + std::to_string(count));
    }
  }
}

// Uninitialized memory that starts a cache line.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : bytes_(new char[count * sizeof(T) + kCacheLine]) {}
  T* data() const {
    return reinterpret_cast<T*>(bytes_.get() + (0 - reinterpret_cast<uintptr_t>(bytes_.get())) % kCacheLine);
  }

 private:
  std::unique_ptr<char[]> bytes_;
};

// Cuts weights into tiles. Kernels read whole strips, so where rows end within a strip, the last tiles come from a
// padded copy.
class Tiles {
 public:
  Tiles(const Weights& weights, int tile_rows)
      : weights_(weights), row_bytes_(weights.format.row_bytes(weights.columns)) {
    const int64_t rows = weights.count * weights.rows;
    const int64_t overrun = weights.format.row_bytes(divide_up(weights.columns, kStripSize) * kStripSize) - row_bytes_;
    safe_rows_ = rows - divide_up(overrun, row_bytes_);
    if (!overrun) return;
    first_copied_ = std::max<int64_t>(0, safe_rows_ - tile_rows + 1);
    copy_.resize((rows - first_copied_) * row_bytes_ + overrun);
    std::memcpy(copy_.data(), weights.blocks + first_copied_ * row_bytes_, copy_.size() - overrun);
  }

  // `row` counts through all the matrices.
  Tile at(int64_t row, int rows) const {
    const uint8_t* blocks =
        row + rows <= safe_rows_ ? weights_.blocks + row * row_bytes_ : &copy_[(row - first_copied_) * row_bytes_];
    return {blocks, rows, row_bytes_, weights_.columns, &weights_.format.codebook};
  }

 private:
  const Weights& weights_;
  int64_t row_bytes_, safe_rows_, first_copied_ = 0;
  std::vector<uint8_t> copy_;
};

template <class RowOf>
void decode_rows(const Machine& machine, const Weights& weights, int64_t count, RowOf row_of, Dtype dtype, void* out) {
  const Tiles tiles(weights, 1);
  const Kernels& kernels = machine.set.formats[weights.format.index];
  machine.threads.limited(count * weights.columns, kValuesPerThread).run(count, [&](int64_t i, int) {
    kernels.dequantize(tiles.at(row_of(i), 1), dtype, static_cast<char*>(out) + i * weights.columns * item_size(dtype));
  });
}

// A row's importance as shares of each block's largest, continued into the next rows so that any kDenseBlocks blocks
// find theirs in one piece. No share is zero, so that values of no importance still have a fit.
std::vector<float> importance_shares(const float* importance, int64_t columns, int block_size) {
  constexpr float kLeast = 0x1p-30f;
  std::vector<float> shares(columns + kDenseBlocks * block_size);
  for (int64_t first = 0; first < std::ssize(shares); first += block_size) {
    const float* block = importance + first % columns;
    const float largest = *std::max_element(block, block + block_size);
    for (int i = 0; i < block_size; ++i) shares[first + i] = largest > 0 ? std::max(block[i] / largest, kLeast) : 1;
  }
  return shares;
}

// Consecutive entries of a matmul's order that meet the same matrix.
struct Batch {
  int64_t matrix;
  int64_t first;
  int tokens;
};

// Splits a matrix's entries evenly, so that no batch is left with too few to repay its unpacking.
void add_batches(std::vector<Batch>& batches, int64_t matrix, int64_t first, int64_t count) {
  for (int64_t left = divide_up(count, kBatchTokens); left > 0; --left) {
    const int64_t tokens = divide_up(count, left);
    batches.push_back({matrix, first, static_cast<int>(tokens)});
    first += tokens;
    count -= tokens;
  }
}

// Both `linear` and `experts`. Entry i makes row `order[i]` of the output from row `order[i] / fan_out` of the input.
struct Product {
  const Machine& machine;
  const Weights& weights;
  const Operands& operands;
  const int64_t* order;  // null for 0, 1, 2...
  int64_t fan_out;
  const float* bias;

  void run(std::span<const Batch> batches) const {
    while (!batches.empty()) {
      size_t count = 1;
      while (count < batches.size() && (batches[count].first - batches[0].first) * weights.columns < kRoundValues)
        ++count;
      run_round(batches.first(count));
      batches = batches.subspan(count);
    }
  }

 private:
  const Kernels& kernels() const { return machine.set.formats[weights.format.index]; }
  int64_t output_row(int64_t entry) const { return order ? order[entry] : entry; }

  // Calls `body(input row, batch, token within the batch)` for each entry.
  template <class Body>
  void for_each_input(std::span<const Batch> batches, int64_t entries, Body body) const {
    machine.threads.limited(entries * weights.columns, kValuesPerThread).run(entries, [&](int64_t i, int) {
      const int64_t entry = batches[0].first + i;
      const Batch& batch = *std::partition_point(batches.begin(), batches.end(),
                                                 [=](const Batch& b) { return b.first + b.tokens <= entry; });
      const int64_t start = output_row(entry) / fan_out * weights.columns;
      body(static_cast<const char*>(operands.x) + start * item_size(operands.dtype), batch, entry - batch.first);
    });
  }

  void run_round(std::span<const Batch> batches) const {
    const int64_t first = batches.front().first, entries = batches.back().first + batches.back().tokens - first;
    if (operands.fast) {
      const int64_t strips = divide_up(weights.columns, kStripSize);
      const Scratch<Strip> rounded(entries * strips);
      const auto x = [&](const Batch& batch) { return rounded.data() + (batch.first - first) * strips; };
      for_each_input(batches, entries, [&](const void* row, const Batch& batch, int64_t token) {
        kernels().quantize(row, operands.dtype, weights.columns, x(batch) + token, batch.tokens);
      });
      multiply(batches, entries, kernels().multiply, x);
    } else {
      const Scratch<float> widened(entries * weights.columns);
      const auto x = [&](const Batch& batch) { return widened.data() + (batch.first - first) * weights.columns; };
      for_each_input(batches, entries, [&](const void* row, const Batch& batch, int64_t token) {
        machine.set.to_floats(row, operands.dtype, weights.columns, x(batch) + token * weights.columns);
      });
      multiply(batches, entries, kernels().multiply_exact, x);
    }
  }

  template <class Kernel, class Activations>
  void multiply(std::span<const Batch> batches, int64_t entries, Kernel kernel, Activations x) const {
    int most_tokens = 0;
    for (const Batch& batch : batches) most_tokens = std::max(most_tokens, batch.tokens);
    const int tile_rows = operands.fast && most_tokens > kFewTokens ? kTileRows : kFewTokenRows;
    const int64_t tiles_per_batch = divide_up(weights.rows, tile_rows);
    const Tiles tiles(weights, tile_rows);
    const Threads threads = machine.threads.limited(entries * weights.rows * weights.columns, kProductsPerThread);
    const Scratch<float> all_sums(int64_t{threads.count} * most_tokens * kTileRows);

    threads.run(std::ssize(batches) * tiles_per_batch, [&](int64_t task, int worker) {
      const Batch& batch = batches[task / tiles_per_batch];
      const int64_t row = task % tiles_per_batch * tile_rows;
      const int rows = static_cast<int>(std::min<int64_t>(tile_rows, weights.rows - row));
      float* sums = all_sums.data() + int64_t{worker} * most_tokens * kTileRows;
      kernel(tiles.at(batch.matrix * weights.rows + row, rows), x(batch), batch.tokens, sums);
      for (int token = 0; token < batch.tokens; ++token) {
        const int64_t start = output_row(batch.first + token) * weights.rows + row;
        machine.set.from_floats(sums + token * kTileRows, bias ? bias + row : nullptr, rows, operands.dtype,
                                static_cast<char*>(operands.out) + start * item_size(operands.dtype));
      }
    });
  }
};

}  // namespace

void dequantize(const Machine& machine, const Weights& weights, Dtype dtype, void* out) {
  decode_rows(machine, weights, weights.rows, [](int64_t i) { return i; }, dtype, out);
}

void encode(const Machine& machine, const BlockFormat& format, const float* values, int64_t rows, int64_t columns,
            const float* importance, uint8_t* blocks) {
  const int64_t size = format.geometry.block_size, bytes = format.geometry.block_bytes, count = rows * columns / size;
  const auto shares =
      importance ? importance_shares(importance, columns, format.geometry.block_size) : std::vector<float>();
  // The last few blocks go through a padded copy.
  const int64_t whole = count / kDenseBlocks * kDenseBlocks;
  std::vector<float> last_values(values + whole * size, values + count * size);
  last_values.resize(kDenseBlocks * size);
  std::vector<uint8_t> last_blocks(kDenseBlocks * bytes);
  const Kernels& kernels = machine.set.formats[format.index];
  machine.threads.limited(count * size, kEncodedPerThread).run(divide_up(count, kDenseBlocks), [&](int64_t task, int) {
    const int64_t first = task * kDenseBlocks;
    kernels.encode({first < whole ? values + first * size : last_values.data(),
                    importance ? &shares[first * size % columns] : nullptr,
                    first < whole ? blocks + first * bytes : last_blocks.data(), &format.codebook});
  });
  std::copy_n(last_blocks.data(), (count - whole) * bytes, blocks + whole * bytes);
}

void gather(const Machine& machine, const Weights& weights, std::span<const int64_t> ids, Dtype dtype, void* out) {
  check_ids(ids, weights.rows);
  decode_rows(machine, weights, std::ssize(ids), [=](int64_t i) { return ids[i]; }, dtype, out);
}

void linear(const Machine& machine, const Weights& weights, const Operands& operands, const void* bias) {
  std::vector<float> float_bias(bias ? weights.rows + kTileRows : 0);  // padded to whole vectors
  if (bias) machine.set.to_floats(bias, operands.dtype, weights.rows, float_bias.data());
  std::vector<Batch> batches;
  add_batches(batches, 0, 0, operands.tokens);
  Product{machine, weights, operands, nullptr, 1, bias ? float_bias.data() : nullptr}.run(batches);
}

void experts(const Machine& machine, const Weights& weights, const Operands& operands, std::span<const int64_t> ids) {
  check_ids(ids, weights.count);
  std::vector<int64_t> order(ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [=](int64_t a, int64_t b) { return ids[a] != ids[b] ? ids[a] < ids[b] : a < b; });
  std::vector<Batch> batches;
  for (int64_t first = 0, end = 0; first < std::ssize(order); first = end) {
    while (end < std::ssize(order) && ids[order[end]] == ids[order[first]]) ++end;
    add_batches(batches, ids[order[first]], first, end - first);
  }
  Product{machine, weights, operands, order.data(), std::ssize(ids) / operands.tokens, nullptr}.run(batches);
}

}  // namespace tg
