// The gradients of one head under Mamba's recurrence: a sweep forward for the state, and one back for its gradient.
//
// A decay's gradient is the product of those two, which never meet. From one token to the one before, it gains a read
// and loses a write. States that are kept every kScanSegment tokens stop the rounding errors of that sum from growing.
#pragma once

#include "layers/rows.h"

namespace tg::TG_ISA {

class ScanSweeps {
 public:
  explicit ScanSweeps(const ScanGradient& head)
      : h_(head),
        s_(head.scan),
        cells_(s_.channels * s_.size),
        decays_(head.scratch),
        to_decays_(decays_ + s_.size),
        to_writes_(to_decays_ + s_.size),
        to_reads_(to_writes_ + s_.size),
        states_(to_reads_ + s_.tokens * s_.size) {}

  void forward() const {
    std::memset(to_reads_, 0, s_.tokens * s_.size * sizeof(float));
    for (int64_t token = 0; token < s_.tokens; ++token) {
      float* state = state_of(token);
      if (token % kScanSegment == 0) std::memcpy(state, token ? state - cells_ : s_.state, cells_ * sizeof(float));
      const float step = set_decays(token);
      const Row writes = row(s_.writes, token), to_reads = float_row(to_reads_ + token * s_.size);
      const float *x = s_.x + token * s_.token_stride, *grad = h_.grad + token * s_.token_stride;
      for_each_vector(s_.size, [&](Lanes at) TG_INLINE_LAMBDA {
        const Floats decay = at.of(float_row(decays_)), written = at.of(writes) * step;
        Floats sum = 0.0f;
        for (int64_t channel = 0; channel < s_.channels; ++channel) {
          const Row cells = float_row(state + channel * s_.size);
          const Floats updated = multiply_add(at.of(cells), decay, written * x[channel]);
          at.set(cells, updated);
          sum = multiply_add(updated, grad[channel], sum);
        }
        at.set(to_reads, sum);
      });
    }
  }

  void backward() const {
    std::memset(h_.to_rates, 0, s_.size * sizeof(float));
    for (int64_t token = s_.tokens - 1; token >= 0; --token) {
      if (token == s_.tokens - 1 || (token + 1) % kScanSegment == 0) meet(state_of(token));
      const float step = set_decays(token);
      pass_back(token, step);
      Floats to_step = 0.0f;
      for_each_vector(s_.size, [&](Lanes at) TG_INLINE_LAMBDA {
        const auto add = [&](Row to, Floats values) TG_INLINE_LAMBDA { at.set(to, at.of(to) + values); };
        const Floats to_write = at.of(float_row(to_writes_)), to_read = at.of(float_row(to_reads_ + token * s_.size));
        const Floats through_write = to_write * at.of(row(s_.writes, token));
        add(float_row(to_decays_), to_read * at.of(row(s_.reads, token)) - through_write * step);
        const Floats to_decay = at.of(float_row(to_decays_));
        add(float_row(h_.to_rates), to_decay * step);
        add(float_row(h_.to_writes + token * s_.size), to_write * step);
        add(float_row(h_.to_reads + token * s_.size), to_read);
        to_step = to_step + multiply_add(to_decay, rates(at), through_write);
      });
      h_.to_steps[token * s_.step_stride] = sum_lanes(to_step);
    }
  }

 private:
  // The state after the token's segment, once the forward sweep has passed it.
  float* state_of(int64_t token) const { return states_ + token / kScanSegment * cells_; }
  Row row(const float* rows, int64_t token) const { return float_row(rows + token * s_.group_stride); }
  TG_INLINE Floats rates(Lanes at) const { return s_.has_one_rate ? Floats(*s_.rates) : at.of(float_row(s_.rates)); }

  // Returns the token's step.
  float set_decays(int64_t token) const {
    const float step = s_.steps[token * s_.step_stride];
    for_each_vector(s_.size, [&](Lanes at) { at.set(float_row(decays_), exponential(rates(at) * step)); });
    return step;
  }

  // Finds the gradient of the next token's decays, from the state before it.
  void meet(const float* state) const {
    for_each_vector(s_.size, [&](Lanes at) {
      Floats sum = 0.0f;
      for (int64_t start = 0; start < cells_; start += s_.size)
        sum = multiply_add(at.of(float_row(state + start)), at.of(float_row(h_.to_state + start)), sum);
      at.set(float_row(to_decays_), sum);
    });
  }

  // Takes the state's gradient to before the token. Fills `to_x`, and `to_writes_` but for the step.
  void pass_back(int64_t token, float step) const {
    const Row writes = row(s_.writes, token), reads = row(s_.reads, token);
    const Row decays = float_row(decays_), to_writes = float_row(to_writes_);
    std::memset(to_writes_, 0, s_.size * sizeof(float));
    for (int64_t channel = 0, place = token * s_.token_stride; channel < s_.channels; ++channel, ++place) {
      const Row cells = float_row(h_.to_state + channel * s_.size);
      const Floats grad = h_.grad[place], x = s_.x[place];
      Floats sum = 0.0f;
      for_each_vector(s_.size, [&](Lanes at) TG_INLINE_LAMBDA {
        const Floats to_cells = multiply_add(at.of(reads), grad, at.of(cells));
        sum = multiply_add(to_cells, at.of(writes), sum);
        at.set(to_writes, multiply_add(to_cells, x, at.of(to_writes)));
        at.set(cells, to_cells * at.of(decays));
      });
      h_.to_x[place] = sum_lanes(sum) * step;
    }
  }

  const ScanGradient& h_;
  const ScanTile& s_;
  int64_t cells_;
  float *decays_, *to_decays_, *to_writes_;  // of one token. The second is by the decays' logarithms.
  float *to_reads_, *states_;
};

inline void selective_scan_backward(const ScanGradient& head) {
  const ScanSweeps sweeps(head);
  sweeps.forward();
  sweeps.backward();
}

}  // namespace tg::TG_ISA
