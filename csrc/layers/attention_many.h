// Attention for many queries, block by block with a running softmax (Dao et al., FlashAttention). Each query has a
// lane, so the softmax never sums across lanes, and both matmuls broadcast from the keys and values as they lie.
#pragma once

#include "layers/panels.h"

namespace tg::TG_ISA {

// The kPanelQueries rows of a tile from `first_row`, and their running softmax.
class Queries {
 public:
  // `memory` holds a panel for each element of a key and of a value, and `scratch` kLanes queries and 3 floats more.
  void start(const AttentionTile& tile, int first_row, QueryPanel* memory, float* scratch) {
    first_row_ = first_row, rows_ = at_most(tile.rows - first_row, kPanelQueries);
    queries_ = memory, sums_ = memory + tile.key_size;
    const Row* rows = tile.queries + first_row;
    for (int row = 0; row < rows_; ++row) prefetch_on(rows[row].data, tile.key_size * item_size(rows[row].dtype));
    std::memset(static_cast<void*>(sums_), 0, tile.value_size * sizeof(QueryPanel));
    for (int v = 0; v < kQueryVectors; ++v) {
      for (int lane = 0, row = v * kLanes; lane < kLanes; ++lane, ++row) {
        const Row query = rows[at_most(row, rows_ - 1)];  // Nobody reads the results of the spare lanes.
        to_floats(query.data, query.dtype, tile.key_size, scratch + lane * tile.key_size);
      }
      for (int i = 0; i < tile.key_size; i += 4) {
        const Quad quad = load_transposed(scratch + i, tile.key_size * sizeof(float));
        TG_UNROLL
        for (int j = 0; j < 4; ++j) {
          if (i + j < tile.key_size) queries_[i + j][v] = as_floats(quad[j]) * tile.scale;
        }
      }
      largest_[v] = kLowestScore, total_[v] = 0.0f;
    }
  }

  // Takes in `count` keys and values from `first` on, which have been widened to float32.
  void meet(const AttentionTile& tile, int64_t first, int count, const float* keys, const float* values) {
    QueryPanel scores[kManyQueryKeys], kept;
    multiply_all(scores, count, nullptr, keys, tile.key_size, 1, queries_, tile.key_size);
    for (int key = 0; tile.softcap != 0 && key < count; ++key) {
      for (Floats& score : scores[key].items) score = soft_capped(score, tile.softcap);
    }
    for (int lane = 0; lane < rows_; ++lane) hide(tile.visible[first_row_ + lane], lane, first, count, scores);
    for (int v = 0; v < kQueryVectors; ++v) {
      Floats largest = largest_[v], total = 0.0f;
      for (int key = 0; key < count; ++key) largest = maximum(largest, scores[key][v]);
      for (int key = 0; key < count; ++key) total = total + (scores[key][v] = exponential(scores[key][v] - largest));
      kept[v] = exponential(largest_[v] - largest);
      largest_[v] = largest, total_[v] = multiply_add(total_[v], kept[v], total);
    }
    multiply_all(sums_, tile.value_size, &kept, values, 1, tile.value_size, scores, count);
  }

  void finish(const AttentionTile& tile) {
    const int size = tile.value_size, in_quads = size / 4 * 4;
    for (int v = 0; v * kLanes < rows_; ++v) {
      const int row = first_row_ + v * kLanes;
      store(tile.largest + row, largest_[v]), store(tile.total + row, total_[v]);
      for (int i = 0; i < in_quads; i += 4) {
        const Quad quad = quad_of([&](auto j) { return as_words(sums_[i + j][v]); });
        store_transposed(tile.sums + row * size + i, quad, size * sizeof(float));
      }
    }
    for (int i = in_quads; i < size; ++i) {
      for (int lane = 0; lane < rows_; ++lane) tile.sums[(first_row_ + lane) * size + i] = lane_of(sums_[i], lane);
    }
  }

 private:
  int first_row_, rows_;
  QueryPanel *queries_, *sums_;
  QueryPanel largest_, total_;
};

inline void attend_many(const AttentionTile& tile) {
  const int size = tile.key_size + tile.value_size, count = static_cast<int>(divide_up(tile.rows, kPanelQueries));
  float* keys = tile.scratch + kManyQueries * size;
  float* values = keys + kManyQueryKeys * tile.key_size;
  Queries panels[kManyQueries / kPanelQueries];
  for (int i = 0; i < count; ++i)
    panels[i].start(tile, i * kPanelQueries, reinterpret_cast<QueryPanel*>(tile.scratch) + i * size, keys);
  for (int64_t first = tile.first; first < tile.end; first += kManyQueryKeys) {
    const int block = at_most(tile.end - first, kManyQueryKeys);
    for (int i = 0; i < block; ++i) {
      const char* key = tile.keys.data + (first + i) * tile.key_stride;
      const char* value = tile.values.data + (first + i) * tile.value_stride;
      to_floats(key, tile.keys.dtype, tile.key_size, keys + i * tile.key_size);
      to_floats(value, tile.values.dtype, tile.value_size, values + i * tile.value_size);
      prefetch_on(ahead(key, kManyQueryKeys * tile.key_stride), 2 * tile.key_size);
      prefetch_on(ahead(value, kManyQueryKeys * tile.value_stride), 2 * tile.value_size);
    }
    for (int i = 0; i < count; ++i) panels[i].meet(tile, first, block, keys, values);
  }
  for (int i = 0; i < count; ++i) panels[i].finish(tile);
}

}  // namespace tg::TG_ISA
