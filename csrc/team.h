// Keeps threads together for a whole run of operations. Starting a parallel region for each one would take longer than
// a small matmul does.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#if defined(__x86_64__) || defined(_M_X64)
#include <emmintrin.h>
#endif

namespace tg {

// One thread leads: it runs the serial code, and offers each parallel part to the helpers, which spin meanwhile. It
// never waits for a helper to arrive, so one that has lost its core costs only its share of the speed.
class Team {
 public:
  explicit Team(int size) : helpers_(size) {}

  // Calls `work(0, context)`, and `work(worker, context)` on those helpers below `workers` that come in time.
  void share(int workers, void (*work)(int, void*), void* context) {
    offer_.workers = workers, offer_.work = work, offer_.context = context;
    offer_.number.store(++offers_);
    work(0, context);
    offer_.number.store(kNone);
    for (const Helper& helper : helpers_) wait_until([&] { return !helper.is_busy.load(); });
  }

  // What each other thread runs, until the leader calls `dismiss`.
  void help(int worker) {
    std::atomic<bool>& is_busy = helpers_[worker].is_busy;
    for (int64_t last = kNone, number = kNone;; last = number) {
      wait_until([&] { return (number = offer_.number.load(std::memory_order_relaxed)) != kNone && number != last; });
      if (number == kDismissed) return;
      is_busy.store(true);  // Either the leader sees this, or the next line sees that the offer is over.
      if (offer_.number.load() == number && worker < offer_.workers) offer_.work(worker, offer_.context);
      is_busy.store(false, std::memory_order_release);
    }
  }

  void dismiss() { offer_.number.store(kDismissed); }

 private:
  static constexpr int64_t kNone = 0, kDismissed = -1;

  template <class Condition>
  static void wait_until(Condition holds) {
    constexpr int kSpins = 1024;  // tens of microseconds, after which another thread may need the core
    for (int spins = 0; !holds(); spins += spins < kSpins) spins < kSpins ? pause() : std::this_thread::yield();
  }

  static void pause() {
#if defined(__x86_64__) || defined(_M_X64)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  struct Helper {
    std::atomic<bool> is_busy = false;
    char apart[127];  // from the next one's cache line, and from the line fetched with it
  };

  struct {
    std::atomic<int64_t> number = kNone;
    int workers = 0;
    void (*work)(int, void*) = nullptr;
    void* context = nullptr;
  } offer_;
  int64_t offers_ = 0;
  std::vector<Helper> helpers_;
};

}  // namespace tg
