// The gradients of one head's attention, a panel of queries at a time.
//
// A panel's weights over all its keys are computed again and kept, so the forward pass has to save nothing.
#pragma once

#include "layers/elementwise.h"
#include "layers/panels.h"

namespace tg::TG_ISA {

// One of attention's two products, of queries with keys or of weights with values. Each has a matrix with a row for
// each key, and meets it with a panel of rows that belong to queries: the queries, or the gradient of their output.
class KeyProduct {
 public:
  // Takes its memory from the front of `free`.
  KeyProduct(Rows matrix, int64_t keys, int size, QueryPanel*& free)
      : keys_(keys), size_(size), pieces_(static_cast<int>(divide_up(size, kPanelQueries))) {
    const auto take = [&](int64_t count) { return (free += count) - count; };
    matrix_ = reinterpret_cast<float*>(take(keys * pieces_));
    gradient_ = take(pieces_ * keys);
    by_lane_ = take(size), by_row_ = take(pieces_ * kPanelQueries), row_ = take(pieces_);
    std::memset(static_cast<void*>(gradient_), 0, (free - gradient_) * sizeof(QueryPanel));
    for (int64_t key = 0; key < keys; ++key) copy_row(float_row(matrix_ + key * size), row_at(matrix, key), size);
  }

  void load_panel(Rows rows, int64_t first, int count, float scale) {
    count_ = count;
    if (count < kPanelQueries) std::memset(static_cast<void*>(by_lane_), 0, size_ * sizeof(QueryPanel));
    for (int lane = 0; lane < count; ++lane) {
      copy_row(float_row(row()), row_at(rows, first + lane), size_);
      for (int i = 0; i < size_; ++i) lane_of(by_lane_[i], lane) = row()[i] *= scale;
      for (int piece = 0; piece < pieces_; ++piece) by_row_[piece * kPanelQueries + lane] = row_[piece];
    }
  }

  // The dot product of each of the panel's rows with each of `count` keys' rows.
  void multiply(QueryPanel* out, int64_t first, int count) const {
    multiply_all(out, count, nullptr, matrix_ + first * size_, size_, 1, by_lane_, size_);
  }

  // Adds the panel's rows to the gradient of each of `count` keys' rows, with the weights of that key.
  void add_gradient(const QueryPanel* weights, int64_t first, int count) {
    for (int piece = 0; piece < pieces_; ++piece) {
      multiply_all(gradient_ + piece * keys_ + first, count, &ones_, reinterpret_cast<const float*>(weights),
                   kPanelQueries, 1, by_row_ + piece * kPanelQueries, count_);
    }
  }

  // Writes, for each lane, the weighted sum of `count` keys' rows. The panel is lost.
  void store_sums(Rows out, int64_t first_row, const QueryPanel* weights, int64_t first, int count, float scale) {
    std::memset(static_cast<void*>(by_lane_), 0, size_ * sizeof(QueryPanel));
    for (int key = 0; key < count; key += kManyQueryKeys) {
      multiply_all(by_lane_, size_, &ones_, matrix_ + (first + key) * size_, 1, size_, weights + key,
                   at_most(count - key, kManyQueryKeys));
    }
    for (int lane = 0; lane < count_; ++lane) {
      for (int i = 0; i < size_; ++i) row()[i] = lane_of(by_lane_[i], lane) * scale;
      copy_row(row_at(out, first_row + lane), float_row(row()), size_);
    }
  }

  void store_gradient(Rows out) {
    for (int64_t key = 0; key < keys_; ++key) {
      for (int piece = 0; piece < pieces_; ++piece) row_[piece] = gradient_[piece * keys_ + key];
      copy_row(row_at(out, key), float_row(row()), size_);
    }
  }

 private:
  static Row row_at(Rows rows, int64_t index) { return after_bytes(rows.first, index * rows.stride); }
  static QueryPanel all_ones() {
    QueryPanel panel;
    for (Floats& vector : panel.items) vector = 1.0f;
    return panel;
  }
  float* row() { return reinterpret_cast<float*>(row_); }

  const QueryPanel ones_ = all_ones();
  int64_t keys_;
  int size_, pieces_;  // a row is cut into pieces as wide as a panel
  int count_ = 0;      // of the panel's rows
  float* matrix_;
  QueryPanel* gradient_;  // [pieces][keys]
  QueryPanel* by_lane_;   // the panel as [size], with a lane for each row
  QueryPanel* by_row_;    // and as [pieces][rows]
  QueryPanel* row_;       // room for one row
};

// Turns scores into their softmax, and the gradients of those weights into the scores'.
inline void through_softmax(QueryPanel* scores, QueryPanel* grads, int count, float sink) {
  for (int v = 0; v < kQueryVectors; ++v) {
    Floats largest = maximum(sink, kLowestScore), mean = 0.0f;
    for (int key = 0; key < count; ++key) largest = maximum(largest, scores[key][v]);
    Floats total = exponential(Floats(sink) - largest);
    for (int key = 0; key < count; ++key) {
      const Floats weight = scores[key][v] = exponential(scores[key][v] - largest);
      total = total + weight, mean = multiply_add(weight, grads[key][v], mean);
    }
    const Floats share = blend(total < Floats(0.5f), 0.0f, Floats(1.0f) / total);  // less than 1 only without keys
    mean = mean * share;
    for (int key = 0; key < count; ++key) {
      scores[key][v] = scores[key][v] * share;
      grads[key][v] = scores[key][v] * (grads[key][v] - mean);
    }
  }
}

// Applies a soft cap to scores, and notes its slope at each.
inline void cap_scores(QueryPanel* scores, QueryPanel* slopes, int count, float cap) {
  for (int n = 0; n < count * kQueryVectors; ++n) {
    Floats& score = scores[n / kQueryVectors][n % kQueryVectors];
    score = soft_capped(score, cap);
    slopes[n / kQueryVectors][n % kQueryVectors] = multiply_add(score * score, -1 / (cap * cap), 1.0f);
  }
}

inline void attend_backward(const HeadGradient& head) {
  QueryPanel* scores = reinterpret_cast<QueryPanel*>(head.scratch);
  QueryPanel *grads = scores + head.key_count, *slopes = grads + head.key_count, *free = slopes + head.key_count;
  KeyProduct keys(head.keys, head.key_count, head.key_size, free);
  KeyProduct values(head.values, head.key_count, head.value_size, free);
  for (int64_t query = 0; query < head.query_count; query += kPanelQueries) {
    const int rows = at_most(head.query_count - query, kPanelQueries);
    const Visible* visible = head.visible + query;
    int64_t first = head.key_count, end = 0;
    for (const Visible* run = visible; run < visible + rows; ++run) {
      if (run->first < run->end && run->first < first) first = run->first;
      if (run->first < run->end && run->end > end) end = run->end;
    }
    const int count = static_cast<int>(end > first ? end - first : 0);

    keys.load_panel(head.queries, query, rows, head.scale);
    values.load_panel(head.grad, query, rows, 1);
    keys.multiply(scores, first, count);
    values.multiply(grads, first, count);
    if (head.softcap != 0) cap_scores(scores, slopes, count, head.softcap);
    for (int lane = 0; lane < rows; ++lane) hide(visible[lane], lane, first, count, scores);
    through_softmax(scores, grads, count, head.sink);
    for (int key = 0; head.softcap != 0 && key < count; ++key) {
      for (int v = 0; v < kQueryVectors; ++v) grads[key][v] = grads[key][v] * slopes[key][v];
    }
    values.add_gradient(scores, first, count);
    keys.add_gradient(grads, first, count);
    keys.store_sums(head.to_queries, query, grads, first, count, head.scale);
  }
  keys.store_gradient(head.to_keys);
  values.store_gradient(head.to_values);
}

}  // namespace tg::TG_ISA
