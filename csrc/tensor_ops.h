// torch's general operators, for the small tensors of a replayed step: masks, angles, routers and scales. They take any
// strides and dtypes, compute in float32 or int64, and round once. Inputs broadcast to the output.
#pragma once

#include <span>

#include "machine.h"

namespace tg {

// In the order of the names in backends/native_operators.py. The first five are `Curve`'s.
enum class Pointwise {
  kExp, kSigmoid, kSilu, kGeluTanh, kTanh,
  kSoftplus, kLog, kSqrt, kRsqrt, kCos, kSin, kCopy,
  kAdd, kSubtract, kMultiply, kDivide, kMinimum, kMaximum,
  kEqual, kUnequal, kLess, kAtMost, kAnd, kOr, kWhere,
};
enum class Reduction { kSum, kMean, kLargest };

// Takes one to three inputs.
void pointwise(const Machine& machine, const Tensor& out, Pointwise operation, std::span<const Tensor> inputs);

// From `x[i, j, :, k]` to `out[i, j, 0, k]`, for floating-point tensors.
void reduce(const Machine& machine, const Tensor& out, Reduction reduction, const Tensor& x);

// Along the last dimension.
void softmax(const Machine& machine, const Tensor& out, const Tensor& x);
void top_k(const Machine& machine, const Tensor& values, const Tensor& indices, const Tensor& x, bool sorted);

// `out[i, j, k, l] = x[i, j, indices[i, j, k, l], l]`, and the reverse. An index may count from the end. They throw
// std::out_of_range for one that is outside.
void take(const Machine& machine, const Tensor& out, const Tensor& indices, const Tensor& x);
void put(const Machine& machine, const Tensor& out, const Tensor& indices, const Tensor& x);

}  // namespace tg
