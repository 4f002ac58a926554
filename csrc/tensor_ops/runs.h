// Walking a tensor of any strides and dtype in short runs of float32 or int64 values.
#pragma once

#include <cstring>
#include <type_traits>

#include "tensor_ops.h"

namespace tg {

constexpr int64_t kChunk = 512;  // values that are converted at a time

template <class Item>
Item read(const char* from) {
  Item item;
  std::memcpy(&item, from, sizeof item);
  return item;
}

inline Row float_row(const float* values) {
  return {reinterpret_cast<char*>(const_cast<float*>(values)), Dtype::kFloat32};
}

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
    } else if (first.dtype == Dtype::kInt32) {
      gather<int32_t>(buffer);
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
    } else if (first.dtype == Dtype::kInt32) {
      scatter<int32_t>(values);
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

template <class T>
void store_one(const Machine& machine, const Tensor& out, const Place& at, T value) {
  run_at<T>(machine, out, at).store(&value);
}

// Calls `body(place)` for each chunk of each row. Each of its values takes the work of `depth`.
template <class Body>
void for_each_chunk(const Threads& threads, const Shape& shape, Body body, int64_t depth = 1) {
  const int64_t per_row = divide_up(shape[3], kChunk), chunks = shape[0] * shape[1] * shape[2] * per_row;
  const int64_t per_task = divide_up(kValuesPerThread / 2, std::min(shape[3], kChunk) * depth);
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

// Calls `body(i, j, k, values)` with a copy of each row as `T`.
template <class T, class Body>
void for_each_whole_row(const Machine& machine, const Tensor& x, Body body) {
  require(x.is_floating() == std::is_same_v<T, float>, "a kernel's tensor has the wrong dtype");
  const Scratch<T> values(x.width());
  for_each_chunk({}, x.shape, [&](const Place& at) {
    T* to = values.data() + at.start;
    std::memmove(to, run_at<T>(machine, x, at).load(to), at.count * sizeof(T));
    if (at.start + at.count == x.width()) body(at.i, at.j, at.k, values.data());
  });
}

}  // namespace tg
