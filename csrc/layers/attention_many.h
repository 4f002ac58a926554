// Attention for many queries, block by block with a running softmax (Dao et al., FlashAttention). Each query has a
// lane, so the softmax never sums across lanes, and both matmuls broadcast from the keys and values as they lie.
#pragma once

#include "layers/panels.h"

namespace tg::TG_ISA {

// The kPanelQueries rows of a tile from `first_row`, and their running softmax.
class Queries {
 public:
  // `memory` holds a panel for each element of a key and of a value.
  void start(const AttentionTile& tile, int first_row, QueryPanel* memory, float* row) {
    first_row_ = first_row, rows_ = at_most(tile.rows - first_row, kPanelQueries);
    queries_ = memory, sums_ = memory + tile.key_size;
    std::memset(static_cast<void*>(memory), 0, (tile.key_size + tile.value_size) * sizeof(QueryPanel));
    for (int lane = 0; lane < rows_; ++lane) {
      to_floats(tile.queries[first_row + lane].data, tile.queries[first_row + lane].dtype, tile.key_size, row);
      for (int i = 0; i < tile.key_size; ++i) lane_of(queries_[i], lane) = row[i] * tile.scale;
    }
    for (int v = 0; v < kQueryVectors; ++v) largest_[v] = kLowestScore, total_[v] = 0.0f;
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
    for (int lane = 0; lane < rows_; ++lane) {
      const int row = first_row_ + lane;
      tile.largest[row] = lane_of(largest_, lane), tile.total[row] = lane_of(total_, lane);
      for (int i = 0; i < tile.value_size; ++i) tile.sums[row * tile.value_size + i] = lane_of(sums_[i], lane);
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
      for (int line = 0; line < 2 * tile.key_size; line += kCacheLine)
        prefetch_to_l2(ahead(key, kManyQueryKeys * tile.key_stride + line));
      for (int line = 0; line < 2 * tile.value_size; line += kCacheLine)
        prefetch_to_l2(ahead(value, kManyQueryKeys * tile.value_stride + line));
    }
    for (int i = 0; i < count; ++i) panels[i].meet(tile, first, block, keys, values);
  }
  for (int i = 0; i < count; ++i) panels[i].finish(tile);
}

}  // namespace tg::TG_ISA
