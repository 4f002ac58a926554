// `activation(gate) * up`. A thread takes one value.

kernel void gated(device DTYPE* out, device const DTYPE* gate, device const UP* up, constant Layout& gate_layout,
                  constant Layout& up_layout, constant long& width, uint2 position [[thread_position_in_grid]]) {
  long column = long(position.x);
  float opened = ACTIVATION(widen(gate[row_start(gate_layout, position.y) + column]));
  put(out + long(position.y) * width + column, opened * widen(up[row_start(up_layout, position.y) + column]));
}
