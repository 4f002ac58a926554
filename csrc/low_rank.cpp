#include "layers.h"

namespace tg {

void add_low_rank(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& a, const Tensor& b,
                  float scale) {
  constexpr int64_t kColumns = 512, kRows = 256;  // in a task. Even one token's small matrices are read by two threads.
  const int64_t tokens = x.rows(), columns = x.width(), rank = a.rows(), rows = out.width();
  for (const Tensor& each : {out, x, a, b})
    require(each.dtype == Dtype::kFloat32 && each.is_contiguous(), "a low-rank update takes contiguous float32");
  require(out.rows() == tokens && a.width() == columns && b.rows() == rows && b.width() == rank,
          "the tensors of a low-rank update do not fit together");
  require(rank % 4 == 0 && rows % kWidestVector == 0, "a low-rank update needs whole vectors");
  const auto floats = [](const Tensor& tensor) { return reinterpret_cast<float*>(tensor.data); };
  const auto share = [&](int64_t weights) { return machine.threads.limited(tokens * weights, kValuesPerThread / 4); };
  const LayerKernels& kernels = *machine.set.layers;

  const int64_t runs = divide_up(columns, kColumns), tiles = divide_up(rank, kDotRows), size = tokens * rank;
  const Scratch<float> partial(runs * size), inner(size);
  share(rank * columns).run(runs * tiles, [&](int64_t task, int) {
    const int64_t run = task % runs, first = task / runs * kDotRows, start = run * kColumns;
    char* starts[kDotRows];
    for (int64_t i = 0; i < kDotRows; ++i)
      starts[i] = reinterpret_cast<char*>(floats(a) + std::min(first + i, rank - 1) * columns + start);
    for (int64_t token = 0; token < tokens; ++token) {
      float dots[kDotRows];
      const Row input{reinterpret_cast<char*>(floats(x) + token * columns + start), Dtype::kFloat32};
      kernels.dot_rows(dots, input, starts, Dtype::kFloat32, std::min(kColumns, columns - start));
      std::copy_n(dots, std::min<int64_t>(kDotRows, rank - first), partial.data() + run * size + token * rank + first);
    }
  });
  for (int64_t i = 0; i < size; ++i) {
    float sum = 0;
    for (int64_t run = 0; run < runs; ++run) sum += partial.data()[run * size + i];
    inner.data()[i] = sum * scale;
  }

  share(rows * rank).run(divide_up(rows, kRows), [&](int64_t task, int) {
    const int64_t first = task * kRows;
    kernels.add_low_rank({.tokens = tokens,
                          .rows = std::min(kRows, rows - first),
                          .rank = rank,
                          .inner = inner.data(),
                          .matrix = floats(b) + first * rank,
                          .out = floats(out) + first,
                          .out_stride = rows});
  });
}

}  // namespace tg
