// Shares tasks among threads that someone else owns: torch's, in the extension.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace tg {

struct Threads {
  // The signature of `torch_parallel_for`.
  using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                                  void* context);
  ParallelFor parallel_for = nullptr;
  int count = 1;

  // Fewer threads, if some would get less than `share` of the work.
  Threads limited(int64_t work, int64_t share) const {
    return {parallel_for, static_cast<int>(std::clamp<int64_t>(work / share, 1, count))};
  }

  // Calls `body(task, worker)` for each task, where `worker` is below `count` and on one thread at a time. Workers take
  // runs of consecutive tasks, which keeps their reads sequential, and the runs shrink so that all finish together even
  // on unequal cores. `body` must not throw.
  template <class Body>
  void run(int64_t tasks, Body body) const {
    const int64_t workers = std::min<int64_t>(count, tasks);
    if (workers <= 1) {
      for (int64_t task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    std::atomic<int64_t> next{0};
    auto work = [&](int worker) {
      for (int64_t begin = 0; begin < tasks;) {
        const int64_t end = begin + std::max<int64_t>(1, (tasks - begin) / (2 * workers));
        if (!next.compare_exchange_weak(begin, end, std::memory_order_relaxed)) continue;
        for (; begin < end; ++begin) body(begin, worker);
      }
    };
    const auto start = [](int64_t worker, int64_t, void* context) {
      (*static_cast<decltype(work)*>(context))(static_cast<int>(worker));
    };
    // If the pool fails to start, this thread takes whatever is left.
    if (parallel_for(0, workers, 1, start, &work) != 0) work(0);
  }
};

}  // namespace tg
