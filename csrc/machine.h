// What whole operations have to work with: an instruction set, threads and scratch memory.
#pragma once

#include <memory>

#include "kernels.h"
#include "tensor.h"
#include "threads.h"

namespace tg {

struct Machine {
  const InstructionSet& set;
  Threads threads;
};

// The least work that repays waking a thread.
constexpr int64_t kProductsPerThread = 1 << 16, kValuesPerThread = 1 << 14, kEncodedPerThread = 1 << 12;

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return divide_up(a, multiple) * multiple; }

// Uninitialized memory that starts a cache line.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : bytes_(new char[count * sizeof(T) + kCacheLine]) {}
  T* data() const {
    return reinterpret_cast<T*>(bytes_.get() + (0 - reinterpret_cast<uintptr_t>(bytes_.get())) % kCacheLine);
  }

 private:
  std::unique_ptr<char[]> bytes_;
};

}  // namespace tg
