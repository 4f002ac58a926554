#include "layers.h"

#include <cmath>
#include <cstring>
#include <string>
#include <tuple>

namespace tg {
namespace {

// Calls `kernel` with the matching rows of the tensors, which have the first one's leading dimensions.
template <class Kernel, class... Others>
void for_each_row(const Machine& machine, Kernel kernel, const Tensor& first, const Others&... others) {
  const int64_t rows = first.rows(), per_task = divide_up(kValuesPerThread / 2, first.width());
  const Shape& shape = first.shape;
  machine.threads.limited(rows * first.width(), kValuesPerThread)
      .run(divide_up(rows, per_task), [&](int64_t task, int) {
        for (int64_t n = task * per_task; n < std::min(rows, (task + 1) * per_task); ++n) {
          const int64_t i = n / (shape[1] * shape[2]), j = n / shape[2] % shape[1], k = n % shape[2];
          kernel(first.row(i, j, k), others.row(i, j, k)...);
        }
      });
}

// The same for a kernel that takes the rows, their length and then `settings`.
template <class Kernel, class... Tensors, class... Settings>
void map_rows(const Machine& machine, Kernel kernel, const Tensor& out, std::tuple<Tensors...> inputs,
              Settings... settings) {
  const auto call = [&](auto... rows) { kernel(rows..., out.width(), settings...); };
  std::apply([&](const auto&... each) { for_each_row(machine, call, out.as_rows(), each.as_rows(out.shape)...); },
             inputs);
}

bool fits_float16(Row row, int64_t count) {
  const auto* values = reinterpret_cast<const float*>(row.data);
  int32_t overflows = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int32_t is_large = std::abs(values[i]) >= 65520, is_finite = std::abs(values[i]) < HUGE_VALF;
    overflows |= is_large & is_finite;  // with no branch, so that the loop is vectorized
  }
  return !overflows;
}

// Checks the tensors of a loss, and calls `body(token, its logits, its entry of per_token)` for each token.
template <class Body>
void for_each_label(const Machine& machine, const Tensor& per_token, const Tensor& logits,
                    std::span<const int64_t> labels, int64_t ignored, Body body) {
  const int64_t tokens = std::ssize(labels), classes = logits.width();
  require(logits.as_rows().shape == Shape{1, 1, tokens, classes} && is_dense_float32(per_token, {1, 1, 1, tokens}),
          "the labels do not fit the logits");
  for (const int64_t label : labels) {
    if (label != ignored && (label < 0 || label >= classes))
      throw std::out_of_range("the label " + std::to_string(label) + " is out of range for " + std::to_string(classes) +
                              " classes");
  }
  machine.threads.limited(tokens * classes, kValuesPerThread).run(tokens, [&](int64_t token, int) {
    body(token, logits.row(0, 0, token), reinterpret_cast<float*>(per_token.data)[token]);
  });
}

}  // namespace

void store(const Machine& machine, const Tensor& out, const Tensor& slots, const Tensor& x) {
  if (!slots) {
    std::atomic<bool> overflows = false;
    const auto copy = [&](Row to, Row from, int64_t count) {
      machine.set.layers->copy(to, from, count);
      if (to.dtype == Dtype::kFloat16 && from.dtype == Dtype::kFloat32 && !fits_float16(from, count)) overflows = true;
    };
    map_rows(machine, copy, out, std::tie(x));
    if (overflows) throw std::overflow_error("a key or a value is too large for the float16 KV cache");
    return;
  }
  require(slots.dtype == Dtype::kInt64 && slots.shape == Shape{1, 1, 1, x.shape[2]}, "each row needs a slot");
  Tensor target = out, source = x;
  target.shape[2] = source.shape[2] = 1;
  for (int64_t i = 0; i < x.shape[2]; ++i) {
    const int64_t slot = *reinterpret_cast<const int64_t*>(slots.row(0, 0, 0, i).data);
    if (slot < 0 || slot >= out.shape[2]) throw std::out_of_range("a slot is out of range");
    target.data = out.row(0, 0, slot).data, source.data = x.row(0, 0, i).data;
    store(machine, target, {}, source);
  }
}

void gated(const Machine& machine, const Tensor& out, const Tensor& gate, const Tensor& up, Activation activation) {
  map_rows(machine, machine.set.layers->gated, out, std::tie(gate, up), activation);
}

void gated_backward(const Machine& machine, const Tensor& to_gate, const Tensor& to_up, const Tensor& grad,
                    const Tensor& gate, const Tensor& up, Activation activation) {
  map_rows(machine, machine.set.layers->gated_backward, to_gate, std::tie(to_up, grad, gate, up), activation);
}

void rms_norm(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& weight, float epsilon,
              float offset) {
  map_rows(machine, machine.set.layers->rms_norm, out, std::tie(x, weight), epsilon, offset);
}

void rms_norm_backward(const Machine& machine, const Tensor& out, const Tensor& grad, const Tensor& x,
                       const Tensor& weight, float epsilon, float offset) {
  map_rows(machine, machine.set.layers->rms_norm_backward, out, std::tie(grad, x, weight), epsilon, offset);
}

void cross_entropy(const Machine& machine, const Tensor& out, const Tensor& logits, std::span<const int64_t> labels,
                   int64_t ignored) {
  for_each_label(machine, out, logits, labels, ignored, [&](int64_t token, Row row, float& loss) {
    loss = labels[token] == ignored ? 0 : machine.set.layers->cross_entropy(row, logits.width(), labels[token]);
  });
}

void cross_entropy_backward(const Machine& machine, const Tensor& out, const Tensor& grad, const Tensor& logits,
                            std::span<const int64_t> labels, int64_t ignored) {
  require(out.as_rows().shape == logits.shape, "the gradient does not fit the logits");
  for_each_label(machine, grad, logits, labels, ignored, [&](int64_t token, Row row, float scale) {
    const Row to = out.row(0, 0, token);
    if (labels[token] == ignored) {
      std::memset(to.data, 0, out.width() * size_of(out.dtype));
    } else {
      machine.set.layers->cross_entropy_backward(to, row, out.width(), labels[token], scale);
    }
  });
}

void hadamard(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& signs, int64_t block,
              bool inverse) {
  const int64_t width = out.width(), rows = out.rows();
  require(block > 0 && (block & (block - 1)) == 0 && width % block == 0,
          "a Hadamard block must be a power of two that divides the width");
  const Tensor to = out.as_rows(), from = x.as_rows(out.shape), flips = signs.as_rows({1, 1, 1, width});
  // A piece of a row stays in the first cache through all its stages.
  const int64_t piece = std::min(width, std::max<int64_t>(block, 1024));
  const int64_t per_task = divide_up(kValuesPerThread / 2, width), room = piece + 2 * kWidestVector;
  const Threads threads = machine.threads.limited(rows * width, kValuesPerThread);
  std::vector<float> scratch(threads.count * room);
  threads.run(divide_up(rows, per_task), [&](int64_t task, int worker) {
    float* own = scratch.data() + worker * room;
    own += (0 - reinterpret_cast<uintptr_t>(own) / sizeof(float)) % kWidestVector;  // to a cache line's start
    for (int64_t n = task * per_task; n < std::min(rows, (task + 1) * per_task); ++n) {
      const int64_t i = n / (to.shape[1] * to.shape[2]), j = n / to.shape[2] % to.shape[1], k = n % to.shape[2];
      for (int64_t start = 0; start < width; start += piece) {
        machine.set.layers->hadamard(to.row(i, j, k, start), from.row(i, j, k, start), flips.row(0, 0, 0, start),
                                     std::min(piece, width - start), block, inverse, own);
      }
    }
  });
}

void rotate(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& cos, const Tensor& sin,
            int64_t half, bool transposed) {
  require(half > 0 && 2 * half <= out.width() && (cos.width() == half || cos.width() == 2 * half),
          "the angles do not fit the rows");
  const Shape angles{out.shape[0], out.shape[1], out.shape[2], cos.width()};
  const LayerKernels& kernels = *machine.set.layers;
  const auto rest = [=](Row row) { return Row{row.data + 2 * half * size_of(row.dtype), row.dtype}; };
  const auto turn = [&](Row to, Row from, Row cosines, Row sines) {
    kernels.rotate(to, from, cosines, sines, half, cos.width() - half, transposed);
    if (2 * half < out.width()) kernels.copy(rest(to), rest(from), out.width() - 2 * half);
  };
  for_each_row(machine, turn, out.as_rows(), x.as_rows(out.shape), cos.as_rows(angles), sin.as_rows(angles));
}

void causal_convolution(const Machine& machine, const Tensor& out, const Tensor& x, const Tensor& weights,
                        const Tensor& bias, const Tensor& history, bool silu) {
  constexpr int64_t kChannels = 512;  // in a task
  const int64_t batch = x.shape[1], channels = x.shape[2], tokens = x.shape[3], taps = weights.width();
  require(x.is_floating() && x.shape[0] == 1 && out.as_rows().shape == Shape{1, batch, tokens, channels} &&
              taps <= kMostTaps && is_dense_float32(weights, {1, 1, channels, taps}) &&
              is_dense_float32(history, {1, batch, channels, taps}),
          "the tensors of a convolution do not fit together");
  const Tensor biases = bias.as_rows({1, 1, 1, channels});
  const int64_t parts = divide_up(channels, kChannels);
  machine.threads.limited(batch * channels * tokens * taps, kValuesPerThread)
      .run(batch * parts, [&](int64_t task, int) {
        const int64_t item = task / parts, first = task % parts * kChannels;
        machine.set.layers->convolve({
            .channels = static_cast<int>(std::min(kChannels, channels - first)),
            .taps = static_cast<int>(taps),
            .tokens = tokens,
            .x = x.row(0, item, first),
            .x_channel_stride = x.strides[2],
            .x_token_stride = x.strides[3],
            .weights = reinterpret_cast<const float*>(weights.row(0, 0, first).data),
            .bias = biases.row(0, 0, 0, first),
            .history = reinterpret_cast<float*>(history.row(0, item, first).data),
            .silu = silu,
            .out = out.row(0, item, 0, first),
            .out_token_stride = out.strides[2],
        });
      });
}

void check(const DeltaRule& p) {
  const int64_t batch = p.values.shape[0], tokens = p.values.shape[1], heads = p.values.shape[2];
  const int64_t value_size = p.values.as_rows().width(), key_heads = p.keys.shape[2], key_size = p.keys.width();
  const Shape key_shape{batch, tokens, key_heads, key_size}, state_shape{batch, heads, key_size, value_size};
  require(heads % key_heads == 0 && p.out.as_rows().shape == p.values.shape && p.keys.as_rows().shape == key_shape &&
              p.queries.as_rows().shape == key_shape && is_dense_float32(p.log_decays, {1, batch, tokens, heads}) &&
              is_dense_float32(p.betas, p.log_decays.shape) && is_dense_float32(p.new_state, state_shape) &&
              (!p.state || is_dense_float32(p.state, state_shape)),
          "the tensors of a delta rule do not fit together");
}

void delta_rule(const Machine& machine, const DeltaRule& p) {
  check(p);
  const int64_t batch = p.values.shape[0], tokens = p.values.shape[1], heads = p.values.shape[2];
  const int64_t value_size = p.values.as_rows().width(), key_heads = p.keys.shape[2], key_size = p.keys.width();

  const LayerKernels& kernels = *machine.set.layers;
  const Threads threads = machine.threads.limited(batch * tokens * heads * key_size * value_size, kValuesPerThread);
  constexpr int64_t kChunk = 128;  // tokens whose queries and keys are prepared at a time
  const int64_t per_worker = round_up(key_size * (kDeltaColumns + 2 * kChunk + 2), kWidestVector);
  const Scratch<float> scratch(threads.count * per_worker);
  threads.run(batch * heads, [&](int64_t task, int worker) {
    const int64_t item = task / heads, head = task % heads, key_head = head / (heads / key_heads);
    float* own = scratch.data() + worker * per_worker;
    float *queries = own + key_size * kDeltaColumns, *keys = queries + key_size * kChunk;
    float *query_gain = keys + key_size * kChunk, *key_gain = query_gain + key_size;
    // An L2 norm is an RMS norm with a gain. Queries are divided by the root of their size once more.
    const auto size = static_cast<float>(key_size);
    std::fill_n(query_gain, key_size, 1 / size), std::fill_n(key_gain, key_size, 1 / std::sqrt(size));
    const auto normalize = [&](float* to, Row from, float* gain) {
      kernels.rms_norm({reinterpret_cast<char*>(to), Dtype::kFloat32}, from,
                       {reinterpret_cast<char*>(gain), Dtype::kFloat32}, key_size, 1e-6f / size, 0);
    };
    auto* new_state = reinterpret_cast<float*>(p.new_state.row(item, head, 0).data);
    for (int64_t first = 0; first < tokens; first += kChunk) {
      const int64_t count = std::min(kChunk, tokens - first);
      float decays[kChunk], betas[kChunk];
      for (int64_t i = 0; i < count; ++i) {
        normalize(queries + i * key_size, p.queries.row(item, first + i, key_head), query_gain);
        normalize(keys + i * key_size, p.keys.row(item, first + i, key_head), key_gain);
        decays[i] = std::exp(*reinterpret_cast<const float*>(p.log_decays.row(0, item, first + i, head).data));
        betas[i] = *reinterpret_cast<const float*>(p.betas.row(0, item, first + i, head).data);
      }
      kernels.delta_rule({
          .tokens = count,
          .key_size = static_cast<int>(key_size),
          .columns = static_cast<int>(value_size),
          .queries = queries,
          .keys = keys,
          .decays = decays,
          .betas = betas,
          .values = p.values.row(item, first, head),
          .out = p.out.row(item, first, head),
          .value_stride = p.values.strides[1],
          .out_stride = p.out.strides[1],
          .state = first ? new_state : reinterpret_cast<const float*>(p.state.row(item, head, 0).data),
          .new_state = new_state,
          .state_stride = value_size,
          .scratch = own,
      });
    }
  });
}

void check(const SelectiveScan& p) {
  const auto [batch, tokens, heads, channels] = p.x.shape;
  const int64_t groups = p.writes.shape[2], size = p.writes.width();
  require(heads % groups == 0 && is_dense_float32(p.x, p.x.shape) && is_dense_float32(p.out, p.x.shape) &&
              is_dense_float32(p.steps, {1, batch, tokens, heads}) &&
              is_dense_float32(p.rates, {1, 1, heads, p.rates.width() == 1 ? 1 : size}) &&
              is_dense_float32(p.writes, {batch, tokens, groups, size}) && is_dense_float32(p.reads, p.writes.shape) &&
              is_dense_float32(p.state, {batch, heads, channels, size}),
          "the tensors of a selective scan do not fit together");
}

ScanTile tile_of(const SelectiveScan& p, int64_t item, int64_t head) {
  const auto floats = [](Row row) { return reinterpret_cast<float*>(row.data); };
  const int64_t heads = p.x.shape[2], groups = p.writes.shape[2], group = head / (heads / groups);
  return {
      .tokens = p.x.shape[1],
      .channels = p.x.width(),
      .size = p.writes.width(),
      .x = floats(p.x.row(item, 0, head)),
      .out = floats(p.out.row(item, 0, head)),
      .steps = floats(p.steps.row(0, item, 0, head)),
      .writes = floats(p.writes.row(item, 0, group)),
      .reads = floats(p.reads.row(item, 0, group)),
      .token_stride = heads * p.x.width(),
      .step_stride = heads,
      .group_stride = groups * p.writes.width(),
      .rates = floats(p.rates.row(0, 0, head)),
      .has_one_rate = p.rates.width() == 1,
      .state = floats(p.state.row(item, head, 0)),
  };
}

void selective_scan(const Machine& machine, const SelectiveScan& p) {
  check(p);
  const int64_t heads = p.x.shape[2], count = p.x.shape[0] * heads, cells = p.x.width() * p.writes.width();
  const int64_t per_task = divide_up(kValuesPerThread / 4, cells);
  machine.threads.limited(count * p.x.shape[1] * cells, kValuesPerThread)
      .run(divide_up(count, per_task), [&](int64_t task, int) {
        for (int64_t n = task * per_task; n < std::min(count, (task + 1) * per_task); ++n)
          machine.set.layers->selective_scan(tile_of(p, n / heads, n % heads));
      });
}

}  // namespace tg
