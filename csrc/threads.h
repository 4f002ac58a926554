// Shares tasks among threads that someone else owns: torch's, in the extension.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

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

  // Calls `body(task, worker)` for each task, where `worker` is below `count` and on one thread at a time. Each worker
  // starts on its own range of tasks, which keeps its reads sequential, and then helps the others, so that a slow core
  // holds nobody up. `body` must not throw.
  template <class Body>
  void run(int64_t tasks, Body body) const {
    const int workers = static_cast<int>(std::min<int64_t>(count, tasks));
    if (workers <= 1) {
      for (int64_t task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    struct Range {
      std::atomic<int64_t> next;
      int64_t end;
      char apart[112];  // from the next range's cache line, and from the line fetched with it
    };
    std::vector<Range> ranges(workers);
    for (int i = 0; i < workers; ++i) {
      ranges[i].next.store(tasks * i / workers, std::memory_order_relaxed);
      ranges[i].end = tasks * (i + 1) / workers;
    }
    auto work = [&](int worker) {
      for (int i = 0; i < workers; ++i) {
        Range& range = ranges[(worker + i) % workers];
        while (range.next.load(std::memory_order_relaxed) < range.end) {
          const int64_t task = range.next.fetch_add(1, std::memory_order_relaxed);
          if (task < range.end) body(task, worker);
        }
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
