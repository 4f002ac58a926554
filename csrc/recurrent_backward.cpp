#include "recurrent_backward.h"

#include <cmath>

namespace tg {
namespace {

float* floats(Row row) { return reinterpret_cast<float*>(row.data); }
Row row_of(float* values) { return {reinterpret_cast<char*>(values), Dtype::kFloat32}; }

}  // namespace

void causal_convolution_backward(const Machine& machine, const Tensor& out, const Tensor& grad, const Tensor& x,
                                 const Tensor& weights, const Tensor& bias, bool silu) {
  constexpr int64_t kChannels = 512;  // in a task
  const int64_t batch = x.shape[1], channels = x.shape[2], tokens = x.shape[3], taps = weights.width();
  require(x.is_floating() && x.shape[0] == 1 && is_dense_float32(out, {1, batch, tokens, channels}) &&
              grad.as_rows().shape == out.shape && taps <= kMostTaps &&
              is_dense_float32(weights, {1, 1, channels, taps}),
          "the tensors of a convolution do not fit together");
  const Tensor biases = bias.as_rows({1, 1, 1, channels});
  const LayerKernels& kernels = *machine.set.layers;
  const int64_t parts = divide_up(channels, kChannels);
  const Threads threads = machine.threads.limited(batch * channels * tokens * taps, kValuesPerThread);
  threads.run(batch * parts, [&](int64_t task, int) {
    const int64_t item = task / parts, first = task % parts * kChannels;
    float history[kChannels * kMostTaps] = {}, ones[kChannels], unused[kChannels];
    ConvolutionTile tile{
        .channels = static_cast<int>(std::min(kChannels, channels - first)),
        .taps = static_cast<int>(taps),
        .tokens = tokens,
        .x = x.row(0, item, first),
        .x_channel_stride = x.strides[2],
        .x_token_stride = x.strides[3],
        .weights = floats(weights.row(0, 0, first)),
        .bias = biases.row(0, 0, 0, first),
        .history = history,
        .silu = false,
        .out = out.row(0, item, 0, first),
        .out_token_stride = out.strides[2],
    };
    if (silu) kernels.convolve(tile);
    std::fill_n(ones, kChannels, 1.0f);
    for (int64_t token = 0; token < tokens; ++token) {
      const Row to = out.row(0, item, token, first), from = grad.row(0, item, token, first);
      silu ? kernels.gated_backward(to, row_of(unused), from, to, row_of(ones), tile.channels, Activation::kSilu)
           : kernels.copy(to, from, tile.channels);
    }
    // The transpose of a causal convolution is the same one from the last token back.
    std::fill_n(history, kChannels * kMostTaps, 0.0f);
    tile.x = tile.out = out.row(0, item, tokens - 1, first), tile.bias = {};
    tile.x_channel_stride = sizeof(float), tile.x_token_stride = tile.out_token_stride = -out.strides[2];
    kernels.convolve(tile);
  });
}

void delta_rule_backward(const Machine& machine, const DeltaRuleGradients& to, const DeltaRule& p) {
  check(p);
  const int64_t batch = p.values.shape[0], tokens = p.values.shape[1], heads = p.values.shape[2];
  const int64_t key_size = p.keys.width(), value_size = p.values.width(), group = heads / p.keys.shape[2];
  require(p.values.dtype == Dtype::kFloat32 && is_dense_float32(p.out, p.values.shape) &&
              is_dense_float32(to.queries, {batch, tokens, heads, key_size}) &&
              is_dense_float32(to.keys, to.queries.shape) && is_dense_float32(to.values, p.values.shape) &&
              is_dense_float32(to.log_decays, p.betas.shape) && is_dense_float32(to.betas, p.betas.shape) &&
              is_dense_float32(to.state, p.new_state.shape),
          "the gradients of a delta rule do not fit its tensors");

  const LayerKernels& kernels = *machine.set.layers;
  const Threads threads = machine.threads.limited(batch * heads, 1);
  const int64_t block = std::max(key_size, value_size) * kDeltaColumns;
  const int64_t per_worker = round_up(block + 2 * key_size + tokens * (2 * key_size + value_size + 2), kWidestVector);
  const Scratch<float> scratch(threads.count * per_worker);
  threads.run(batch * heads, [&](int64_t task, int worker) {
    const int64_t item = task / heads, head = task % heads;
    float* free = scratch.data() + worker * per_worker;
    const auto take = [&](int64_t count) { return (free += count) - count; };
    float *own = take(block), *query_gain = take(key_size), *key_gain = take(key_size);
    float *queries = take(tokens * key_size), *keys = take(tokens * key_size);
    float *decays = take(tokens), *betas = take(tokens);
    const auto size = static_cast<float>(key_size);  // Both are normalized as in `delta_rule`.
    std::fill_n(query_gain, key_size, 1 / size), std::fill_n(key_gain, key_size, 1 / std::sqrt(size));
    for (int64_t t = 0; t < tokens; ++t) {
      const Row query = p.queries.row(item, t, head / group), key = p.keys.row(item, t, head / group);
      kernels.rms_norm(row_of(queries + t * key_size), query, row_of(query_gain), key_size, 1e-6f / size, 0);
      kernels.rms_norm(row_of(keys + t * key_size), key, row_of(key_gain), key_size, 1e-6f / size, 0);
      decays[t] = std::exp(*floats(p.log_decays.row(0, item, t, head)));
      betas[t] = *floats(p.betas.row(0, item, t, head));
    }
    kernels.delta_rule_backward({
        .tokens = tokens,
        .key_size = static_cast<int>(key_size),
        .value_size = static_cast<int>(value_size),
        .queries = queries,
        .keys = keys,
        .decays = decays,
        .betas = betas,
        .values = floats(p.values.row(item, 0, head)),
        .grad = floats(p.out.row(item, 0, head)),
        .state = floats(p.state.row(item, head, 0)),
        .new_state_grad = floats(p.new_state.row(item, head, 0)),
        .to_queries = floats(to.queries.row(item, 0, head)),
        .to_keys = floats(to.keys.row(item, 0, head)),
        .to_values = floats(to.values.row(item, 0, head)),
        .to_log_decays = floats(to.log_decays.row(0, item, 0, head)),
        .to_betas = floats(to.betas.row(0, item, 0, head)),
        .to_state = floats(to.state.row(item, head, 0)),
        .value_stride = p.values.strides[1] / size_of(Dtype::kFloat32),
        .grad_stride = heads * value_size,
        .to_key_stride = heads * key_size,
        .factor_stride = heads,
        .errors = take(tokens * value_size),
        .scratch = own,
    });
    const auto through_norm = [&](Row grad, Row x, float* gain) {
      kernels.rms_norm_backward(grad, grad, x, row_of(gain), key_size, 1e-6f / size, 0);
    };
    for (int64_t t = 0; t < tokens; ++t) {
      through_norm(to.queries.row(item, t, head), p.queries.row(item, t, head / group), query_gain);
      through_norm(to.keys.row(item, t, head), p.keys.row(item, t, head / group), key_gain);
    }
  });
}

void selective_scan_backward(const Machine& machine, const ScanGradients& to, const SelectiveScan& p) {
  check(p);
  const int64_t batch = p.x.shape[0], tokens = p.x.shape[1], heads = p.x.shape[2], channels = p.x.shape[3];
  const int64_t groups = p.writes.shape[2], size = p.writes.width(), parts = to.writes.shape[1];
  require(parts % groups == 0 && is_dense_float32(to.x, p.x.shape) && is_dense_float32(to.steps, p.steps.shape) &&
              is_dense_float32(to.rates, {1, batch, heads, size}) &&
              is_dense_float32(to.writes, {batch, parts, tokens, size}) &&
              is_dense_float32(to.reads, to.writes.shape) && is_dense_float32(to.state, p.state.shape),
          "the gradients of a selective scan do not fit its tensors");
  const Threads threads = machine.threads.limited(batch * parts, 1);
  const int64_t per_worker = round_up(scan_gradient_scratch(tokens, channels, size), kWidestVector);
  const Scratch<float> scratch(threads.count * per_worker);
  threads.run(batch * parts, [&](int64_t task, int worker) {
    const int64_t item = task / parts, part = task % parts;
    float *to_writes = floats(to.writes.row(item, part, 0)), *to_reads = floats(to.reads.row(item, part, 0));
    std::fill_n(to_writes, tokens * size, 0.0f), std::fill_n(to_reads, tokens * size, 0.0f);
    for (int64_t head = heads * part / parts; head < heads * (part + 1) / parts; ++head) {
      machine.set.layers->selective_scan_backward({
          .scan = tile_of(p, item, head),
          .grad = floats(p.out.row(item, 0, head)),
          .to_x = floats(to.x.row(item, 0, head)),
          .to_steps = floats(to.steps.row(0, item, 0, head)),
          .to_rates = floats(to.rates.row(0, item, head)),
          .to_writes = to_writes,
          .to_reads = to_reads,
          .to_state = floats(to.state.row(item, head, 0)),
          .scratch = scratch.data() + worker * per_worker,
      });
    }
  });
}

}  // namespace tg
