// Operators on each element.
#include <cmath>

#include "tensor_ops/runs.h"

namespace tg {
namespace {

// What Python's `%` gives: it has the divisor's sign.
int64_t floor_remainder(int64_t a, int64_t b) {
  if (b == 0) throw std::runtime_error("an integer is divided by zero");
  const int64_t rest = b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

int64_t floor_quotient(int64_t a, int64_t b) {
  const bool is_inexact = floor_remainder(a, b) != 0;
  return b == -1 ? static_cast<int64_t>(0 - static_cast<uint64_t>(a)) : a / b - (is_inexact && (a < 0) != (b < 0));
}

template <class T>
void compute(const LayerKernels& kernels, Pointwise operation, T* out, const T* a, const T* b, const T* c,
             int64_t count) {
  const auto each = [=](auto value) {
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<T>(value(i));
  };
  using Wrapping = std::conditional_t<std::is_same_v<T, float>, float, uint64_t>;  // Hashes overflow on purpose.
  using enum Pointwise;
  switch (operation) {
    case kSoftplus: return each([=](int64_t i) { return a[i] > 20 ? a[i] : std::log1p(std::exp(a[i])); });
    case kLog: return each([=](int64_t i) { return std::log(a[i]); });
    case kLog1p: return each([=](int64_t i) { return std::log1p(a[i]); });
    case kSqrt: return each([=](int64_t i) { return std::sqrt(a[i]); });
    case kRsqrt: return each([=](int64_t i) { return 1 / std::sqrt(a[i]); });
    case kCos: return each([=](int64_t i) { return std::cos(static_cast<double>(a[i])); });
    case kSin: return each([=](int64_t i) { return std::sin(static_cast<double>(a[i])); });
    case kFloor: return each([=](int64_t i) { return std::floor(a[i]); });
    case kAbs: return each([=](int64_t i) { return std::abs(a[i]); });
    case kSign: return each([=](int64_t i) { return (a[i] > 0) - (a[i] < 0); });
    case kCopy: return static_cast<void>(std::memmove(out, a, count * sizeof(T)));
    case kAdd: return each([=](int64_t i) { return Wrapping(a[i]) + Wrapping(b[i]); });
    case kSubtract: return each([=](int64_t i) { return Wrapping(a[i]) - Wrapping(b[i]); });
    case kMultiply: return each([=](int64_t i) { return Wrapping(a[i]) * Wrapping(b[i]); });
    case kDivide: return each([=](int64_t i) { return static_cast<float>(a[i]) / static_cast<float>(b[i]); });
    case kPower: return each([=](int64_t i) { return std::pow(a[i], b[i]); });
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
      if constexpr (std::is_same_v<T, float>) {
        kernels.curve(float_row(out), float_row(a), count, static_cast<Curve>(operation));
      } else if (operation == kXor) {
        each([=](int64_t i) { return a[i] ^ b[i]; });
      } else {
        each([=](int64_t i) { return (operation == kRemainder ? floor_remainder : floor_quotient)(a[i], b[i]); });
      }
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

// A copy that converts nothing, so that it also serves packed bytes. It takes a few rows of every matrix at a time,
// since a transposed source has those side by side.
void copy_bytes(const Threads& threads, const Tensor& out, const Tensor& x) {
  constexpr int64_t kRows = 16;
  const Shape& shape = out.shape;
  const int64_t bytes = out.width() * size_of(x.dtype), groups = divide_up(shape[2], kRows);
  threads.limited(out.rows() * bytes, 4 * kValuesPerThread).run(shape[0] * groups, [&](int64_t task, int) {
    const int64_t i = task / groups, first = task % groups * kRows, end = std::min(first + kRows, shape[2]);
    for (int64_t j = 0; j < shape[1]; ++j) {
      for (int64_t k = first; k < end; ++k) std::memmove(out.row(i, j, k).data, x.row(i, j, k).data, bytes);
    }
  });
}

}  // namespace

void pointwise(const Machine& machine, const Tensor& out, Pointwise operation, std::span<const Tensor> inputs) {
  const size_t needed = operation == Pointwise::kWhere ? 3 : operation > Pointwise::kCopy ? 2 : 1;
  require(inputs.size() == needed, "an operation has the wrong number of inputs");
  if (operation == Pointwise::kCopy && out.dtype == inputs[0].dtype) {
    const Tensor x = inputs[0].broadcast_to(out.shape);
    if (out.strides[3] == size_of(x.dtype) && x.strides[3] == out.strides[3])
      return copy_bytes(machine.threads, out, x);
  }
  const bool has_floats =
      out.is_floating() || std::any_of(inputs.begin(), inputs.end(), [](const Tensor& x) { return x.is_floating(); });
  if (operation >= Pointwise::kFloorDivide && operation <= Pointwise::kXor) {
    require(!has_floats, "this operation takes only integers");
    return pointwise_as<int64_t>({machine.set, {}}, out, operation, inputs);  // on this thread, which may throw
  }
  if (has_floats) return pointwise_as<float>(machine, out, operation, inputs);
  require(operation >= Pointwise::kAbs && operation != Pointwise::kDivide && operation != Pointwise::kPower,
          "this operation gives no integers");
  pointwise_as<int64_t>(machine, out, operation, inputs);
}

}  // namespace tg
