// Reads an attention's mask.
#pragma once

#include <cmath>
#include <cstring>
#include <vector>

#include "layers.h"

namespace tg {

// The keys that each query sees. Nearly every mask leaves one unbroken run of them, and then no kernel has to read it.
class Visibility {
 public:
  Visibility(const Machine& machine, const Attention& p)
      : shape_{p.mask.shape[0], p.mask.shape[1], p.queries.shape[2], p.keys.shape[2]},
        runs_(shape_[0] * shape_[1] * shape_[2]),
        biases_(p.mask ? runs_.size() : 0) {
    const int64_t keys = shape_[3];
    const Tensor mask = p.mask.broadcast_to(shape_);
    machine.threads.limited(p.mask ? std::ssize(runs_) * keys : 0, 8 * kValuesPerThread)
        .run(std::ssize(runs_), [&](int64_t n, int) {
          const int64_t query = n % shape_[2], end = p.causal ? std::min(query + 1, keys) : keys;
          const Row row = mask.row(n / (shape_[1] * shape_[2]), n / shape_[2] % shape_[1], query);
          runs_[n] = !mask                       ? Visible{0, end, nullptr}
                     : row.dtype == Dtype::kByte ? read_flags(row.data, end, biases_[n])
                                                 : read_biases(machine, row, end, biases_[n]);
        });
    if (out_of_memory_) throw std::bad_alloc();
  }

  const Visible& of(int64_t item, int64_t head, int64_t query) const {
    return runs_[(item % shape_[0] * shape_[1] + head % shape_[1]) * shape_[2] + query];
  }

 private:
  using Biases = std::unique_ptr<float[]>;

  // Tasks must not throw.
  bool allocate(Biases& biases) {
    biases.reset(new (std::nothrow) float[shape_[3]]());
    if (!biases) out_of_memory_ = true;
    return biases != nullptr;
  }

  Visible read_flags(const char* flags, int64_t end, Biases& biases) {
    const auto find = [&](int64_t from, int flag) -> int64_t {
      const void* found = std::memchr(flags + from, flag, end - from);
      return found ? static_cast<const char*>(found) - flags : end;
    };
    const int64_t first = find(0, 1), gap = find(first, 0);
    if (find(gap, 1) == end || !allocate(biases)) return {first, gap, nullptr};
    while (!flags[end - 1]) --end;
    for (int64_t key = 0; key < end; ++key) biases[key] = flags[key] ? 0 : -INFINITY;
    return {first, end, biases.get()};
  }

  // transformers hides a key with the dtype's lowest value.
  Visible read_biases(const Machine& machine, Row row, int64_t end, Biases& biases) {
    if (!allocate(biases)) return {0, 0, nullptr};
    machine.set.to_floats(row.data, row.dtype, end, biases.get());
    const float hidden = row.dtype == Dtype::kFloat16 ? -65504 : kLowestScore;
    int64_t first = 0, biased = 0;
    while (first < end && biases[first] <= hidden) ++first;
    while (end > first && biases[end - 1] <= hidden) --end;
    for (int64_t key = first; key < end; ++key) biased += biases[key] != 0;
    if (!biased) biases.reset();
    return {first, end, biases.get()};
  }

  Shape shape_;
  std::vector<Visible> runs_;
  std::vector<Biases> biases_;
  std::atomic<bool> out_of_memory_ = false;
};

}  // namespace tg
