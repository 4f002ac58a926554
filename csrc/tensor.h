// A view of a tensor's memory, with the checks that keep a kernel inside it.
#pragma once

#include <array>
#include <stdexcept>

#include "layer_kernels.h"

namespace tg {

constexpr int64_t size_of(Dtype dtype) {
  constexpr int64_t kSizes[] = {4, 2, 2, 1, 8, 4};
  return kSizes[static_cast<int>(dtype)];
}

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

using Shape = std::array<int64_t, 4>;

// A tensor of fewer than four dimensions has ones in front. One that is absent has no data.
struct Tensor {
  char* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  Shape shape{1, 1, 1, 1};
  Shape strides{};  // in bytes

  explicit operator bool() const { return data != nullptr; }
  int64_t width() const { return shape[3]; }
  int64_t rows() const { return shape[0] * shape[1] * shape[2]; }
  bool is_floating() const { return dtype <= Dtype::kFloat16; }

  Row row(int64_t i, int64_t j, int64_t k, int64_t start = 0) const {
    return {data ? data + i * strides[0] + j * strides[1] + k * strides[2] + start * strides[3] : nullptr, dtype};
  }

  bool is_contiguous() const {
    for (int64_t dim = 3, expected = size_of(dtype); dim >= 0; expected *= shape[dim--]) {
      if (shape[dim] > 1 && strides[dim] != expected) return false;
    }
    return true;
  }

  // Repeated along its dimensions of size one.
  Tensor broadcast_to(const Shape& wanted) const {
    Tensor view = *this;
    for (int dim = 0; dim < 4; ++dim) {
      require(shape[dim] == wanted[dim] || shape[dim] == 1, "the shapes of a kernel's tensors do not agree");
      if (shape[dim] == 1) view.strides[dim] = 0;
    }
    view.shape = wanted;
    return view;
  }

  // The same, for a tensor that kernels take as rows of floating-point values.
  Tensor as_rows(const Shape& wanted) const {
    if (!data) return *this;
    require(is_floating() && width() == wanted[3], "a kernel's tensor has the wrong dtype or width");
    require(width() == 1 || strides[3] == size_of(dtype), "the rows of a kernel's tensor must be contiguous");
    return broadcast_to(wanted);
  }
  Tensor as_rows() const { return as_rows(shape); }
};

inline bool is_dense_float32(const Tensor& tensor, const Shape& shape) {
  return tensor.dtype == Dtype::kFloat32 && tensor.shape == shape && tensor.is_contiguous();
}

}  // namespace tg
