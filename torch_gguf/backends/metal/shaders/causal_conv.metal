// The short convolution of recurrent layers. A thread takes one channel, and keeps its last inputs in registers.

struct Sizes {
  long channels, tokens;
  long x[3], history[3];  // the strides of the batch, the channels and the tokens
};

kernel void causal_conv(device DTYPE* out, device const DTYPE* x, device const WEIGHT* weight, device const BIAS* bias,
                        device HISTORY* history, constant Sizes& sizes, uint2 position [[thread_position_in_grid]]) {
  long channel = long(position.x), batch = long(position.y);
  x += batch * sizes.x[0] + channel * sizes.x[1];
  history += batch * sizes.history[0] + channel * sizes.history[1];
  out += batch * sizes.tokens * sizes.channels + channel;
  float taps[TAPS], window[TAPS];
  UNROLLED for (uint i = 0; i < TAPS; i++) {
    taps[i] = widen(weight[channel * TAPS + long(i)]);
    window[i] = HAS_HISTORY ? widen(history[long(i) * sizes.history[2]]) : 0.0f;
  }
  for (long token = 0; token < sizes.tokens; token++) {
    UNROLLED for (uint i = 0; i + 1 < TAPS; i++) window[i] = window[i + 1];
    window[TAPS - 1] = widen(x[token * sizes.x[2]]);
    float sum = HAS_BIAS ? widen(bias[channel]) : 0.0f;
    UNROLLED for (uint i = 0; i < TAPS; i++) sum += taps[i] * window[i];
    put(out + token * sizes.channels, HAS_SILU ? silu(sum) : sum);
  }
  if (HAS_HISTORY) {
    UNROLLED for (uint i = 0; i < TAPS; i++) put(history + long(i) * sizes.history[2], window[i]);
  }
}
