// The thin matmuls of LoRA. A token gets the same bits whichever others come with it.
#include <stdexcept>
#include <vector>

#include "layers.h"

namespace tg {
namespace {

constexpr int64_t kTokens = 64;  // in a task

float* floats(const Tensor& tensor) { return reinterpret_cast<float*>(tensor.data); }

// Checks the tensors of `out = x @ weights.T`, and chooses its threads. One token's matrix is worth two.
Threads threads_for(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& weights) {
  for (const Tensor& each : {out, x, weights})
    require(each.dtype == Dtype::kFloat32 && each.is_contiguous(), "a low-rank update takes contiguous float32");
  require(out.rows() == x.rows() && weights.rows() == out.width() && weights.width() == x.width(),
          "the tensors of a low-rank update do not fit together");
  return machine.threads.limited(x.rows() * weights.rows() * weights.width(), kValuesPerThread / 4);
}

}  // namespace

void shrink_rank(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& a, float scale) {
  constexpr int64_t kColumns = 512;  // in a task, whose part of `a` then stays in the L1 cache
  const Threads threads = threads_for(machine, out, x, a);
  const int64_t tokens = x.rows(), columns = x.width(), rank = a.rows(), size = tokens * rank;
  const int64_t runs = divide_up(columns, kColumns), tiles = divide_up(rank, kDotRows);
  const Scratch<float> sums(runs * size);
  threads.run(divide_up(tokens, kTokens) * tiles * runs, [&](int64_t task, int) {
    const int64_t run = task % runs, start = run * kColumns, row = task / runs % tiles * kDotRows;
    const int64_t first = task / runs / tiles * kTokens;
    char* rows[kDotRows];
    for (int64_t i = 0; i < kDotRows; ++i)
      rows[i] = reinterpret_cast<char*>(floats(a) + std::min(row + i, rank - 1) * columns + start);
    for (int64_t token = first; token < std::min(first + kTokens, tokens); ++token) {
      const Row input{reinterpret_cast<char*>(floats(x) + token * columns + start), Dtype::kFloat32};
      float dots[kDotRows];
      machine.set.layers->dot_rows(dots, input, rows, Dtype::kFloat32, std::min(kColumns, columns - start));
      std::copy_n(dots, std::min<int64_t>(kDotRows, rank - row), sums.data() + run * size + token * rank + row);
    }
  });
  float *total = floats(out), *parts = sums.data();
  std::fill_n(total, size, 0.0f);
  for (int64_t run = 0; run < runs; ++run) {
    for (int64_t i = 0; i < size; ++i) total[i] += parts[run * size + i] * scale;
  }
}

void expand_rank(const Machine& machine, const Tensor& out, const Tensor& inner, const Tensor& b) {
  const Threads threads = threads_for(machine, out, inner, b);
  const int64_t tokens = out.rows(), rows = out.width(), rank = b.width(), tiles = divide_up(rows, kLowRankWidth);
  require(rows % kWidestVector == 0, "a low-rank update needs whole vectors");
  threads.run(divide_up(tokens, kTokens) * tiles, [&](int64_t task, int) {
    const int64_t first = task / tiles * kTokens, row = task % tiles * kLowRankWidth;
    machine.set.layers->expand_rank({.tokens = std::min(kTokens, tokens - first),
                                     .rows = std::min(kLowRankWidth, rows - row),
                                     .rank = rank,
                                     .inner = floats(inner) + first * rank,
                                     .matrix = floats(b) + row * rank,
                                     .out = floats(out) + first * rows + row,
                                     .out_stride = rows});
  });
}

void sum_outer_products(const Machine& machine, const Tensor& out, const Tensor& inner, const Tensor& x) {
  const Threads threads = threads_for(machine, inner, x, out);
  const int64_t columns = x.width();
  require(columns % kWidestVector == 0, "a low-rank update needs whole vectors");
  const int64_t width = std::min(kLowRankWidth, round_up(divide_up(columns, threads.count), kWidestVector));
  threads.run(divide_up(columns, width), [&](int64_t task, int) {
    machine.set.layers->sum_outer_products({.tokens = x.rows(),
                                            .columns = std::min(width, columns - task * width),
                                            .rank = out.rows(),
                                            .inner = floats(inner),
                                            .x = floats(x) + task * width,
                                            .out = floats(out) + task * width,
                                            .stride = columns});
  });
}

void strided_experts(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& stack,
                     std::span<const int64_t> ids) {
  constexpr int64_t kRows = 16;  // in a task
  const int64_t slots = std::ssize(ids), padded = round_up(slots, kStridedSlots);
  const int64_t rows = stack.shape[2], columns = stack.width();
  require(is_dense_float32(out, {1, 1, slots, rows}) && is_dense_float32(x, {1, 1, slots, columns}) &&
              stack.dtype == Dtype::kFloat32 && stack.shape[0] == 1,
          "the tensors of a matmul do not fit together");
  for (const int64_t id : ids) {
    if (id < 0 || id >= stack.shape[1]) throw std::out_of_range("an expert is out of range");
  }
  const Threads threads = machine.threads.limited(slots * rows * columns, kValuesPerThread);
  if (stack.strides[2] == sizeof(float)) {
    return threads.run(slots, [&](int64_t slot, int) {
      machine.set.layers->sum_columns(floats(out) + slot * rows, stack.row(0, ids[slot], 0), stack.strides[3],
                                      floats(x) + slot * columns, rows, columns);
    });
  }

  const int64_t skew = reinterpret_cast<uintptr_t>(stack.data) % kCacheLine;
  std::vector<int64_t> starts, lines;  // in bytes: where each slot's matrix starts, and the cache lines of those
  for (const int64_t id : ids) {
    starts.push_back(id * stack.strides[1]);
    lines.push_back((starts.back() + skew) / kCacheLine * kCacheLine - skew);
  }
  std::sort(lines.begin(), lines.end());
  lines.erase(std::unique(lines.begin(), lines.end()), lines.end());
  starts.resize(padded);
  std::vector<float> inputs(padded * columns);
  for (int64_t slot = 0; slot < slots; ++slot) {
    float* run = &inputs[slot / kStridedSlots * kStridedSlots * columns + slot % kStridedSlots];
    for (int64_t column = 0; column < columns; ++column)
      run[column * kStridedSlots] = floats(x)[slot * columns + column];
  }

  const Scratch<float> scratch(threads.count * kRows * padded);
  threads.run(divide_up(rows, kRows), [&](int64_t task, int worker) {
    const int64_t first = task * kRows, count = std::min(kRows, rows - first);
    float* sums = scratch.data() + worker * kRows * padded;
    for (int64_t row = 0; row < count; ++row) {
      machine.set.layers->dot_strided({.row = stack.row(0, 0, first + row).data,
                                       .stride = stack.strides[3],
                                       .ahead = 2 * stack.strides[2],
                                       .starts = starts.data(),
                                       .lines = lines.data(),
                                       .slots = padded,
                                       .line_count = std::ssize(lines),
                                       .columns = columns,
                                       .x = inputs.data(),
                                       .out = sums + row * padded});
    }
    for (int64_t slot = 0; slot < slots; ++slot) {
      for (int64_t row = 0; row < count; ++row) floats(out)[slot * rows + first + row] = sums[row * padded + slot];
    }
  });
}

}  // namespace tg
