// Whole operations on packed matrices: they split the work into tiles, own the scratch memory and use the threads.
// No result depends on the number of threads.
#pragma once

#include "format.h"
#include "machine.h"

namespace tg {

// `count` matrices of `rows` by `columns`, one after another, at any address. Nothing past their end is read.
struct Weights {
  const BlockFormat& format;
  const uint8_t* blocks;
  int64_t rows;
  int64_t columns;
  int64_t count = 1;
};

// The input of a matmul: `tokens` rows.
struct Activations {
  const void* x;
  int64_t tokens;
  Dtype dtype;
  bool fast;  // whether `x` may be rounded to int8
};

// Weights, and where their matmul goes. `out` and `bias`, which may be null, have the dtype of the activations.
struct Projection {
  Weights weights;
  void* out;
  const void* bias = nullptr;
};

void dequantize(const Machine& machine, const Weights& weights, Dtype dtype, void* out);

// Packs `values[rows][columns]` into `blocks`. The values are finite and in the format's range. `importance` is null or
// has a finite weight, zero or more, for each column.
void encode(const Machine& machine, const BlockFormat& format, const float* values, int64_t rows, int64_t columns,
            const float* importance, uint8_t* blocks);

// Decodes the rows `ids`. Throws std::out_of_range for an id that is no row.
void gather(const Machine& machine, const Weights& weights, std::span<const int64_t> ids, Dtype dtype, void* out);

// `out = x @ W.T + bias` for each projection. Together they round `x` once, and wake the threads once.
void linear(const Machine& machine, std::span<const Projection> projections, const Activations& input);

// `out = grad @ W`, with `grad` rounded to int8.
void linear_backward(const Machine& machine, const Weights& weights, const Activations& grad, void* out);

// `out[i] = W[ids[i]] @ x[i / (ids.size() / tokens)]`. Throws std::out_of_range for an id that is no matrix.
void experts(const Machine& machine, const Projection& stack, const Activations& input, std::span<const int64_t> ids);

}  // namespace tg
