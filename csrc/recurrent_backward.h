// The gradients of the operations in recurrent layers. As in layers.h, no result depends on the number of threads.
// Gradients are contiguous float32.
#pragma once

#include "layers.h"

namespace tg {

// `out` and `grad` are `[batch, tokens, channels]`. The rest is as in `causal_convolution`, with no history.
void causal_convolution_backward(const Machine& machine, const Tensor& out, const Tensor& grad, const Tensor& x,
                                 const Tensor& weights, const Tensor& bias, bool silu);

// The gradients of the queries and keys have a head for each of the values', which the caller sums over each group.
struct DeltaRuleGradients {
  Tensor queries, keys, values, log_decays, betas, state;
};

// Here `problem.out` and `problem.new_state` are their gradients, and the values must be float32.
void delta_rule_backward(const Machine& machine, const DeltaRuleGradients& to, const DeltaRule& problem);

// The caller sums those of the rates over the batch, and those of the writes and reads over each group's parts.
struct ScanGradients {
  Tensor x, steps;
  Tensor rates;          // [batch, heads, size]
  Tensor writes, reads;  // [batch, groups * parts, tokens, size], for any number of parts
  Tensor state;          // which starts as the gradient of the last state
};

// Here `problem.out` is the gradient of the output, and `problem.state` is only read.
void selective_scan_backward(const Machine& machine, const ScanGradients& to, const SelectiveScan& problem);

}  // namespace tg
