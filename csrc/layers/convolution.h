// The short causal convolution of recurrent layers, with one channel to a lane.
#pragma once

#include "layers/rows.h"

namespace tg::TG_ISA {

// `to[tap]` takes `from[lane * taps + tap]`.
TG_INLINE void load_taps(const float* from, int taps, int channels, Floats* to) {
  if (taps == 4 && channels == kLanes) {
    const Quad quad = load_transposed(from, 16);
    for (int tap = 0; tap < 4; ++tap) to[tap] = as_floats(quad[tap]);
    return;
  }
  for (int tap = 0; tap < taps; ++tap) {
    float lanes[kLanes] = {};
    for (int lane = 0; lane < channels; ++lane) lanes[lane] = from[lane * taps + tap];
    to[tap] = load_floats(lanes);
  }
}

TG_INLINE void store_taps(float* to, int taps, int channels, const Floats* from) {
  if (taps == 4 && channels == kLanes)
    return store_transposed(to, quad_of([=](int tap) { return as_words(from[tap]); }));
  for (int tap = 0; tap < taps; ++tap) {
    float lanes[kLanes];
    store(lanes, from[tap]);
    for (int lane = 0; lane < channels; ++lane) to[lane * taps + tap] = lanes[lane];
  }
}

TG_INLINE Floats load_channels(const ConvolutionTile& tile, int64_t token, Lanes at) {
  const Row x = after_bytes(tile.x, token * tile.x_token_stride);
  if (tile.x_channel_stride == item_size(x.dtype)) return at.of(x);
  float gathered[kLanes] = {};
  for (int lane = 0; lane < at.count; ++lane) {
    char* to = reinterpret_cast<char*>(gathered) + lane * item_size(x.dtype);
    const char* from = x.data + (at.start + lane) * tile.x_channel_stride;
    x.dtype == Dtype::kFloat32 ? std::memcpy(to, from, 4) : std::memcpy(to, from, 2);
  }
  return load_as(x.dtype, gathered);
}

inline void convolve(const ConvolutionTile& tile) {
  constexpr int kTokensAtOnce = 8;  // few rows at a time, each of which is then read and written in order
  for (int64_t first = 0; first < tile.tokens; first += kTokensAtOnce) {
    for_each_vector(tile.channels, [&](Lanes at) {
      const int count = at_most(tile.tokens - first, kTokensAtOnce);
      Floats weights[kMostTaps], inputs[kMostTaps + kTokensAtOnce];
      load_taps(tile.weights + at.start * tile.taps, tile.taps, at.count, weights);
      load_taps(tile.history + at.start * tile.taps, tile.taps, at.count, inputs);
      for (int i = 0; i < count; ++i) {
        inputs[tile.taps + i] = load_channels(tile, first + i, at);
        Floats sum = tile.bias.data ? at.of(tile.bias) : Floats(0.0f);
        for (int tap = 0; tap < tile.taps; ++tap) sum = multiply_add(weights[tap], inputs[i + 1 + tap], sum);
        at.set(after_bytes(tile.out, (first + i) * tile.out_token_stride), tile.silu ? sum * sigmoid(sum) : sum);
      }
      store_taps(tile.history + at.start * tile.taps, tile.taps, at.count, inputs + count);
    });
  }
}

}  // namespace tg::TG_ISA
