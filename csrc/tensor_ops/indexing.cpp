// Finding indices, and moving values by them.
#include <cmath>
#include <string>

#include "tensor_ops/runs.h"

namespace tg {
namespace {

// Calls `move(item of the other tensor, item of the indexed one, bytes)` for each index, or for a row that shares one.
template <class Move>
void for_each_index(const Tensor& other, const Tensor& indices, const Tensor& indexed, Move move) {
  require(indices.dtype == Dtype::kInt64 && other.dtype == indexed.dtype, "a kernel's tensor has the wrong dtype");
  const int64_t length = indexed.shape[2], size = size_of(other.dtype);
  const Tensor chosen = indices.broadcast_to(other.shape);
  const Tensor all = indexed.broadcast_to({other.shape[0], other.shape[1], length, other.width()});
  const bool by_rows = chosen.strides[3] == 0 && other.strides[3] == size && all.strides[3] == size;
  for_each_chunk({}, other.shape, [&](const Place& at) {
    for (int64_t l = at.start; l < at.start + at.count; l += by_rows ? at.count : 1) {
      const auto index = read<int64_t>(chosen.row(at.i, at.j, at.k, l).data);
      if (index < -length || index >= length)
        throw std::out_of_range("index " + std::to_string(index) + " is out of range for " + std::to_string(length));
      move(other.row(at.i, at.j, at.k, l).data, all.row(at.i, at.j, index < 0 ? index + length : index, l).data,
           by_rows ? at.count * size : size);
    }
  });
}

}  // namespace

void top_k(const Machine& machine, const Tensor& values, const Tensor& indices, const Tensor& x, Ranking ranking) {
  const int64_t count = values.width();
  require(values.is_floating() && indices.dtype == Dtype::kInt64 && indices.shape == values.shape &&
              count <= x.width() && values.shape == Shape{x.shape[0], x.shape[1], x.shape[2], count},
          "the tensors of a top-k do not fit together");
  std::vector<std::pair<float, int64_t>> ranked(x.width());
  const auto is_before = [](const auto& a, const auto& b) {
    return a.first > b.first || (std::isnan(a.first) && !std::isnan(b.first));
  };
  for_each_whole_row<float>(machine, x, [&](int64_t i, int64_t j, int64_t k, const float* row) {
    for (int64_t l = 0; l < x.width(); ++l) ranked[l] = {row[l], l};
    // torch chooses between the same two algorithms, which decide how ties fall.
    if (count * 64 <= x.width() || ranking == Ranking::kFirstOfTies) {
      std::partial_sort(ranked.begin(), ranked.begin() + count, ranked.end(), is_before);
    } else {
      std::nth_element(ranked.begin(), ranked.begin() + count - 1, ranked.end(), is_before);
      if (ranking == Ranking::kSorted) std::sort(ranked.begin(), ranked.begin() + count - 1, is_before);
    }
    for (int64_t l = 0; l < count; ++l) {
      store_one(machine, values, {i, j, k, l, 1}, ranked[l].first);
      store_one(machine, indices, {i, j, k, l, 1}, ranked[l].second);
    }
  });
}

void search(const Machine& machine, const Tensor& out, const Tensor& sorted, const Tensor& x, bool right) {
  require(!out.is_floating() && !x.is_floating() && out.shape == x.shape,
          "the tensors of a search do not fit together");
  const Tensor rows = sorted.broadcast_to({x.shape[0], x.shape[1], x.shape[2], sorted.width()});
  for_each_whole_row<int64_t>(machine, rows, [&](int64_t i, int64_t j, int64_t k, const int64_t* row) {
    const int64_t* end = row + rows.width();
    for (int64_t l = 0, spare = 0; l < x.width(); ++l) {
      const int64_t value = *run_at<int64_t>(machine, x, {i, j, k, l, 1}).load(&spare);
      const int64_t* found = right ? std::upper_bound(row, end, value) : std::lower_bound(row, end, value);
      store_one<int64_t>(machine, out, {i, j, k, l, 1}, found - row);
    }
  });
}

void take(const Machine&, const Tensor& out, const Tensor& indices, const Tensor& x) {
  for_each_index(out, indices, x, [](char* to, const char* from, int64_t bytes) { std::memcpy(to, from, bytes); });
}

void put(const Machine&, const Tensor& out, const Tensor& indices, const Tensor& x, bool adds) {
  require(!adds || out.dtype == Dtype::kFloat32, "a kernel's tensor has the wrong dtype");
  for_each_index(x, indices, out, [=](const char* from, char* to, int64_t bytes) {
    if (!adds) return static_cast<void>(std::memcpy(to, from, bytes));
    for (int64_t at = 0; at < bytes; at += sizeof(float)) {
      const float total = read<float>(to + at) + read<float>(from + at);
      std::memcpy(to + at, &total, sizeof total);
    }
  });
}

}  // namespace tg
