// Every format's encoder. The build compiles this file once per vector width, named by TG_ISA.
#include "encoders/grids.h"
#include "encoders/k_quants.h"
#include "encoders/levels.h"
#include "encoders/simple.h"
#include "formats/all.h"

namespace tg::TG_ISA {

template <class F>
void encode(const Dense& dense) {
  constexpr int size = F::block_size;
  Floats values[size], weights[size];
  for (Floats& weight : weights) weight = 1.0f;
  for (int first = 0; first < kDenseBlocks; first += kLanes) {
    encoders::load_blocks<size>(dense.values + first * size, values);
    if (dense.importance) encoders::load_blocks<size>(dense.importance + first * size, weights);
    encoders::Block<F> block({values, weights}, dense);
    encoders::pack(block);
    block.store_blocks(dense.blocks + first * F::block_bytes);
  }
}

#define TG_ENCODER(name) encode<name>
extern const Encoder encoder_table[];
constinit const Encoder encoder_table[] = {TG_FOR_EACH_FORMAT(TG_ENCODER)};

}  // namespace tg::TG_ISA
