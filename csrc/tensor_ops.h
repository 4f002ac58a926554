// torch's general operators, for the small tensors of a replayed step: masks, angles, routers and scales. They take any
// strides and dtypes, compute in float32 or int64, and round once. Inputs broadcast to the output.
#pragma once

#include <span>

#include "machine.h"

namespace tg {

// In the order of the names in backends/native_operators/pointwise.py. The first six are `Curve`'s.
enum class Pointwise {
  kExp, kSigmoid, kSilu, kGeluTanh, kTanh, kGelu,
  kSoftplus, kLog, kLog1p, kSqrt, kRsqrt, kCos, kSin, kFloor, kAbs, kSign, kCopy,
  kAdd, kSubtract, kMultiply, kDivide, kPower, kMinimum, kMaximum, kEqual, kUnequal, kLess, kAtMost, kAnd, kOr,
  kFloorDivide, kRemainder, kXor,  // of integers only
  kWhere,
};
enum class Reduction { kSum, kMean, kLargest };
enum class Ranking { kUnsorted, kSorted, kFirstOfTies };

// Takes one to three inputs.
void pointwise(const Machine& machine, const Tensor& out, Pointwise operation, std::span<const Tensor> inputs);

// From `x[i, j, :, l]` to `out[i, j, 0, l]`, for floating-point tensors. Given `factors[i, j, :, 0]`, a sum is weighted.
void reduce(const Machine& machine, const Tensor& out, Reduction reduction, const Tensor& x, const Tensor& factors);

// The running sums of integers along the last dimension. Given `places`, their running maxima and where each last was.
void accumulate(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& places);

// For each integer of `x`, how many in that row of `sorted` are below it, or with `right` not above it.
void search(const Machine& machine, const Tensor& out, const Tensor& sorted, const Tensor& x, bool right);

// Along the last dimension.
void softmax(const Machine& machine, const Tensor& out, const Tensor& x);
void top_k(const Machine& machine, const Tensor& values, const Tensor& indices, const Tensor& x, Ranking ranking);

// `out[i, j, k, l] = x[i, j, indices[i, j, k, l], l]`, and the reverse, which may add to float32 values. An index may
// count from the end. They throw std::out_of_range for one that is outside.
void take(const Machine& machine, const Tensor& out, const Tensor& indices, const Tensor& x);
void put(const Machine& machine, const Tensor& out, const Tensor& indices, const Tensor& x, bool adds);

}  // namespace tg
