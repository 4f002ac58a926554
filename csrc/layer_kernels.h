// What one instruction set offers for the work between a model's matmuls. Every kernel computes in float32.
#pragma once

#include <cstdint>

namespace tg {

enum class Dtype { kFloat32, kBfloat16, kFloat16, kByte, kInt64, kInt32 };

// Consecutive floating-point values, at any address.
struct Row {
  char* data;
  Dtype dtype;
};

enum class Activation { kSilu, kGeluTanh };
enum class Curve { kExp, kSigmoid, kSilu, kGeluTanh, kTanh, kGelu };

// The keys that one query sees.
struct Visible {
  int64_t first, end;
  const float* bias;  // null, or what to add to the score of each key, counting from key 0
};

// Queries that meet the same keys and values, which are float16 or bfloat16.
struct AttentionTile {
  int rows;
  const Row* queries;
  const Visible* visible;
  int64_t first, end;                // the keys to go through
  Row keys, values;                  // those of key 0
  int64_t key_stride, value_stride;  // in bytes
  int key_size, value_size;
  float scale, softcap;  // a cap of zero is none
  // For each row: its largest score, the sum of its weights `exp(score - largest)`, and the values summed with them.
  // There is room for as many rows as the kernel's largest tile has.
  float* largest;
  float* total;
  float* sums;     // [rows][value_size]
  float* scratch;  // a key's and a value's floats for each of kManyQueries + kManyQueryKeys, from a cache line's start
};

constexpr int kFewQueries = 4, kManyQueries = 64;  // the most rows in a tile of each kernel
constexpr int kFewQueryKeys = 256;                 // the most keys in a tile of few queries
constexpr int kManyQueryKeys = 48;                 // the keys that many queries meet at a time
constexpr int kWidestVector = 16;
constexpr float kLowestScore = -3e38f;  // the largest score of a row that sees no key

struct Rows {
  Row first;
  int64_t stride;  // in bytes
};

// One head of an attention, the gradient of its output, and room for those of its inputs.
struct HeadGradient {
  int64_t query_count, key_count;
  int key_size, value_size;
  const Visible* visible;  // for each query
  Rows queries, keys, values, grad;
  Rows to_queries, to_keys, to_values;
  float scale, softcap, sink;
  float* scratch;  // head_gradient_scratch() floats that start a cache line
};

constexpr int64_t head_gradient_scratch(int64_t keys, int64_t key_size, int64_t value_size) {
  const int64_t padded = ((key_size + value_size) / kManyQueries + 2) * kManyQueries;
  return keys * (2 * padded + 3 * kManyQueries) + 4 * padded * kManyQueries;
}

// Some channels of a depthwise causal convolution. Strides are in bytes.
struct ConvolutionTile {
  int channels, taps;
  int64_t tokens;
  Row x;
  int64_t x_channel_stride, x_token_stride;
  const float* weights;  // [channels][taps]
  Row bias;              // its data may be null
  float* history;        // [channels][taps]: the last inputs, oldest first, before and after
  bool silu;
  Row out;
  int64_t out_token_stride;
};

constexpr int kMostTaps = 8;

// Some columns of one head's state under the gated delta rule.
struct DeltaTile {
  int64_t tokens;
  int key_size, columns;
  const float* queries;  // [tokens][key_size], normalized and scaled
  const float* keys;
  const float* decays;  // [tokens], as factors
  const float* betas;
  Row values, out;
  int64_t value_stride, out_stride;  // between tokens, in bytes
  const float* state;                // null for zeros
  float* new_state;                  // may be `state`
  int64_t state_stride;              // between rows, in floats
  float* scratch;                    // key_size * kDeltaColumns floats that start a cache line
};

// One head of a selective scan. Strides are between tokens, in floats.
struct ScanTile {
  int64_t tokens, channels, size;
  const float* x;
  float* out;
  const float *steps, *writes, *reads;
  int64_t token_stride, step_stride, group_stride;
  const float* rates;  // one, or `size`
  bool has_one_rate;
  float* state;  // [channels][size]
};

// One head of a gated delta rule, the gradients of its results, and room for those of its inputs.
struct DeltaGradient {
  int64_t tokens;
  int key_size, value_size;
  const float *queries, *keys, *decays, *betas;  // as in a DeltaTile
  const float *values, *grad;
  const float *state, *new_state_grad;  // [key_size][value_size]. The first is null for zeros.
  float *to_queries, *to_keys, *to_values, *to_log_decays, *to_betas, *to_state;
  // Between tokens, in floats: of `values`; `grad` and `to_values`; `to_queries` and `to_keys`; the other two.
  int64_t value_stride, grad_stride, to_key_stride, factor_stride;
  float* errors;   // room for [tokens][value_size]
  float* scratch;  // kDeltaColumns floats for each of the larger size, that start a cache line
};

// The same for a selective scan. Each gradient has the strides of its tensor, unless its shape is given.
struct ScanGradient {
  ScanTile scan;  // whose `out` is unused, and whose `state` is only read
  const float* grad;
  float *to_x, *to_steps;
  float* to_rates;              // [size]
  float *to_writes, *to_reads;  // [tokens][size], which are added to
  float* to_state;              // starts as the gradient of the last state
  float* scratch;               // scan_gradient_scratch() floats
};

constexpr int kScanSegment = 32;

constexpr int64_t scan_gradient_scratch(int64_t tokens, int64_t channels, int64_t size) {
  return size * (3 + tokens + (tokens / kScanSegment + 1) * channels);
}

constexpr int64_t kLowRankWidth = 256;  // the most in a tile of the two below

// `out += inner @ matrix.T`, where `inner` is [tokens, rank] and `matrix` is [rows, rank].
struct ExpansionTile {
  int64_t tokens, rows, rank;
  const float *inner, *matrix;
  float* out;
  int64_t out_stride;
};

// `out = inner.T @ x`, where `inner` is [tokens, rank]. The rows of `x` and of `out` are `stride` apart.
struct OuterProductTile {
  int64_t tokens, columns, rank;
  const float *inner, *x;
  float* out;
  int64_t stride;
};

constexpr int kStridedSlots = 8;  // whose sums are in registers. Slots are padded to a multiple.

// One row of several matrices whose values are interleaved, each times its slot's input.
struct StridedRow {
  const char* row;
  int64_t stride, ahead;          // in bytes: to the next column, and to the row that is prefetched
  const int64_t *starts, *lines;  // in bytes from `row`: each slot's matrix, and the cache lines of those
  int64_t slots, line_count, columns;
  const float* x;  // [columns][kStridedSlots] for each run of slots
  float* out;
};

constexpr int kDeltaColumns = 64;
constexpr int kDotRows = 8, kDotTokens = 3;
constexpr int64_t kScoreBlock = 128;

struct LayerKernels {
  void (*copy)(Row out, Row x, int64_t count);
  void (*add)(Row out, Row a, Row b, int64_t count);
  void (*curve)(Row out, Row x, int64_t count, Curve curve);
  // `activation(gate) * up`, and the gradients of both inputs.
  void (*gated)(Row out, Row gate, Row up, int64_t count, Activation activation);
  void (*gated_backward)(Row to_gate, Row to_up, Row grad, Row gate, Row up, int64_t count, Activation activation);
  // `x / sqrt(mean(x^2) + epsilon) * (offset + weight)`, and the gradient of `x`. The weight's data may be null.
  void (*rms_norm)(Row out, Row x, Row weight, int64_t count, float epsilon, float offset);
  void (*rms_norm_backward)(Row out, Row grad, Row x, Row weight, int64_t count, float epsilon, float offset);
  // Turns each `x[i]` with `x[half + i]`. The second half's angles start at `second`. See `rotate` in layers.h.
  void (*rotate)(Row out, Row x, Row cos, Row sin, int64_t half, int64_t second, bool transposed);
  // `scratch` has `count` floats. See `hadamard` in layers.h.
  void (*hadamard)(Row out, Row x, Row signs, int64_t count, int64_t block, bool inverse, float* scratch);
  void (*attend_few)(const AttentionTile& tile);
  void (*attend_many)(const AttentionTile& tile);
  void (*attend_backward)(const HeadGradient& head);
  // `log(sum(exp(logits))) - logits[label]`, and `grad` times its gradient.
  float (*cross_entropy)(Row logits, int64_t count, int64_t label);
  void (*cross_entropy_backward)(Row out, Row logits, int64_t count, int64_t label, float grad);
  void (*convolve)(const ConvolutionTile& tile);
  void (*delta_rule)(const DeltaTile& tile);
  void (*delta_rule_backward)(const DeltaGradient& head);
  void (*selective_scan)(const ScanTile& tile);
  void (*selective_scan_backward)(const ScanGradient& head);
  // The largest of each kScoreBlock scores. False if one is NaN.
  bool (*block_tops)(float* tops, const float* scores, int64_t count);
  // Replaces each score by `exp((score - largest) / temperature)`, and returns their sum.
  float (*exponentials)(float* scores, int64_t count, float largest, float temperature);
  // The dot product of `x` with each of kDotRows rows.
  void (*dot_rows)(float* sums, Row x, char* const* rows, Dtype weights, int64_t count);
  // The same for kDotTokens tokens, which follow each other in `x`, as their sums do.
  void (*dot_tokens)(float* sums, const float* x, char* const* rows, Dtype weights, int64_t count);
  void (*expand_rank)(const ExpansionTile& tile);
  void (*sum_outer_products)(const OuterProductTile& tile);
  void (*dot_strided)(const StridedRow& row);
  void (*sum_columns)(float* out, Row matrix, int64_t stride, const float* x, int64_t rows, int64_t columns);
};

}  // namespace tg
