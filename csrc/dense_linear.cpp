#include "layers.h"

namespace tg {

void dense_linear(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& weights, const Tensor& bias,
                  const Tensor& ids) {
  // A task has up to kRun rows in each of kDotRows parts of the matrix, each read by its own load instruction.
  constexpr int64_t kRun = 16, kShortRun = 4, kTasksPerThread = 4;
  const int64_t slots = out.shape[2], rows = out.width(), inputs = x.shape[2], columns = x.width();
  const int64_t matrices = weights.shape[1];
  require(out.as_rows().rows() == slots && x.as_rows().rows() == inputs && slots % inputs == 0 &&
              weights.as_rows().shape == Shape{1, matrices, rows, columns},
          "the tensors of a matmul do not fit together");
  require(!ids || (ids.dtype == Dtype::kInt64 && ids.is_contiguous() && ids.rows() * ids.width() == slots),
          "each output needs an expert");
  const Tensor added = bias.as_rows({1, 1, 1, rows});
  const auto* chosen = reinterpret_cast<const int64_t*>(ids.data);
  for (int64_t slot = 0; chosen && slot < slots; ++slot) {
    if (chosen[slot] < 0 || chosen[slot] >= matrices) throw std::out_of_range("an expert is out of range");
  }

  // Longer runs cost less to start and to store, but every thread needs several tasks.
  int64_t run = kRun;
  while (run > kShortRun && rows < kTasksPerThread * machine.threads.count * kDotRows * run) run /= 2;
  run = std::clamp<int64_t>(divide_up(rows, kDotRows), 1, run);
  const int64_t tiles = divide_up(rows, kDotRows * run);
  // Slots with matrices of their own share no rows, and each reads its matrix from start to end.
  const int64_t together = tiles == 1 || (chosen && slots <= matrices) ? 1 : slots, apart = tiles * run;
  const LayerKernels& kernels = *machine.set.layers;
  // Tokens that share one matrix go in groups, which convert each weight once.
  const int64_t grouped = chosen || slots != inputs || tiles == 1 ? 0 : slots / kDotTokens * kDotTokens;
  const Scratch<float> wide(grouped * columns);
  const auto as_row = [](float* values) { return Row{reinterpret_cast<char*>(values), Dtype::kFloat32}; };
  for (int64_t slot = 0; slot < grouped; ++slot)
    kernels.copy(as_row(wide.data() + slot * columns), x.row(0, 0, slot), columns);

  const auto multiply = [&](int64_t slot, int tokens, int64_t first) {
    float sums[kDotTokens * kDotRows][kRun];
    char* const matrix = weights.row(0, chosen ? chosen[slot] : 0, 0).data;
    const Row input = x.row(0, 0, slot / (slots / inputs));
    for (int64_t i = 0; i < run; ++i) {
      char* starts[kDotRows];
      for (int part = 0; part < kDotRows; ++part)
        starts[part] = matrix + std::min(first + part * apart + i, rows - 1) * weights.strides[2];
      float dots[kDotTokens * kDotRows];
      tokens == 1 ? kernels.dot_rows(dots, input, starts, weights.dtype, columns)
                  : kernels.dot_tokens(dots, wide.data() + slot * columns, starts, weights.dtype, columns);
      for (int dot = 0; dot < tokens * kDotRows; ++dot) sums[dot][i] = dots[dot];
    }
    for (int token = 0; token < tokens; ++token) {
      for (int64_t part = 0, row = first; part < kDotRows && row < rows; ++part, row += apart) {
        const Row target = out.row(0, 0, slot + token, row), result = as_row(sums[token * kDotRows + part]);
        const int64_t count = std::min(run, rows - row);
        added ? kernels.add(target, result, added.row(0, 0, 0, row), count) : kernels.copy(target, result, count);
      }
    }
  };
  machine.threads.limited(slots * rows * columns, kValuesPerThread)
      .run(tiles * slots / together, [&](int64_t task, int) {
        for (int64_t slot = task / tiles * together, end = slot + together; slot < end;) {
          const int tokens = slot < grouped ? kDotTokens : 1;
          multiply(slot, tokens, task % tiles * run);
          slot += tokens;
        }
      });
}

}  // namespace tg
