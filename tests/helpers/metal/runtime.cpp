// Runs a Metal kernel that was compiled for the CPU. Each thread is a fiber, and every access to memory is checked.
//
// Shaders are built with Clang's sanitizers, whose callbacks are defined here in place of their usual libraries.

#include "runtime.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <unordered_map>
#include <vector>

namespace {

constexpr unsigned kLanes = 32, kMostThreads = 1024, kStackBytes = 64 << 10;

enum class State { kReady, kAtCollective, kAtBarrier, kDone };

struct Thread {
  jmp_buf resume;
  State state;
  Place place;
  uint32_t id;  // its threadgroup's number times kMostThreads, plus its own, plus 1
  Collective collective;
  float value;
  unsigned lane;  // that a shuffle reads
  char stack[kStackBytes];
};

struct Access {
  uint32_t thread = 0, phase = 0;  // A phase lasts from one barrier to the next.
};

// The last accesses to one byte.
struct Shadow {
  Access write, read;
};

struct Buffer {
  char* start;
  int64_t bytes, is_written;
};

Thread threads[kMostThreads], *current;
unsigned started_threads, phase;
jmp_buf scheduler;
Entry entry;
void* const* arguments;
std::vector<Buffer> buffers;
std::unordered_map<const char*, Shadow> device_shadow, threadgroup_shadow;
const char *fault, *static_start, *static_end;

void pause_in(State state) {
  current->state = state;
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

void resume(Thread& thread) {
  current = &thread;
  if (!_setjmp(scheduler)) _longjmp(thread.resume, 1);
}

[[noreturn]] void fail(const char* what) {
  fault = what;
  _longjmp(scheduler, 1);
}

void serve() {
  while (true) {
    pause_in(State::kDone);
    entry(arguments, current->place);
  }
}

// Only the start takes ucontext, whose every switch is a system call.
void start(Thread& thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = thread.stack;
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, serve, 0);
  current = &thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Only a barrier orders two threads, and only within their threadgroup.
bool is_unordered(Access other) {
  if (!other.thread || other.thread == current->id) return false;
  return other.phase == phase || (other.thread - 1) / kMostThreads != (current->id - 1) / kMostThreads;
}

void track(std::unordered_map<const char*, Shadow>& shadows, const char* at, int bytes, bool writes) {
  for (int i = 0; i < bytes; i++) {
    Shadow& shadow = shadows[at + i];
    if (is_unordered(shadow.write) || (writes && is_unordered(shadow.read))) fail("a race between threads");
    if (writes) shadow.write = {current->id, phase};
    if (!writes && !is_unordered(shadow.read)) shadow.read = {current->id, phase};
  }
}

bool is_in_shader(const void* at) {
  Dl_info shader, found;
  return dladdr(reinterpret_cast<void*>(entry), &shader) && dladdr(at, &found) && found.dli_fbase == shader.dli_fbase;
}

void check(const char* at, int bytes, bool writes) {
  if (at >= reinterpret_cast<char*>(current) && at < reinterpret_cast<char*>(current + 1)) return;
  if (at >= reinterpret_cast<const char*>(arguments) && at < reinterpret_cast<const char*>(arguments + 32)) return;
  bool is_inside = false, is_written = false;
  for (const Buffer& buffer : buffers) {
    if (at >= buffer.start && at + bytes <= buffer.start + buffer.bytes) is_inside = true, is_written |= buffer.is_written;
  }
  if (is_written) track(device_shadow, at, bytes, writes);
  if (is_inside) return;
  if (at < static_start || at > static_end) {  // Threadgroup memory is the shader's static memory.
    if (!is_in_shader(at)) fail("an access outside every buffer");
    static_start = static_start ? std::min(static_start, at) : at, static_end = std::max(static_end, at);
  }
  track(threadgroup_shadow, at, bytes, writes);
}

void finish_collective(Thread* lanes, unsigned count) {
  float values[kLanes], sum = 0, top = -INFINITY;
  for (unsigned i = 0; i < count; i++) {
    if (lanes[i].state != State::kAtCollective || lanes[i].collective != lanes[0].collective) {
      fault = "a SIMD group diverges at a collective";
    }
    values[i] = lanes[i].value, sum += values[i], top = std::fmax(top, values[i]);
  }
  for (Thread* each = lanes; each < lanes + count; each++) {
    if (each->lane >= count) fault = "a shuffle reads a lane that is not there";
    float shuffled = values[each->lane % count];
    each->value = each->collective == Collective::kSum ? sum : each->collective == Collective::kMax ? top : shuffled;
    each->state = State::kReady;
  }
}

unsigned count_in(State state, const Thread* first, unsigned count) {
  return std::count_if(first, first + count, [=](const Thread& each) { return each.state == state; });
}

// Each SIMD group runs alone up to the next barrier.
void run_threadgroup(unsigned count) {
  threadgroup_shadow.clear();
  while (!fault) {
    phase++;
    for (unsigned first = 0; first < count; first += kLanes) {
      unsigned lanes = std::min(kLanes, count - first);
      while (!fault && count_in(State::kReady, threads + first, lanes)) {
        for (unsigned i = first; i < first + lanes && !fault; i++) resume(threads[i]);
        if (!fault && count_in(State::kAtCollective, threads + first, lanes)) finish_collective(threads + first, lanes);
      }
    }
    unsigned waiting = count_in(State::kAtBarrier, threads, count);
    if (fault || !waiting) return;
    if (waiting < count) fault = "some threads miss a barrier";
    for (unsigned i = 0; i < count; i++) threads[i].state = State::kReady;
  }
}

}  // namespace

void wait_at_barrier() { pause_in(State::kAtBarrier); }

float across_simd_group(Collective collective, float value, unsigned lane) {
  current->collective = collective, current->value = value, current->lane = lane;
  pause_in(State::kAtCollective);
  return current->value;
}

// Runs `grid` threads in groups of `group`. As in Metal, the last groups may be smaller. Returns a fault or null.
extern "C" const char* dispatch(Entry kernel, void* const* pointers, const Buffer* memory, unsigned buffer_count,
                                const unsigned* grid, const unsigned* group) {
  if (fault) started_threads = 0;  // Some have stopped midway.
  while (started_threads < group[0] * group[1]) start(threads[started_threads++]);
  entry = kernel, arguments = pointers, fault = static_start = static_end = nullptr;
  buffers.assign(memory, memory + buffer_count);
  device_shadow.clear();
  uint32_t first_id = 1;
  for (unsigned top = 0; top < grid[1]; top += group[1]) {
    for (unsigned left = 0; left < grid[0] && !fault; left += group[0], first_id += kMostThreads) {
      unsigned count = 0;
      for (unsigned y = top; y < std::min(top + group[1], grid[1]); y++) {
        for (unsigned x = left; x < std::min(left + group[0], grid[0]); x++, count++) {
          threads[count].place = {{x, y}, {left / group[0], top / group[1]}, count / kLanes, count % kLanes};
          threads[count].id = first_id + count;
          threads[count].state = State::kReady;
        }
      }
      run_threadgroup(count);
    }
  }
  return fault;
}

#define CALLBACKS(BYTES)                                                        \
  void __tsan_read##BYTES(const char* at) { check(at, BYTES, false); }          \
  void __tsan_write##BYTES(const char* at) { check(at, BYTES, true); }          \
  void __tsan_unaligned_read##BYTES(const char* at) { check(at, BYTES, false); } \
  void __tsan_unaligned_write##BYTES(const char* at) { check(at, BYTES, true); }

extern "C" {
CALLBACKS(1) CALLBACKS(2) CALLBACKS(4) CALLBACKS(8) CALLBACKS(16)
void __tsan_init() {}
void __ubsan_handle_type_mismatch_v1() { fail("a misaligned access"); }
void __ubsan_handle_out_of_bounds() { fail("an index past the end of an array"); }
void __ubsan_handle_shift_out_of_bounds() { fail("a shift by too many bits"); }
void __ubsan_handle_divrem_overflow() { fail("a division by zero"); }
}
