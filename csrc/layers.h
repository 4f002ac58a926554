// Whole operations between a model's matmuls. They check their tensors, throwing std::invalid_argument, and use the
// threads. Inputs broadcast to the output. No result depends on the number of threads.
#pragma once

#include <span>

#include "machine.h"

namespace tg {

// `out[:, :, slots] = x`, or `out = x` without slots. Throws std::out_of_range for a slot that `out` lacks, and
// std::overflow_error if a finite float32 is too large for a float16 `out`.
void store(const Machine& machine, const Tensor& out, const Tensor& slots, const Tensor& x);

// `x @ weights.T + bias` for floating-point weights. With `ids` they are a stack, and row `i` of `out` takes the matrix
// `ids[i]`. Throws std::out_of_range for a matrix that the stack lacks.
void dense_linear(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& weights, const Tensor& bias,
                  const Tensor& ids);

// `out = scale * x @ a.T`, and `out += inner @ b.T`. For the second, the width is a multiple of kWidestVector.
void shrink_rank(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& a, float scale);
void expand_rank(const Machine& machine, const Tensor& out, const Tensor& inner, const Tensor& b);
// `out = inner.T @ x`, which is the gradient of `a` or of `b.T`. The width is a multiple of kWidestVector.
void sum_outer_products(const Machine& machine, const Tensor& out, const Tensor& inner, const Tensor& x);
// `out[i] = stack[ids[i]] @ x[i]`, for a stack with any strides. PEFT's has the experts' values next to each other.
void strided_experts(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& stack,
                     std::span<const int64_t> ids);

void gated(const Machine& machine, const Tensor& out, const Tensor& gate, const Tensor& up, Activation activation);
void gated_backward(const Machine& machine, const Tensor& to_gate, const Tensor& to_up, const Tensor& grad,
                    const Tensor& gate, const Tensor& up, Activation activation);

// Scales by `offset + weight`, if there is a weight.
void rms_norm(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& weight, float epsilon,
              float offset);
void rms_norm_backward(const Machine& machine, const Tensor& out, const Tensor& grad, const Tensor& x,
                       const Tensor& weight, float epsilon, float offset);

// Turns the first `2 * half` values of each row, and copies the rest. The angles are one for each of those values, or
// one for each pair. The transposed rotation is the gradient's.
void rotate(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& cos, const Tensor& sin,
            int64_t half, bool transposed);

// Multiplies each row by `signs`, if there are any, and then each `block` of it by the orthonormal Hadamard matrix. The
// inverse, which is also the transpose, applies the signs last.
void hadamard(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& signs, int64_t block,
              bool inverse);

struct Attention {
  Tensor out;           // [batch, queries, heads, value size]
  Tensor queries;       // [batch, heads, queries, key size]
  Tensor keys, values;  // [batch, key heads, keys, size], as float16 or bfloat16
  Tensor mask;          // absent, or [batch, heads, queries, keys]: which keys are seen, or what is added to the scores
  Tensor sinks;         // absent, or a float32 score for each head that takes its share of the weight and has no value
  float scale, softcap;
  bool causal;  // whether query i sees only the keys up to i
};

// A query that sees no key gives zeros.
void attention(const Machine& machine, const Attention& problem);

// Here `problem.out` is the gradient of the output. The gradients of the keys and values have a head for each of the
// queries', which the caller sums over each group.
void attention_backward(const Machine& machine, const Tensor& to_queries, const Tensor& to_keys,
                        const Tensor& to_values, const Attention& problem);

// The float32 loss of each row of `logits[tokens, classes]`, and the logits' gradient. Both are zero where the label is
// `ignored`. They throw std::out_of_range for any other label that is no class.
void cross_entropy(const Machine& machine, const Tensor& out, const Tensor& logits, std::span<const int64_t> labels,
                   int64_t ignored);
void cross_entropy_backward(const Machine& machine, const Tensor& out, const Tensor& grad, const Tensor& logits,
                            std::span<const int64_t> labels, int64_t ignored);

// From `x[batch, channels, tokens]` to `out[batch, tokens, channels]`, with float32 `weights[channels, taps]`.
// `history[batch, channels, taps]` is float32 too. It holds the inputs before `x`, and afterwards the last ones.
void causal_convolution(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& weights,
                        const Tensor& bias, const Tensor& history, bool silu);

struct DeltaRule {
  Tensor out;                // as `values`
  Tensor new_state;          // float32 [batch, heads, key size, value size]
  Tensor queries, keys;      // [batch, tokens, key heads, key size], which are normalized here
  Tensor values;             // [batch, tokens, heads, value size]
  Tensor log_decays, betas;  // float32 [batch, tokens, heads]
  Tensor state;              // absent for zeros. It may be `new_state`.
};

void check(const DeltaRule& problem);
void delta_rule(const Machine& machine, const DeltaRule& problem);

// All are contiguous float32.
struct SelectiveScan {
  Tensor out, x;         // [batch, tokens, heads, channels]
  Tensor steps;          // [batch, tokens, heads]
  Tensor rates;          // [heads, size or 1]
  Tensor writes, reads;  // [batch, tokens, groups, size]
  Tensor state;          // [batch, heads, channels, size], before and after
};

void check(const SelectiveScan& problem);
ScanTile tile_of(const SelectiveScan& problem, int64_t item, int64_t head);
void selective_scan(const Machine& machine, const SelectiveScan& problem);

}  // namespace tg
