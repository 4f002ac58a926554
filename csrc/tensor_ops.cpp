#include "tensor_ops.h"

#include <cmath>
#include <cstring>
#include <string>
#include <type_traits>

namespace tg {
namespace {

constexpr int64_t kChunk = 512;  // values that are converted at a time

template <class Item>
Item read(const char* from) {
  Item item;
  std::memcpy(&item, from, sizeof item);
  return item;
}

Row float_row(const float* values) { return {reinterpret_cast<char*>(const_cast<float*>(values)), Dtype::kFloat32}; }

// Up to kChunk values of a tensor, `stride` bytes apart, which are read and written as `T`.
template <class T>
struct Run {
  const LayerKernels& kernels;
  Row first;
  int64_t stride, count;

  T* in_place() const {
    const Dtype own = std::is_same_v<T, float> ? Dtype::kFloat32 : Dtype::kInt64;
    return first.dtype == own && (stride == sizeof(T) || count == 1) ? reinterpret_cast<T*>(first.data) : nullptr;
  }

  const T* load(T* buffer) const {
    if (const T* values = in_place()) return values;
    if (stride == 0 && count > 1) {
      const T value = *Run{kernels, first, 0, 1}.load(buffer);
      std::fill_n(buffer, count, value);
    } else if (first.dtype == Dtype::kFloat32) {
      gather<float>(buffer);
    } else if (first.dtype == Dtype::kInt64) {
      gather<int64_t>(buffer);
    } else if (first.dtype == Dtype::kByte) {
      gather<uint8_t>(buffer);
    } else if constexpr (std::is_same_v<T, float>) {
      uint16_t halves[kChunk];
      gather<uint16_t>(halves);
      kernels.copy(float_row(buffer), {reinterpret_cast<char*>(halves), first.dtype}, count);
    }
    return buffer;
  }

  void store(const T* values) const {
    if (values == in_place()) return;
    if (first.dtype == Dtype::kFloat32) {
      scatter<float>(values);
    } else if (first.dtype == Dtype::kInt64) {
      scatter<int64_t>(values);
    } else if (first.dtype == Dtype::kByte) {
      scatter<bool>(values);
    } else if constexpr (std::is_same_v<T, float>) {
      uint16_t halves[kChunk];
      kernels.copy({reinterpret_cast<char*>(halves), first.dtype}, float_row(values), count);
      scatter<uint16_t>(halves);
    }
  }

 private:
  template <class Item, class Value>
  void gather(Value* values) const {
    for (int64_t i = 0; i < count; ++i) values[i] = static_cast<Value>(read<Item>(first.data + i * stride));
  }

  template <class Item, class Value>
  void scatter(const Value* values) const {
    for (int64_t i = 0; i < count; ++i) {
      const auto item = static_cast<Item>(values[i]);
      std::memcpy(first.data + i * stride, &item, sizeof item);
    }
  }
};

struct Place {
  int64_t i, j, k, start, count;
};

template <class T>
Run<T> run_at(const Machine& machine, const Tensor& x, const Place& at) {
  return {*machine.set.layers, x.row(at.i, at.j, at.k, at.start), x.strides[3], at.count};
}

// Calls `body(place)` for each chunk of each row.
template <class Body>
void for_each_chunk(const Threads& threads, const Shape& shape, Body body) {
  const int64_t per_row = divide_up(shape[3], kChunk), chunks = shape[0] * shape[1] * shape[2] * per_row;
  const int64_t per_task = divide_up(kValuesPerThread / 2, std::min(shape[3], kChunk));
  threads.run(divide_up(chunks, per_task), [&](int64_t task, int) {
    for (int64_t n = task * per_task; n < std::min(chunks, (task + 1) * per_task); ++n) {
      const int64_t row = n / per_row, start = n % per_row * kChunk;
      body(Place{row / (shape[1] * shape[2]), row / shape[2] % shape[1], row % shape[2], start,
                 std::min(kChunk, shape[3] - start)});
    }
  });
}

// A NaN in either wins.
template <class T>
T larger(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
void compute(const LayerKernels& kernels, Pointwise operation, T* out, const T* a, const T* b, const T* c,
             int64_t count) {
  const auto each = [=](auto value) {
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<T>(value(i));
  };
  using enum Pointwise;
  switch (operation) {
    case kSoftplus: return each([=](int64_t i) { return a[i] > 20 ? a[i] : std::log1p(std::exp(a[i])); });
    case kLog: return each([=](int64_t i) { return std::log(a[i]); });
    case kSqrt: return each([=](int64_t i) { return std::sqrt(a[i]); });
    case kRsqrt: return each([=](int64_t i) { return 1 / std::sqrt(a[i]); });
    case kCos: return each([=](int64_t i) { return std::cos(static_cast<double>(a[i])); });
    case kSin: return each([=](int64_t i) { return std::sin(static_cast<double>(a[i])); });
    case kCopy: return static_cast<void>(std::memmove(out, a, count * sizeof(T)));
    case kAdd: return each([=](int64_t i) { return a[i] + b[i]; });
    case kSubtract: return each([=](int64_t i) { return a[i] - b[i]; });
    case kMultiply: return each([=](int64_t i) { return a[i] * b[i]; });
    case kDivide: return each([=](int64_t i) { return static_cast<float>(a[i]) / static_cast<float>(b[i]); });
    case kMinimum: return each([=](int64_t i) { return a[i] < b[i] || a[i] != a[i] ? a[i] : b[i]; });
    case kMaximum: return each([=](int64_t i) { return larger(a[i], b[i]); });
    case kEqual: return each([=](int64_t i) { return a[i] == b[i]; });
    case kUnequal: return each([=](int64_t i) { return a[i] != b[i]; });
    case kLess: return each([=](int64_t i) { return a[i] < b[i]; });
    case kAtMost: return each([=](int64_t i) { return a[i] <= b[i]; });
    case kAnd: return each([=](int64_t i) { return a[i] != 0 && b[i] != 0; });
    case kOr: return each([=](int64_t i) { return a[i] != 0 || b[i] != 0; });
    case kWhere: return each([=](int64_t i) { return a[i] != 0 ? b[i] : c[i]; });
    default:
      if constexpr (std::is_same_v<T, float>)
        kernels.curve(float_row(out), float_row(a), count, static_cast<Curve>(operation));
  }
}

template <class T>
void pointwise_as(const Machine& machine, const Tensor& out, Pointwise operation, std::span<const Tensor> inputs) {
  Tensor wide[3];
  for (size_t n = 0; n < inputs.size(); ++n) wide[n] = inputs[n].broadcast_to(out.shape);
  for_each_chunk(machine.threads.limited(out.rows() * out.width(), kValuesPerThread), out.shape, [&](const Place& at) {
    T buffers[4][kChunk];
    const T* values[3] = {};
    for (size_t n = 0; n < inputs.size(); ++n) values[n] = run_at<T>(machine, wide[n], at).load(buffers[n]);
    const Run<T> target = run_at<T>(machine, out, at);
    T* result = target.in_place() ? target.in_place() : buffers[3];
    compute(*machine.set.layers, operation, result, values[0], values[1], values[2], at.count);
    target.store(result);
  });
}

// Calls `body(i, j, k, values)` with a float32 copy of each row.
template <class Body>
void for_each_whole_row(const Machine& machine, const Tensor& x, Body body) {
  require(x.is_floating(), "a kernel's tensor has the wrong dtype");
  const Scratch<float> values(x.width());
  for_each_chunk({}, x.shape, [&](const Place& at) {
    float* to = values.data() + at.start;
    std::memmove(to, run_at<float>(machine, x, at).load(to), at.count * sizeof(float));
    if (at.start + at.count == x.width()) body(at.i, at.j, at.k, values.data());
  });
}

// Calls `move(item of the other tensor, item of the indexed one, bytes)` for each index, or for a row that shares one.
template <class Move>
void for_each_index(const Tensor& other, const Tensor& indices, const Tensor& indexed, Move move) {
  require(indices.dtype == Dtype::kInt64 && other.dtype == indexed.dtype, "a kernel's tensor has the wrong dtype");
  const int64_t length = indexed.shape[2], size = size_of(other.dtype);
  const Tensor chosen = indices.broadcast_to(other.shape);
  const Tensor all = indexed.broadcast_to({other.shape[0], other.shape[1], length, other.width()});
  const bool by_rows = chosen.strides[3] == 0 && other.strides[3] == size && all.strides[3] == size;
  for_each_chunk({}, other.shape, [&](const Place& at) {
    for (int64_t l = at.start; l < at.start + at.count; l += by_rows ? at.count : 1) {
      const auto index = read<int64_t>(chosen.row(at.i, at.j, at.k, l).data);
      if (index < -length || index >= length)
        throw std::out_of_range("index " + std::to_string(index) + " is out of range for " + std::to_string(length));
      move(other.row(at.i, at.j, at.k, l).data, all.row(at.i, at.j, index < 0 ? index + length : index, l).data,
           by_rows ? at.count * size : size);
    }
  });
}

}  // namespace

void pointwise(const Machine& machine, const Tensor& out, Pointwise operation, std::span<const Tensor> inputs) {
  const size_t needed = operation == Pointwise::kWhere ? 3 : operation > Pointwise::kCopy ? 2 : 1;
  require(inputs.size() == needed, "an operation has the wrong number of inputs");
  if (out.is_floating() || std::any_of(inputs.begin(), inputs.end(), [](const Tensor& x) { return x.is_floating(); }))
    return pointwise_as<float>(machine, out, operation, inputs);
  require(operation >= Pointwise::kCopy && operation != Pointwise::kDivide, "this operation gives no integers");
  pointwise_as<int64_t>(machine, out, operation, inputs);
}

void reduce(const Machine& machine, const Tensor& out, Reduction reduction, const Tensor& x) {
  require(out.is_floating() && x.is_floating() && out.shape == Shape{x.shape[0], x.shape[1], 1, x.width()},
          "the tensors of a reduction do not fit together");
  const int64_t length = x.shape[2];
  const bool sums = reduction != Reduction::kLargest;
  const auto joined = [=](float total, float value) { return sums ? total + value : larger(total, value); };
  for_each_chunk(machine.threads.limited(x.rows() * x.width(), kValuesPerThread), out.shape, [&](const Place& at) {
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
  });
}

void softmax(const Machine& machine, const Tensor& out, const Tensor& x) {
  const Tensor rows = out.as_rows(x.shape);
  const int64_t width = x.width();
  for_each_whole_row(machine, x, [&](int64_t i, int64_t j, int64_t k, float* values) {
    const float total = machine.set.layers->exponentials(values, width, *std::max_element(values, values + width), 1);
    for (int64_t l = 0; l < width; ++l) values[l] *= 1 / total;
    machine.set.layers->copy(rows.row(i, j, k), float_row(values), width);
  });
}

void top_k(const Machine& machine, const Tensor& values, const Tensor& indices, const Tensor& x, bool sorted) {
  const int64_t count = values.width();
  require(values.is_floating() && indices.dtype == Dtype::kInt64 && indices.shape == values.shape &&
              count <= x.width() && values.shape == Shape{x.shape[0], x.shape[1], x.shape[2], count},
          "the tensors of a top-k do not fit together");
  std::vector<std::pair<float, int64_t>> ranked(x.width());
  const auto is_before = [](const auto& a, const auto& b) {
    return a.first > b.first || (std::isnan(a.first) && !std::isnan(b.first));
  };
  for_each_whole_row(machine, x, [&](int64_t i, int64_t j, int64_t k, const float* row) {
    for (int64_t l = 0; l < x.width(); ++l) ranked[l] = {row[l], l};
    // torch chooses between the same two algorithms, which decide how ties fall.
    if (count * 64 <= x.width()) {
      std::partial_sort(ranked.begin(), ranked.begin() + count, ranked.end(), is_before);
    } else {
      std::nth_element(ranked.begin(), ranked.begin() + count - 1, ranked.end(), is_before);
      if (sorted) std::sort(ranked.begin(), ranked.begin() + count - 1, is_before);
    }
    for (int64_t l = 0; l < count; ++l) {
      run_at<float>(machine, values, {i, j, k, l, 1}).store(&ranked[l].first);
      run_at<int64_t>(machine, indices, {i, j, k, l, 1}).store(&ranked[l].second);
    }
  });
}

void take(const Machine&, const Tensor& out, const Tensor& indices, const Tensor& x) {
  for_each_index(out, indices, x, [](char* to, const char* from, int64_t bytes) { std::memcpy(to, from, bytes); });
}

void put(const Machine&, const Tensor& out, const Tensor& indices, const Tensor& x) {
  for_each_index(x, indices, out, [](const char* from, char* to, int64_t bytes) { std::memcpy(to, from, bytes); });
}

}  // namespace tg
