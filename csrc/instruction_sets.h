// Which of the compiled instruction sets runs.
#pragma once

#include <vector>

#include "kernels.h"

namespace tg {

// The sets that this processor can run, the fastest last.
const std::vector<const InstructionSet*>& usable_instruction_sets();

// The set that TORCH_GGUF_ISA names at this moment, or else the fastest. Throws std::runtime_error if it cannot run.
const InstructionSet& chosen_instruction_set();

// At how many places at once the one-token matmul reads a matrix. A Zen 3 prefetches each on its own, and is fastest
// with kStreams. A Zen 5 falls to under half its speed when one load instruction serves several, so others get one.
int stream_count();

}  // namespace tg
