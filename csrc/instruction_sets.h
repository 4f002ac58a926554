// Which of the compiled instruction sets runs.
#pragma once

#include <vector>

#include "kernels.h"

namespace tg {

// The sets that this processor can run, the fastest last.
const std::vector<const InstructionSet*>& usable_instruction_sets();

// The set that TORCH_GGUF_ISA names at this moment, or else the fastest. Throws std::runtime_error if it cannot run.
const InstructionSet& chosen_instruction_set();

}  // namespace tg
