#include "matmul.h"

#include <cstring>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "instruction_sets.h"

namespace tg {
namespace {

constexpr int kShortTileRows = 16;                          // so that even a small matrix has work for every thread
constexpr int kTileWeights = 1 << 17, kTilesPerThread = 8;  // for a few tokens: at most, and at least
constexpr int kBatchTokens = 258;                           // tokens that pass over one unpacking of the weights
constexpr int kTokensAhead = 8;                             // whose outputs are fetched while earlier ones are written
constexpr int64_t kRoundValues = 1 << 24;  // activations prepared at a time, which bounds the scratch memory

void prefetch_for_writing([[maybe_unused]] const char* address) {
#if defined(__GNUC__) && defined(__x86_64__)
  __asm__ volatile("prefetchw %0" : : "m"(*address));  // Processors that lack it do nothing.
#elif defined(__GNUC__)
  __builtin_prefetch(address, 1);
#endif
}

void check_ids(std::span<const int64_t> ids, int64_t count) {
  if (ids.empty()) return;
  const auto [lowest, highest] = std::minmax_element(ids.begin(), ids.end());
  for (const int64_t id : {*lowest, *highest}) {  // as the other back ends name them
    if (id < 0 || id >= count) {
      throw std::out_of_range("index " + std::to_string(id) + " is out of range for a packed weight of length " +
                              std::to_string(count));
    }
  }
}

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

  // How many rows lie in the weights' own memory, however they are cut.
  int64_t safe_rows() const { return safe_rows_; }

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
    kernels.dequantize(tiles.at(row_of(i), 1), dtype, static_cast<char*>(out) + i * weights.columns * size_of(dtype));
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
struct Matmul {
  const Machine& machine;
  std::span<const Projection> projections;
  const Activations& input;
  const int64_t* order;  // null for 0, 1, 2...
  int64_t fan_out;

  void run(std::span<const Batch> batches) const {
    while (!batches.empty()) {
      size_t count = 1;
      while (count < batches.size() && (batches[count].first - batches[0].first) * columns() < kRoundValues) ++count;
      run_round(batches.first(count));
      batches = batches.subspan(count);
    }
  }

 private:
  // A projection's share of one round.
  struct Part {
    const Projection& projection;
    const Kernels& kernels;
    int tile_rows;
    Tiles tiles;
    int64_t first_task, tiles_per_batch;
    const char* x;  // the round's activations, as the kernel takes them
  };

  int64_t columns() const { return projections[0].weights.columns; }
  int64_t output_row(int64_t entry) const { return order ? order[entry] : entry; }
  int64_t bytes_per_entry() const {
    return input.fast ? divide_up(columns(), kStripSize) * sizeof(Strip) : columns() * sizeof(float);
  }

  // Rounds each entry's input to int8, or widens it to float32.
  Scratch<char> prepare(std::span<const Batch> batches, int64_t entries, const Kernels& kernels) const {
    Scratch<char> prepared(entries * bytes_per_entry());
    machine.threads.limited(entries * columns(), kValuesPerThread).run(entries, [&](int64_t i, int) {
      const int64_t entry = batches[0].first + i;
      const Batch& batch = *std::partition_point(batches.begin(), batches.end(),
                                                 [=](const Batch& b) { return b.first + b.tokens <= entry; });
      const char* row =
          static_cast<const char*>(input.x) + output_row(entry) / fan_out * columns() * size_of(input.dtype);
      if (input.fast) {
        auto* strips = reinterpret_cast<Strip*>(prepared.data() + (batch.first - batches[0].first) * bytes_per_entry());
        kernels.quantize(row, input.dtype, columns(), strips + (entry - batch.first), batch.tokens);
      } else {
        machine.set.to_floats(row, input.dtype, columns(), reinterpret_cast<float*>(prepared.data()) + i * columns());
      }
    });
    return prepared;
  }

  int choose_tile_rows(const Weights& weights, int64_t batches, int most_tokens) const {
    if (!input.fast) return kShortTileRows;
    if (most_tokens > machine.set.few_tokens) return kTileRows;
    // Taller tiles spread the cost of starting one, but the threads end up to a tile apart.
    int rows = kTileRows;
    while (rows > kShortTileRows && (rows * weights.columns > kTileWeights ||
                                     batches * weights.rows < kTilesPerThread * machine.threads.count * rows)) {
      rows /= 2;
    }
    return rows;
  }

  void run_round(std::span<const Batch> batches) const {
    const int64_t first = batches.front().first, entries = batches.back().first + batches.back().tokens - first;
    int most_tokens = 0;
    for (const Batch& batch : batches) most_tokens = std::max(most_tokens, batch.tokens);

    std::vector<Scratch<char>> prepared;
    std::vector<Part> parts;
    parts.reserve(projections.size());
    int64_t tasks = 0, rows = 0;
    for (const Projection& projection : projections) {
      const Kernels& kernels = machine.set.formats[projection.weights.format.index];
      const auto alike = std::find_if(parts.begin(), parts.end(), [&](const Part& part) {
        return !input.fast || part.kernels.quantize == kernels.quantize;
      });
      const char* x =
          alike != parts.end() ? alike->x : prepared.emplace_back(prepare(batches, entries, kernels)).data();
      const int tile_rows = choose_tile_rows(projection.weights, std::ssize(batches), most_tokens);
      const int64_t tiles = divide_up(projection.weights.rows, tile_rows);
      parts.push_back({projection, kernels, tile_rows, Tiles(projection.weights, tile_rows), tasks, tiles, x});
      tasks += std::ssize(batches) * tiles, rows += projection.weights.rows;
    }

    const Threads threads = machine.threads.limited(entries * rows * columns(), kProductsPerThread);
    const Scratch<float> sums(int64_t{threads.count} * most_tokens * kTileRows);
    threads.run(tasks, [&](int64_t task, int worker) {
      const Part* part = &parts.back();
      while (part->first_task > task) --part;
      const Batch& batch = batches[(task - part->first_task) / part->tiles_per_batch];
      const int64_t row = (task - part->first_task) % part->tiles_per_batch * part->tile_rows;
      const char* x = part->x + (batch.first - first) * bytes_per_entry();
      float* own_sums = sums.data() + int64_t{worker} * most_tokens * kTileRows;
      if (input.fast && batch.tokens == 1) return multiply_streams(*part, batch, row, x, own_sums);
      multiply_tile(*part, batch, row, x, own_sums);
    });
  }

  // For one token, a task takes its rows from each stream's part of the matrix, and the next task goes on in each.
  void multiply_streams(const Part& part, const Batch& batch, int64_t row, const char* x, float* sums) const {
    const int64_t all = part.projection.weights.rows, start = batch.matrix * all;
    const int64_t divided = std::min(all, part.tiles.safe_rows() - start) / part.tile_rows * part.tile_rows;
    const int count = row < divided ? stream_count() : 1;  // The rows that are left over make plain tiles.
    const int64_t first = row / count, apart = divided / count;
    const int rows = static_cast<int>(std::min<int64_t>(part.tile_rows, all - row)) / count;
    const Tile tile = part.tiles.at(start + first, rows);
    for (int stream = 0; stream < count; ++stream) claim_output(part, batch, 0, first + stream * apart, rows);
    part.kernels.multiply_one({tile, count, apart * tile.row_bytes}, reinterpret_cast<const Strip*>(x), sums);
    for (int stream = 0; stream < count; ++stream)
      write(part, batch, first + stream * apart, rows, sums + stream * rows);
  }

  void multiply_tile(const Part& part, const Batch& batch, int64_t row, const char* x, float* sums) const {
    const Weights& weights = part.projection.weights;
    const int rows = static_cast<int>(std::min<int64_t>(part.tile_rows, weights.rows - row));
    const Tile tile = part.tiles.at(batch.matrix * weights.rows + row, rows);
    for (int token = 0; token < std::min(batch.tokens, kTokensAhead); ++token)
      claim_output(part, batch, token, row, rows);
    if (input.fast) {
      const int64_t item = size_of(input.dtype);
      const int64_t bytes = order ? 0 : rows * item;  // An expert's tokens do not lie evenly apart.
      const Destination destination{output_at(part, batch, 0, row), bytes, weights.rows * item};
      part.kernels.multiply(tile, reinterpret_cast<const Strip*>(x), batch.tokens, sums, destination);
    } else {
      part.kernels.multiply_exact(tile, reinterpret_cast<const float*>(x), batch.tokens, sums);
    }
    write(part, batch, row, rows, sums);
  }

  // Adds the bias to the sums of these rows, and rounds them to the output.
  void write(const Part& part, const Batch& batch, int64_t row, int rows, const float* sums) const {
    const void* bias = part.projection.bias;
    float float_bias[kTileRows];
    if (bias)
      machine.set.to_floats(static_cast<const char*>(bias) + row * size_of(input.dtype), input.dtype, rows, float_bias);
    for (int token = 0; token < batch.tokens; ++token) {
      if (token + kTokensAhead < batch.tokens) claim_output(part, batch, token + kTokensAhead, row, rows);
      machine.set.from_floats(sums + token * kTileRows, bias ? float_bias : nullptr, rows, input.dtype,
                              output_at(part, batch, token, row));
    }
  }

  char* output_at(const Part& part, const Batch& batch, int token, int64_t row) const {
    const int64_t start = output_row(batch.first + token) * part.projection.weights.rows + row;
    return static_cast<char*>(part.projection.out) + start * size_of(input.dtype);
  }

  // Each token's piece of the output is too short for the processor to fetch it ahead.
  void claim_output(const Part& part, const Batch& batch, int token, int64_t row, int rows) const {
    const char* start = output_at(part, batch, token, row);
    for (int64_t line = 0; line < rows * size_of(input.dtype); line += kCacheLine) prefetch_for_writing(start + line);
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
  const Encoder encoder = machine.set.encoders[format.index];
  machine.threads.limited(count * size, kEncodedPerThread).run(divide_up(count, kDenseBlocks), [&](int64_t task, int) {
    const int64_t first = task * kDenseBlocks;
    encoder({first < whole ? values + first * size : last_values.data(),
             importance ? &shares[first * size % columns] : nullptr,
             first < whole ? blocks + first * bytes : last_blocks.data(), &format.codebook});
  });
  std::copy_n(last_blocks.data(), (count - whole) * bytes, blocks + whole * bytes);
}

void gather(const Machine& machine, const Weights& weights, std::span<const int64_t> ids, Dtype dtype, void* out) {
  check_ids(ids, weights.rows);
  decode_rows(machine, weights, std::ssize(ids), [=](int64_t i) { return ids[i]; }, dtype, out);
}

void linear(const Machine& machine, std::span<const Projection> projections, const Activations& input) {
  std::vector<Batch> batches;
  add_batches(batches, 0, 0, input.tokens);
  Matmul{machine, projections, input, nullptr, 1}.run(batches);
}

void linear_backward(const Machine& machine, const Weights& weights, const Activations& grad, void* out) {
  constexpr int64_t kSums = kBackwardTokens / kBackwardRun * kBackwardStride;
  const Tiles tiles(weights, kTileRows);
  const Kernels& kernels = machine.set.formats[weights.format.index];
  const Threads threads = machine.threads.limited(grad.tokens * weights.rows * weights.columns, kProductsPerThread);
  const int64_t strips = divide_up(weights.columns, kStripSize), item = size_of(grad.dtype);
  // Smaller batches unpack the weights more often, so they are used only to give every thread work.
  const int64_t share = round_up(divide_up(grad.tokens * strips, threads.count), kBackwardTokens / 4);
  const int64_t batch = std::min<int64_t>(share, kBackwardTokens);
  const Scratch<float> scratch(threads.count * kSums);

  threads.run(divide_up(grad.tokens, batch) * strips, [&](int64_t task, int worker) {
    const int64_t first = task / strips * batch, strip = task % strips;
    const auto tokens = static_cast<int>(std::min(batch, grad.tokens - first));
    float* sums = scratch.data() + worker * kSums;
    std::fill_n(sums, kSums, 0.0f);
    for (int64_t row = 0; row < weights.rows; row += kTileRows) {
      const Tile tile = tiles.at(row, static_cast<int>(std::min<int64_t>(kTileRows, weights.rows - row)));
      const char* values = static_cast<const char*>(grad.x) + (first * weights.rows + row) * item;
      kernels.multiply_backward(tile, strip, {values, grad.dtype, tokens, weights.rows * item}, sums);
    }
    const int64_t columns = std::min<int64_t>(kStripSize, weights.columns - strip * kStripSize);
    for (int token = 0; token < tokens; ++token) {
      float values[kStripSize];
      const float* own = sums + token / kBackwardRun * kBackwardStride + token % kBackwardRun;
      for (int column = 0; column < kStripSize; ++column) values[column] = own[column * kBackwardRun];
      const int64_t start = (first + token) * weights.columns + strip * kStripSize;
      machine.set.from_floats(values, nullptr, columns, grad.dtype, static_cast<char*>(out) + start * item);
    }
  });
}

void experts(const Machine& machine, const Projection& stack, const Activations& input, std::span<const int64_t> ids) {
  check_ids(ids, stack.weights.count);
  std::vector<int64_t> order(ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [=](int64_t a, int64_t b) { return ids[a] != ids[b] ? ids[a] < ids[b] : a < b; });
  std::vector<Batch> batches;
  for (int64_t first = 0, end = 0; first < std::ssize(order); first = end) {
    while (end < std::ssize(order) && ids[order[end]] == ids[order[first]]) ++end;
    add_batches(batches, ids[order[first]], first, end - first);
  }
  Matmul{machine, {&stack, 1}, input, order.data(), std::ssize(ids) / input.tokens}.run(batches);
}

}  // namespace tg
