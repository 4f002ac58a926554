// Joins every format to every loop. The build compiles this file once per instruction set, named by TG_ISA.
#include "formats/all.h"
#include "loops/backward.h"
#include "loops/dequantize.h"
#include "loops/exact.h"
#include "loops/few_tokens.h"
#include "loops/many_tokens.h"
#include "loops/one_token.h"
#include "loops/quantize.h"

// Encoders and layer kernels gain nothing from a set's extra instructions, so sets of one width share them.
namespace tg::TG_FLOAT_ISA {
extern const Encoder encoder_table[];
extern const LayerKernels layer_kernels;
}  // namespace tg::TG_FLOAT_ISA

namespace tg::TG_ISA {

template <class F>
void multiply(const Tile& tile, const Strip* x, int tokens, float* out, const Destination& destination) {
  if (tokens > kFewTokens) return multiply_many<for_panels(F::coding)>(unpacker<F>, tile, x, tokens, out, destination);
  multiply_few<F>(tile, x, tokens, out);
}

template <class F>
void backward(const Tile& tile, int64_t strip, const Gradient& grad, float* sums) {
  multiply_backward(unpacker<F>, add_columns<widest_alike(F::coding.largest)>, tile, strip, grad, sums);
}

template <class F>
constexpr Kernels kernels(const char* name) {
  return {
      .geometry = {name, F::block_size, F::block_bytes, F::codebook_entries, F::codes_per_entry},
      .dequantize = [](const Tile& tile, Dtype dtype, void* out) { dequantize(unpacker<F>, tile, dtype, out); },
      .quantize = quantize<for_rounding(F::coding), layout_of<F>(true), layout_of<F>(false)>,
      .multiply_one = multiply_one<F>,
      .multiply = multiply<F>,
      .multiply_exact = [](const Tile& tile, const float* x, int tokens,
                           float* out) { multiply_exact(unpacker<F>, tile, x, tokens, out); },
      .multiply_backward = backward<F>,
  };
}

#define TG_KERNELS(name) kernels<name>(#name)
constexpr Kernels kFormats[] = {TG_FOR_EACH_FORMAT(TG_KERNELS)};

extern const InstructionSet instruction_set;
constinit const InstructionSet instruction_set = {
    .name = TG_ISA_NAME,
    .formats = kFormats,
    .encoders = TG_FLOAT_ISA::encoder_table,
    .format_count = sizeof(kFormats) / sizeof(Kernels),
    .few_tokens = kFewTokens,
    .layers = &TG_FLOAT_ISA::layer_kernels,
    .to_floats = to_floats,
    .from_floats = from_floats,
};

}  // namespace tg::TG_ISA
