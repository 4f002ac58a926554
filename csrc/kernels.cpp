// Joins every format to every loop. The build compiles this file once per instruction set, named by TG_ISA.
#include "formats/grids.h"
#include "formats/k_quants.h"
#include "formats/levels.h"
#include "formats/simple.h"
#include "formats/ternary.h"
#include "loops/dequantize.h"
#include "loops/exact.h"
#include "loops/few_tokens.h"
#include "loops/many_tokens.h"
#include "loops/quantize.h"

namespace tg::TG_ISA {

template <class F>
void encode(const Dense& dense);  // in encoders.cpp

template <class F>
void multiply(const Tile& tile, const Strip* x, int tokens, float* out) {
  if (tokens > kFewTokens) return multiply_many<F::coding>(unpacker<F>, tile, x, tokens, out);
  multiply_few<F>(tile, x, tokens, out);
}

template <class F>
constexpr Kernels kernels(const char* name) {
  return {
      {name, F::block_size, F::block_bytes, F::codebook_entries, F::codes_per_entry},
      [](const Tile& tile, Dtype dtype, void* out) { dequantize(unpacker<F>, tile, dtype, out); },
      quantize<F::coding>,
      multiply<F>,
      [](const Tile& tile, const float* x, int tokens, float* out) {
        multiply_exact(unpacker<F>, tile, x, tokens, out);
      },
      encode<F>,
  };
}

#define TG_FORMAT(name) kernels<name>(#name)
constexpr Kernels kFormats[] = {
    TG_FORMAT(Q1_0),  TG_FORMAT(Q2_0),    TG_FORMAT(Q4_0),  TG_FORMAT(Q4_1),   TG_FORMAT(Q5_0),    TG_FORMAT(Q5_1),
    TG_FORMAT(Q8_0),  TG_FORMAT(Q8_1),    TG_FORMAT(Q2_K),  TG_FORMAT(Q3_K),   TG_FORMAT(Q4_K),    TG_FORMAT(Q5_K),
    TG_FORMAT(Q6_K),  TG_FORMAT(Q8_K),    TG_FORMAT(IQ1_S), TG_FORMAT(IQ1_M),  TG_FORMAT(IQ2_XXS), TG_FORMAT(IQ2_XS),
    TG_FORMAT(IQ2_S), TG_FORMAT(IQ3_XXS), TG_FORMAT(IQ3_S), TG_FORMAT(IQ4_NL), TG_FORMAT(IQ4_XS),  TG_FORMAT(TQ1_0),
    TG_FORMAT(TQ2_0), TG_FORMAT(MXFP4),   TG_FORMAT(NVFP4),
};

extern const InstructionSet instruction_set;
constinit const InstructionSet instruction_set = {kName, kFormats, sizeof(kFormats) / sizeof(Kernels), to_floats,
                                                  from_floats};

}  // namespace tg::TG_ISA
