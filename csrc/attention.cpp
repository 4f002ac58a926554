// Attention as a whole: it cuts the work into tiles, and joins their partial softmaxes.
#include <cmath>
#include <vector>

#include "visibility.h"

namespace tg {
namespace {

constexpr int64_t kMostFewRows = 16;  // beyond these, a lane for each query is faster even if most lanes idle
constexpr int64_t kMostDrafted = 8;   // so many queries take the kernel that one takes, and so get the same bits

float sink_of(const Attention& p, int64_t head) {
  return p.sinks ? *reinterpret_cast<const float*>(p.sinks.row(0, 0, 0, head).data) : -INFINITY;
}

// Consecutive rows of one key head, where the rows are each query's heads in turn, and some of the keys that they see.
struct Task {
  int64_t item, key_head, first_row;
  int rows;
  int64_t first, end;
  int64_t parts = 1;  // in a task with the first of those keys, how many tasks share the rows; otherwise zero
};

class Attender {
 public:
  Attender(const Machine& machine, const Attention& problem)
      : machine_(machine),
        p_(problem),
        group_(p_.queries.shape[1] / p_.keys.shape[1]),
        rows_(group_ * p_.queries.shape[2]),
        value_size_(p_.values.width()),
        is_few_((p_.queries.shape[2] <= kMostDrafted ? group_ : rows_) <= kMostFewRows),
        visibility_(machine, problem) {}

  void run() const {
    const std::vector<Task> tasks = plan();
    int64_t work = 0;
    for (const Task& task : tasks) work += task.rows * (task.end - task.first) * value_size_;
    const Threads threads = machine_.threads.limited(work, kValuesPerThread);
    const int64_t per_worker = (kManyQueries + kManyQueryKeys) * round_up(p_.keys.width() + value_size_, kWidestVector);
    const Scratch<float> scratch(threads.count * per_worker);
    // Few rows are split over the keys, so that even one head has work for every thread, and are joined afterwards.
    const Scratch<float> results((is_few_ ? std::ssize(tasks) : threads.count) * result_size());
    threads.run(std::ssize(tasks), [&](int64_t i, int worker) {
      float* result = results.data() + (is_few_ ? i : worker) * result_size();
      attend(tasks[i], result, scratch.data() + worker * per_worker);
      if (!is_few_) join(tasks[i], result);
    });
    for (int64_t i = 0; is_few_ && i < std::ssize(tasks); i += tasks[i].parts)
      join(tasks[i], results.data() + i * result_size());
  }

 private:
  int tile_rows() const { return is_few_ ? kFewQueries : kManyQueries; }
  // A result has each row's largest score, then their totals, then their sums.
  int64_t result_size() const { return round_up(tile_rows() * (2 + value_size_), kWidestVector); }
  int64_t head_of(const Task& task, int row) const { return task.key_head * group_ + (task.first_row + row) % group_; }
  int64_t query_of(const Task& task, int row) const { return (task.first_row + row) / group_; }
  const Visible& visible(const Task& task, int row) const {
    return visibility_.of(task.item, head_of(task, row), query_of(task, row));
  }

  std::vector<Task> plan() const {
    std::vector<Task> tasks;
    if (!rows_ || !p_.keys.shape[0]) return tasks;
    // Sums start at a tile's first key, so a draft's queries share a tile only if no window has moved between them.
    const int64_t queries = p_.queries.shape[2];
    const bool is_apart =
        queries <= kMostDrafted && visibility_.of(0, 0, 0).first != visibility_.of(0, 0, queries - 1).first;
    const int64_t span = is_apart ? group_ : rows_, per_span = divide_up(span, tile_rows());
    const int64_t key_heads = p_.keys.shape[1], tiles = rows_ / span * per_span;
    for (int64_t n = 0; n < p_.keys.shape[0] * key_heads * tiles; ++n) {
      const int64_t tile = tiles - 1 - n % tiles;  // the longest first
      const int64_t within = tile % per_span * tile_rows(), first_row = tile / per_span * span + within;
      Task task{n / tiles / key_heads,
                n / tiles % key_heads,
                first_row,
                static_cast<int>(std::min<int64_t>(tile_rows(), span - within)),
                p_.keys.shape[2],
                0};
      for (int row = 0; row < task.rows; ++row) {
        const Visible& run = visible(task, row);
        if (run.first < run.end) task.first = std::min(task.first, run.first), task.end = std::max(task.end, run.end);
      }
      task.first = std::min(task.first, task.end);
      const int64_t end = task.end, step = is_few_ ? kFewQueryKeys : p_.keys.shape[2];
      task.parts = std::max<int64_t>(1, divide_up(end - task.first, step));
      do {
        task.end = std::min(end, task.first + step);
        tasks.push_back(task);
        task.first = task.end, task.parts = 0;
      } while (task.first < end);
    }
    return tasks;
  }

  void attend(const Task& task, float* result, float* scratch) const {
    Row queries[kManyQueries];
    Visible runs[kManyQueries];
    for (int row = 0; row < task.rows; ++row) {
      queries[row] = p_.queries.row(task.item, head_of(task, row), query_of(task, row));
      runs[row] = visible(task, row);
    }
    (is_few_ ? machine_.set.layers->attend_few : machine_.set.layers->attend_many)({
        .rows = task.rows,
        .queries = queries,
        .visible = runs,
        .first = task.first,
        .end = task.end,
        .keys = p_.keys.row(task.item, task.key_head, 0),
        .values = p_.values.row(task.item, task.key_head, 0),
        .key_stride = p_.keys.strides[2],
        .value_stride = p_.values.strides[2],
        .key_size = static_cast<int>(p_.keys.width()),
        .value_size = static_cast<int>(value_size_),
        .scale = p_.scale,
        .softcap = p_.softcap,
        .largest = result,
        .total = result + tile_rows(),
        .sums = result + 2 * tile_rows(),
        .scratch = scratch,
    });
  }

  // Writes the task's rows of the output, from the results of its parts.
  void join(const Task& task, float* results) const {
    for (int row = 0; row < task.rows; ++row) {
      const auto part = [&](int64_t i) { return results + i * result_size(); };
      const int64_t head = head_of(task, row), start = 2 * tile_rows() + row * value_size_;
      const float sink = sink_of(p_, head);
      float largest = std::max(sink, kLowestScore);
      for (int64_t i = 0; i < task.parts; ++i) largest = std::max(largest, part(i)[row]);
      float total = std::exp(sink - largest);
      for (int64_t i = 0; i < task.parts; ++i) {
        part(i)[row] = std::exp(part(i)[row] - largest);  // from here on, the part's weight
        total += part(i)[row] * part(i)[tile_rows() + row];
      }
      float* out = part(0) + start;
      for (int64_t i = 0; i < task.parts; ++i) {
        const float share = total == 0 ? 0 : part(i)[row] / total;
        const float* sums = part(i) + start;
        for (int64_t j = 0; j < value_size_; ++j) out[j] = (i ? out[j] : 0) + sums[j] * share;
      }
      machine_.set.layers->copy(p_.out.row(task.item, query_of(task, row), head),
                                {reinterpret_cast<char*>(out), Dtype::kFloat32}, value_size_);
    }
  }

  const Machine& machine_;
  const Attention& p_;
  int64_t group_, rows_, value_size_;
  bool is_few_;
  Visibility visibility_;
};

void check(const Attention& p) {
  const auto [batch, heads, queries, key_size] = p.queries.as_rows().shape;
  const int64_t key_heads = p.keys.shape[1], keys = p.keys.shape[2], value_size = p.values.width();
  require(heads % key_heads == 0 && p.keys.as_rows().shape == Shape{batch, key_heads, keys, key_size} &&
              p.values.as_rows().shape == Shape{batch, key_heads, keys, value_size} &&
              p.out.as_rows().shape == Shape{batch, queries, heads, value_size} &&
              (!p.sinks || (p.sinks.dtype == Dtype::kFloat32 && p.sinks.shape == Shape{1, 1, 1, heads})),
          "the tensors of an attention do not fit together");
  require(p.keys.dtype == p.values.dtype && size_of(p.keys.dtype) == 2, "keys and values must share a 16-bit dtype");
  p.mask.broadcast_to({batch, heads, queries, keys});
  require(!p.mask || (p.mask.dtype <= Dtype::kByte && p.mask.width() == keys &&
                      (keys == 1 || p.mask.strides[3] == size_of(p.mask.dtype))),
          "a mask must have contiguous rows of booleans or floats, with one for each key");
}

}  // namespace

void attention(const Machine& machine, const Attention& problem) {
  check(problem);
  Attender(machine, problem).run();
}

void attention_backward(const Machine& machine, const Tensor& to_queries, const Tensor& to_keys,
                        const Tensor& to_values, const Attention& p) {
  check(p);
  const int64_t batch = p.queries.shape[0], heads = p.queries.shape[1], key_size = p.queries.width();
  const int64_t keys = p.keys.shape[2], value_size = p.values.width(), group = heads / p.keys.shape[1];
  require(to_queries.as_rows().shape == p.queries.shape &&
              to_keys.as_rows().shape == Shape{batch, heads, keys, key_size} &&
              to_values.as_rows().shape == Shape{batch, heads, keys, value_size},
          "the gradients of an attention do not fit its tensors");
  const Visibility visibility(machine, p);
  const Threads threads = machine.threads.limited(batch * heads, 1);
  const int64_t per_worker = head_gradient_scratch(keys, key_size, value_size);
  const Scratch<float> scratch(threads.count * per_worker);
  threads.run(batch * heads, [&](int64_t task, int worker) {
    const int64_t item = task / heads, head = task % heads;
    const auto rows = [=](const Tensor& tensor, int64_t index) {
      return Rows{tensor.row(item, index, 0), tensor.strides[2]};
    };
    machine.set.layers->attend_backward({
        .query_count = p.queries.shape[2],
        .key_count = keys,
        .key_size = static_cast<int>(key_size),
        .value_size = static_cast<int>(value_size),
        .visible = &visibility.of(item, head, 0),
        .queries = rows(p.queries, head),
        .keys = rows(p.keys, head / group),
        .values = rows(p.values, head / group),
        .grad = {p.out.row(item, 0, head), p.out.strides[1]},
        .to_queries = rows(to_queries, head),
        .to_keys = rows(to_keys, head),
        .to_values = rows(to_values, head),
        .scale = p.scale,
        .softcap = p.softcap,
        .sink = sink_of(p, head),
        .scratch = scratch.data() + worker * per_worker,
    });
  });
}

}  // namespace tg
