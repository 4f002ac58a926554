#include "layers.h"

namespace tg {

void dense_linear(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& weights, const Tensor& bias,
                  const Tensor& ids) {
  constexpr int64_t kTaskRows = 2 * kDotRows;  // They stay in the cache while each token passes over them.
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

  // Slots with matrices of their own share no rows, and each reads its matrix from start to end.
  const int64_t tiles = divide_up(rows, kTaskRows), together = chosen && slots <= matrices ? 1 : slots;
  const LayerKernels& kernels = *machine.set.layers;
  machine.threads.limited(slots * rows * columns, kValuesPerThread)
      .run(tiles * slots / together, [&](int64_t task, int) {
        const int64_t first = task % tiles * kTaskRows, count = std::min(kTaskRows, rows - first);
        for (int64_t slot = task / tiles * together, end = slot + together; slot < end; ++slot) {
          char* starts[kTaskRows];
          for (int64_t i = 0; i < kTaskRows; ++i)
            starts[i] = weights.row(0, chosen ? chosen[slot] : 0, first + std::min(i, count - 1)).data;
          float sums[kTaskRows];
          for (int64_t i = 0; i < count; i += kDotRows)
            kernels.dot_rows(sums + i, x.row(0, 0, slot / (slots / inputs)), starts + i, weights.dtype, columns);
          const Row target = out.row(0, 0, slot, first), result{reinterpret_cast<char*>(sums), Dtype::kFloat32};
          added ? kernels.add(target, result, added.row(0, 0, 0, first), count) : kernels.copy(target, result, count);
        }
      });
}

}  // namespace tg
