// Chooses each row's next token. backends/sampling.py defines the result, and describes the tensors.
#pragma once

#include "machine.h"

namespace tg {

struct Sampling {
  Tensor next_ids, sequences, length, finished;  // These are written.
  Tensor logits, draws, unpenalized, bans, ends;
  int64_t padding;
  float penalty, temperature;
  int64_t top_k;
  float top_p, min_p;
};

void sample(const Machine& machine, const Sampling& problem);

}  // namespace tg
