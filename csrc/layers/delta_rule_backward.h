// The gradients of one head under the gated delta rule. No token's state is kept.
//
// A token decays the state S, finds the `error = value - key @ S`, adds `outer(key, beta * error)` and gives
// `query @ S`. The gradient of S obeys a like recurrence from the last token back, in which S has no part. So two
// sweeps find each token's error and its gradient. Two more, on the transposed matrices, find the gradients of the
// queries and keys. In each sweep the columns do not meet, and a few of them stay in the L1 cache.
#pragma once

#include "layers/delta_rule.h"

namespace tg::TG_ISA {

using Columns = Array<Floats, kDeltaVectors>;

// Some columns of a state or of its gradient.
class StateBlock {
 public:
  StateBlock(float* memory, int rows, int start, int columns)
      : cells_(reinterpret_cast<Columns*>(memory)), rows_(rows), start_(start), count_(columns - start) {}

  // The block's part of a row.
  TG_INLINE Columns read(const float* row, float factor = 1) const {
    Columns values;
    each_vector([&](int v, Lanes at) TG_INLINE_LAMBDA { values[v] = at.of(float_row(row)) * factor; });
    return values;
  }
  TG_INLINE void write(float* row, const Columns& values) const {
    each_vector([&](int v, Lanes at) TG_INLINE_LAMBDA { at.set(float_row(row), values[v]); });
  }
  TG_INLINE void add_to(float* row, const Columns& values, float factor) const {
    each_vector([&](int v, Lanes at) TG_INLINE_LAMBDA {
      at.set(float_row(row), multiply_add(values[v], factor, at.of(float_row(row))));
    });
  }

  // Takes its cells from `matrix`, or zeros from a null one.
  void load(const float* matrix, int64_t row_stride, int64_t column_stride) {
    std::memset(static_cast<void*>(cells_), 0, rows_ * sizeof(Columns));
    for (int i = 0; matrix && i < rows_; ++i) {
      for (int j = 0; j < at_most(count_, kDeltaVectors * kLanes); ++j)
        reinterpret_cast<float*>(cells_ + i)[j] = matrix[i * row_stride + (start_ + j) * column_stride];
    }
  }
  const Columns& row(int i) const { return cells_[i]; }

  // Decays the block, adds `outer(down[n], across[n])` for each n, and returns `asked[n] @ block` for each n.
  template <int Writes, int Reads>
  TG_INLINE Array<Columns, Reads> step(float decay, const Array<const float*, Writes>& down,
                                       const Array<Columns, Writes>& across, const Array<const float*, Reads>& asked) {
    Array<Columns, Reads> found = {};
    const Floats kept = decay;
    for (int i = 0, rows = rows_; i < rows; ++i) {
      Floats written[Writes], weights[Reads];
      for (int n = 0; n < Writes; ++n) written[n] = down[n][i];
      for (int n = 0; n < Reads; ++n) weights[n] = asked[n][i];
      Columns& cells = cells_[i];
      TG_UNROLL
      for (int v = 0; v < kDeltaVectors; ++v) {
        Floats cell = cells[v] * kept;
        for (int n = 0; n < Writes; ++n) cell = multiply_add(across[n][v], written[n], cell);
        for (int n = 0; n < Reads; ++n) found[n][v] = multiply_add(cell, weights[n], found[n][v]);
        cells[v] = cell;
      }
    }
    return found;
  }

 private:
  template <class Body>
  TG_INLINE void each_vector(Body body) const {
    TG_UNROLL
    for (int v = 0; v < kDeltaVectors; ++v) {
      const int left = count_ - v * kLanes;
      body(v, Lanes{start_ + (left > 0 ? v * kLanes : 0), left > 0 ? at_most(left, kLanes) : 0});
    }
  }

  Columns* cells_;
  int rows_, start_, count_;
};

TG_INLINE float dot(const float* a, const float* b, int64_t count) {
  Floats sum = 0.0f;
  for_each_vector(count, [&](Lanes at) { sum = multiply_add(at.of(float_row(a)), at.of(float_row(b)), sum); });
  return sum_lanes(sum);
}

class DeltaSweeps {
 public:
  explicit DeltaSweeps(const DeltaGradient& head) : h_(head), last_(head.tokens - 1) {}

  // Fills `errors`.
  TG_NOINLINE void find_errors(int start) const {
    StateBlock state(h_.scratch, h_.key_size, start, h_.value_size);
    state.load(h_.state, h_.value_size, 1);
    Columns recalled = state.step<1, 1>(1, {key(0)}, {}, {key(0)})[0];
    for (int64_t t = 0; t <= last_; ++t) {
      state.write(error(t), state.read(h_.values + t * h_.value_stride));
      state.add_to(error(t), recalled, -h_.decays[t]);
      recalled = state.step<1, 1>(h_.decays[t], {key(t)}, {state.read(error(t), h_.betas[t])}, {key(next(t))})[0];
    }
  }

  // Fills `to_state`, and `to_values` with the gradient of each `beta * error`.
  TG_NOINLINE void find_change_gradients(int start) const {
    StateBlock grad(h_.scratch, h_.key_size, start, h_.value_size);
    grad.load(h_.new_state_grad, h_.value_size, 1);
    for (int64_t t = last_; t >= 0; --t) {
      const Columns recall = t < last_ ? grad.read(change_grad(t + 1), recall_factor(t + 1)) : Columns{};
      grad.write(change_grad(t), grad.step<2, 1>(decay_after(t), {key(next(t)), query(t)},
                                                 {recall, grad.read(out_grad(t))}, {key(t)})[0]);
    }
    grad.step<1, 1>(h_.decays[0], {key(0)}, {grad.read(change_grad(0), recall_factor(0))}, {key(0)});
    for (int i = 0; i < h_.key_size; ++i) grad.write(h_.to_state + i * h_.value_size, grad.row(i));
  }

  // Fills `to_queries`, and `to_keys` with what the keys get for recalling.
  TG_NOINLINE void follow_readers(int start) const {
    StateBlock state(h_.scratch, h_.value_size, start, h_.key_size);
    state.load(h_.state, 1, h_.value_size);
    Columns recall = state.step<1, 1>(1, {error(0)}, {}, {change_grad(0)})[0];
    for (int64_t t = 0; t <= last_; ++t) {
      state.write(to_key(t), Columns{});
      state.add_to(to_key(t), recall, recall_factor(t));
      const auto found = state.step<1, 2>(h_.decays[t], {error(t)}, {state.read(key(t), h_.betas[t])},
                                          {out_grad(t), change_grad(next(t))});
      state.write(to_query(t), found[0]);
      recall = found[1];
    }
  }

  // Adds to `to_keys` what they get for writing.
  TG_NOINLINE void follow_writers(int start) const {
    StateBlock grad(h_.scratch, h_.value_size, start, h_.key_size);
    grad.load(h_.new_state_grad, 1, h_.value_size);
    for (int64_t t = last_; t >= 0; --t) {
      const Columns recall = t < last_ ? grad.read(key(t + 1), recall_factor(t + 1)) : Columns{};
      const auto found = grad.step<2, 1>(decay_after(t), {change_grad(next(t)), out_grad(t)},
                                         {recall, grad.read(query(t))}, {error(t)});
      grad.add_to(to_key(t), found[0], h_.betas[t]);
    }
  }

  // A decay scales all that was written before it, for all that read later. So from one token's to the next, its
  // gradient gains a value and loses a query.
  void finish() const {
    double to_decay = h_.state ? dot(h_.state, h_.to_state, int64_t{h_.key_size} * h_.value_size) : 0;
    for (int64_t t = 0; t <= last_; ++t) {
      float* to_value = change_grad(t);
      h_.to_log_decays[t * h_.factor_stride] = static_cast<float>(to_decay);
      h_.to_betas[t * h_.factor_stride] = dot(to_value, error(t), h_.value_size);
      for (int i = 0; i < h_.value_size; ++i) to_value[i] *= h_.betas[t];
      to_decay += dot(to_value, h_.values + t * h_.value_stride, h_.value_size);
      to_decay -= dot(to_query(t), query(t), h_.key_size);
    }
  }

 private:
  int64_t next(int64_t t) const { return t < last_ ? t + 1 : t; }
  float decay_after(int64_t t) const { return t < last_ ? h_.decays[t + 1] : 1; }
  // From the gradient of `beta * error` to that of `key @ S`, before the decay.
  float recall_factor(int64_t t) const { return -h_.betas[t] * h_.decays[t]; }
  const float* query(int64_t t) const { return h_.queries + t * h_.key_size; }
  const float* key(int64_t t) const { return h_.keys + t * h_.key_size; }
  const float* out_grad(int64_t t) const { return h_.grad + t * h_.grad_stride; }
  float* error(int64_t t) const { return h_.errors + t * h_.value_size; }
  float* change_grad(int64_t t) const { return h_.to_values + t * h_.grad_stride; }
  float* to_query(int64_t t) const { return h_.to_queries + t * h_.to_key_stride; }
  float* to_key(int64_t t) const { return h_.to_keys + t * h_.to_key_stride; }

  const DeltaGradient& h_;
  int64_t last_;
};

inline void delta_rule_backward(const DeltaGradient& head) {
  const DeltaSweeps sweeps(head);
  for (int start = 0; start < head.value_size; start += kDeltaVectors * kLanes)
    sweeps.find_errors(start), sweeps.find_change_gradients(start);
  for (int start = 0; start < head.key_size; start += kDeltaVectors * kLanes)
    sweeps.follow_readers(start), sweeps.follow_writers(start);
  sweeps.finish();
}

}  // namespace tg::TG_ISA
