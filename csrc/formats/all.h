// Every format.
#pragma once

#include "formats/grids.h"
#include "formats/k_quants.h"
#include "formats/levels.h"
#include "formats/simple.h"
#include "formats/ternary.h"

// A list of `ITEM(name)`, in the order of an instruction set's tables.
#define TG_FOR_EACH_FORMAT(ITEM)                                                                                   \
  ITEM(Q1_0), ITEM(Q2_0), ITEM(Q4_0), ITEM(Q4_1), ITEM(Q5_0), ITEM(Q5_1), ITEM(Q8_0), ITEM(Q8_1), ITEM(Q2_K),      \
      ITEM(Q3_K), ITEM(Q4_K), ITEM(Q5_K), ITEM(Q6_K), ITEM(Q8_K), ITEM(IQ1_S), ITEM(IQ1_M), ITEM(IQ2_XXS),         \
      ITEM(IQ2_XS), ITEM(IQ2_S), ITEM(IQ3_XXS), ITEM(IQ3_S), ITEM(IQ4_NL), ITEM(IQ4_XS), ITEM(TQ1_0), ITEM(TQ2_0), \
      ITEM(MXFP4), ITEM(NVFP4)
