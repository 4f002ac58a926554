// Every format's encoder. The build compiles this file once per instruction set, named by TG_ISA.
#include "encoders/grids.h"
#include "encoders/k_quants.h"
#include "encoders/levels.h"
#include "encoders/simple.h"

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

template void encode<Q1_0>(const Dense&);
template void encode<Q2_0>(const Dense&);
template void encode<Q4_0>(const Dense&);
template void encode<Q4_1>(const Dense&);
template void encode<Q5_0>(const Dense&);
template void encode<Q5_1>(const Dense&);
template void encode<Q8_0>(const Dense&);
template void encode<Q8_1>(const Dense&);
template void encode<Q2_K>(const Dense&);
template void encode<Q3_K>(const Dense&);
template void encode<Q4_K>(const Dense&);
template void encode<Q5_K>(const Dense&);
template void encode<Q6_K>(const Dense&);
template void encode<Q8_K>(const Dense&);
template void encode<IQ1_S>(const Dense&);
template void encode<IQ1_M>(const Dense&);
template void encode<IQ2_XXS>(const Dense&);
template void encode<IQ2_XS>(const Dense&);
template void encode<IQ2_S>(const Dense&);
template void encode<IQ3_XXS>(const Dense&);
template void encode<IQ3_S>(const Dense&);
template void encode<IQ4_NL>(const Dense&);
template void encode<IQ4_XS>(const Dense&);
template void encode<TQ1_0>(const Dense&);
template void encode<TQ2_0>(const Dense&);
template void encode<MXFP4>(const Dense&);
template void encode<NVFP4>(const Dense&);

}  // namespace tg::TG_ISA
