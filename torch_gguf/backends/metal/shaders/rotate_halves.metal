// Rotary position embedding, for the queries and the keys in one dispatch. A thread takes one value.

struct Input {
  Layout x, cosines, sines;
  long rows;
};

struct Rotation {
  long width, pairs;
  long second_angles;  // where the angles of each pair's second value start
  long transposed;
};

inline void turn(device DTYPE* out, device const DTYPE* x, device const ANGLE* cosines, device const ANGLE* sines,
                 constant Input& input, constant Rotation& rotation, uint row, uint column) {
  uint pairs = uint(rotation.pairs), second_angles = uint(rotation.second_angles);
  x += row_start(input.x, row);
  float value = widen(x[column]);
  if (column < 2 * pairs) {
    bool is_second = column >= pairs;
    bool adds = is_second != (rotation.transposed != 0);
    uint pair = is_second ? column - pairs : column;
    float cosine = widen(cosines[row_start(input.cosines, row) + long(is_second ? second_angles + pair : pair)]);
    float sine = widen(sines[row_start(input.sines, row) + long(adds ? second_angles + pair : pair)]);
    value = value * cosine + widen(x[is_second ? pair : pairs + pair]) * (adds ? sine : -sine);
  }
  put(out + long(row) * rotation.width + long(column), value);
}

kernel void rotate_halves(device const ANGLE* cosines, device const ANGLE* sines, constant Rotation& rotation,  //
                          device DTYPE* out0, device const DTYPE* x0, constant Input& input0,                   //
                          device DTYPE* out1, device const DTYPE* x1, constant Input& input1,
                          uint2 position [[thread_position_in_grid]]) {
  uint rows = uint(input0.rows);
  if (position.y < rows) {
    turn(out0, x0, cosines, sines, input0, rotation, position.y, position.x);
  } else {
    turn(out1, x1, cosines, sines, input1, rotation, position.y - rows, position.x);
  }
}
