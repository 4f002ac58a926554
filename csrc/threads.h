// Shares tasks among threads that someone else owns: torch's, in the extension.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <vector>

#include "team.h"

namespace tg {

struct Threads {
  // The signature of `torch_parallel_for`.
  using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                                  void* context);
  ParallelFor parallel_for = nullptr;
  int count = 1;
  Team* team = nullptr;  // within `together`

  // Fewer threads, if some would get less than `share` of the work.
  Threads limited(int64_t work, int64_t share) const {
    return {parallel_for, static_cast<int>(std::clamp<int64_t>(work / share, 1, count)), team};
  }

  // Calls `body(threads)` inside one parallel region, which serves every `run` of those threads.
  template <class Body>
  void together(Body body) const {
    if (count == 1) return body(*this);
    Team gathered(count);
    std::exception_ptr error;
    bool has_run = false;
    auto work = [&](int worker) {
      if (worker) return gathered.help(worker);
      try {
        has_run = true;
        body(Threads{parallel_for, count, &gathered});
      } catch (...) {
        error = std::current_exception();
      }
      gathered.dismiss();
    };
    if (!start(count, work) && !has_run) work(0);
    if (error) std::rethrow_exception(error);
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
    if (team) {
      team->share(workers, [](int worker, void* context) { (*static_cast<decltype(work)*>(context))(worker); }, &work);
    } else if (!start(workers, work)) {
      work(0);  // This thread takes whatever is left.
    }
  }

 private:
  // Calls `work(worker)` on the pool's threads. False if the pool fails to start.
  template <class Work>
  bool start(int workers, Work& work) const {
    const auto body = [](int64_t worker, int64_t, void* context) {
      (*static_cast<Work*>(context))(static_cast<int>(worker));
    };
    return parallel_for(0, workers, 1, body, &work) == 0;
  }
};

}  // namespace tg
