// Attention as a whole: it reads the mask, cuts the work into tiles, and joins their partial softmaxes.
#include <cmath>
#include <cstring>
#include <vector>

#include "layers.h"

namespace tg {
namespace {

constexpr int64_t kMostFewRows = 16;  // beyond these, a lane for each query is faster even if most lanes idle

// The keys that each query sees. Nearly every mask leaves one unbroken run of them, and then no kernel has to read it.
class Visibility {
 public:
  Visibility(const Machine& machine, const Attention& p)
      : shape_{p.mask.shape[0], p.mask.shape[1], p.queries.shape[2], p.keys.shape[2]},
        runs_(shape_[0] * shape_[1] * shape_[2]),
        biases_(p.mask ? runs_.size() : 0) {
    const int64_t keys = shape_[3];
    const Tensor mask = p.mask.broadcast_to(shape_);
    machine.threads.limited(p.mask ? std::ssize(runs_) * keys : 0, 8 * kValuesPerThread)
        .run(std::ssize(runs_), [&](int64_t n, int) {
          const int64_t query = n % shape_[2], end = p.causal ? std::min(query + 1, keys) : keys;
          const Row row = mask.row(n / (shape_[1] * shape_[2]), n / shape_[2] % shape_[1], query);
          runs_[n] = !mask                       ? Visible{0, end, nullptr}
                     : row.dtype == Dtype::kByte ? read_flags(row.data, end, biases_[n])
                                                 : read_biases(machine, row, end, biases_[n]);
        });
    if (out_of_memory_) throw std::bad_alloc();
  }

  const Visible& of(int64_t item, int64_t head, int64_t query) const {
    return runs_[(item % shape_[0] * shape_[1] + head % shape_[1]) * shape_[2] + query];
  }

 private:
  using Biases = std::unique_ptr<float[]>;

  // Tasks must not throw.
  bool allocate(Biases& biases) {
    biases.reset(new (std::nothrow) float[shape_[3]]());
    if (!biases) out_of_memory_ = true;
    return biases != nullptr;
  }

  Visible read_flags(const char* flags, int64_t end, Biases& biases) {
    const auto find = [&](int64_t from, int flag) -> int64_t {
      const void* found = std::memchr(flags + from, flag, end - from);
      return found ? static_cast<const char*>(found) - flags : end;
    };
    const int64_t first = find(0, 1), gap = find(first, 0);
    if (find(gap, 1) == end || !allocate(biases)) return {first, gap, nullptr};
    while (!flags[end - 1]) --end;
    for (int64_t key = 0; key < end; ++key) biases[key] = flags[key] ? 0 : -INFINITY;
    return {first, end, biases.get()};
  }

  // transformers hides a key with the dtype's lowest value.
  Visible read_biases(const Machine& machine, Row row, int64_t end, Biases& biases) {
    if (!allocate(biases)) return {0, 0, nullptr};
    machine.set.to_floats(row.data, row.dtype, end, biases.get());
    const float hidden = row.dtype == Dtype::kFloat16 ? -65504 : kLowestScore;
    int64_t first = 0, biased = 0;
    while (first < end && biases[first] <= hidden) ++first;
    while (end > first && biases[end - 1] <= hidden) --end;
    for (int64_t key = first; key < end; ++key) biased += biases[key] != 0;
    if (!biased) biases.reset();
    return {first, end, biases.get()};
  }

  Shape shape_;
  std::vector<Visible> runs_;
  std::vector<Biases> biases_;
  std::atomic<bool> out_of_memory_ = false;
};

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
        is_few_(rows_ <= kMostFewRows),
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
    const int64_t key_heads = p_.keys.shape[1], tiles = divide_up(rows_, tile_rows());
    for (int64_t n = 0; n < p_.keys.shape[0] * key_heads * tiles; ++n) {
      const int64_t first_row = (tiles - 1 - n % tiles) * tile_rows();  // the longest first
      Task task{n / tiles / key_heads,
                n / tiles % key_heads,
                first_row,
                static_cast<int>(std::min<int64_t>(tile_rows(), rows_ - first_row)),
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
      const float sink = p_.sinks ? *reinterpret_cast<const float*>(p_.sinks.row(0, 0, 0, head).data) : -INFINITY;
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

}  // namespace

void attention(const Machine& machine, const Attention& p) {
  const auto [batch, heads, queries, key_size] = p.queries.as_rows().shape;
  const int64_t key_heads = p.keys.shape[1], keys = p.keys.shape[2], value_size = p.values.width();
  require(heads % key_heads == 0 && p.keys.as_rows().shape == Shape{batch, key_heads, keys, key_size} &&
              p.values.as_rows().shape == Shape{batch, key_heads, keys, value_size} &&
              p.out.as_rows().shape == Shape{batch, queries, heads, value_size} &&
              (!p.sinks || (p.sinks.dtype == Dtype::kFloat32 && p.sinks.shape == Shape{1, 1, 1, heads})),
          "the tensors of an attention do not fit together");
  require(p.keys.dtype == p.values.dtype && size_of(p.keys.dtype) == 2, "keys and values must share a 16-bit dtype");
  p.mask.broadcast_to({batch, heads, queries, keys});
  require(!p.mask || (p.mask.dtype != Dtype::kInt64 && p.mask.width() == keys &&
                      (keys == 1 || p.mask.strides[3] == size_of(p.mask.dtype))),
          "a mask must have contiguous rows of booleans or floats, with one for each key");
  Attender(machine, p).run();
}

}  // namespace tg
