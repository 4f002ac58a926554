// What a shader that was compiled for the CPU needs from runtime.cpp.

#pragma once

enum class Collective { kSum, kMax, kShuffle };

// Where the running thread is. The fields have the names of Metal's attributes.
struct Place {
  unsigned thread_position_in_grid[2], threadgroup_position_in_grid[2];
  unsigned simdgroup_index_in_threadgroup, thread_index_in_simdgroup;
};

using Entry = void (*)(void* const* buffers, const Place& place);

void wait_at_barrier();
float across_simd_group(Collective collective, float value, unsigned lane);
