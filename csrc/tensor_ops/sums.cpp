// Sums and maxima along a dimension.
#include <cmath>

#include "tensor_ops/runs.h"

namespace tg {
namespace {

void weighted_sum(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& factors) {
  const Threads threads = machine.threads.limited(x.rows() * x.width(), kValuesPerThread);
  for_each_chunk(
      threads, out.shape,
      [&](const Place& at) {
        float totals[kChunk], buffer[kChunk], spare = 0;
        std::fill_n(totals, at.count, 0.0f);
        for (int64_t k = 0; k < x.shape[2]; ++k) {
          const float factor = *run_at<float>(machine, factors, {at.i, at.j, k, 0, 1}).load(&spare);
          const float* values = run_at<float>(machine, x, {at.i, at.j, k, at.start, at.count}).load(buffer);
          for (int64_t l = 0; l < at.count; ++l) totals[l] += factor * values[l];
        }
        run_at<float>(machine, out, at).store(totals);
      },
      x.shape[2]);
}

}  // namespace

void reduce(const Machine& machine, const Tensor& out, Reduction reduction, const Tensor& x, const Tensor& factors) {
  require(out.is_floating() && x.is_floating() && out.shape == Shape{x.shape[0], x.shape[1], 1, x.width()},
          "the tensors of a reduction do not fit together");
  if (factors) return weighted_sum(machine, out, x, factors.broadcast_to({x.shape[0], x.shape[1], x.shape[2], 1}));
  const int64_t length = x.shape[2];
  const bool sums = reduction != Reduction::kLargest;
  const auto joined = [=](float total, float value) { return sums ? total + value : larger(total, value); };
  for_each_chunk(
      machine.threads.limited(x.rows() * x.width(), kValuesPerThread), out.shape,
      [&](const Place& at) {
        constexpr int64_t kWays = 16;  // in which a single column is dealt out, so that its loop is vectorized too
        float totals[kChunk], buffer[kChunk];
        std::fill_n(totals, std::max(at.count, kWays), sums ? 0 : -HUGE_VALF);
        const auto take_in = [&](const float* values, int64_t count) {
          for (int64_t l = 0; l < count; ++l) totals[l] = joined(totals[l], values[l]);
        };
        for (int64_t k = 0; k < length; k += at.count > 1 ? 1 : kChunk) {
          if (at.count > 1) {
            take_in(run_at<float>(machine, x, {at.i, at.j, k, at.start, at.count}).load(buffer), at.count);
            continue;
          }
          const Run<float> column{*machine.set.layers, x.row(at.i, at.j, k, at.start), x.strides[2],
                                  std::min(kChunk, length - k)};
          const float* values = column.load(buffer);
          for (int64_t l = 0; l < column.count; l += kWays) take_in(values + l, std::min(kWays, column.count - l));
        }
        for (int64_t l = 1; at.count == 1 && l < kWays; ++l) totals[0] = joined(totals[0], totals[l]);
        for (int64_t l = 0; reduction == Reduction::kMean && l < at.count; ++l) totals[l] /= static_cast<float>(length);
        run_at<float>(machine, out, at).store(totals);
      },
      length);
}

void accumulate(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& places) {
  require(!out.is_floating() && out.shape == x.shape && (!places || places.shape == x.shape),
          "the tensors of a running sum do not fit together");
  for_each_whole_row<int64_t>(machine, x, [&](int64_t i, int64_t j, int64_t k, const int64_t* values) {
    uint64_t total = 0;
    for (int64_t l = 0, best = 0; l < x.width(); ++l) {
      total += values[l], best = values[l] >= values[best] ? l : best;
      store_one(machine, out, {i, j, k, l, 1}, places ? values[best] : static_cast<int64_t>(total));
      if (places) store_one(machine, places, {i, j, k, l, 1}, best);
    }
  });
}

void softmax(const Machine& machine, const Tensor& out, const Tensor& x) {
  const Tensor rows = out.as_rows(x.shape);
  const int64_t width = x.width();
  for_each_whole_row<float>(machine, x, [&](int64_t i, int64_t j, int64_t k, float* values) {
    const float total = machine.set.layers->exponentials(values, width, *std::max_element(values, values + width), 1);
    for (int64_t l = 0; l < width; ++l) values[l] *= 1 / total;
    machine.set.layers->copy(rows.row(i, j, k), float_row(values), width);
  });
}

}  // namespace tg
