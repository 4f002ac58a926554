// Runs the kernels without Python, so that another processor's can be checked
// under an emulator.
//
//   driver FORMAT CODEBOOK_BYTES ROWS COLUMNS DTYPE TOKENS...
//
// Reads the codebook, the blocks, the bias and then each input. Writes the
// dequantized matrix, each input's exact and fast products, and the backward
// matmul of the identity in float32.
//
//   driver FORMAT CODEBOOK_BYTES ROWS COLUMNS
//
// Reads the codebook, a float32 matrix and its importance. Writes the encoded
// blocks.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "instruction_sets.h"
#include "matmul.h"

template <class Item = uint8_t>
std::vector<Item> receive(size_t size) {
  std::vector<Item> items(size);
  if (std::fread(items.data(), sizeof(Item), size, stdin) != size) std::exit(2);
  return items;
}

void send(const std::vector<uint8_t>& bytes) { std::fwrite(bytes.data(), 1, bytes.size(), stdout); }

int main(int argc, char** argv) {
  if (argc < 5) return 2;
  const tg::BlockFormat format(argv[1], receive<int8_t>(std::stol(argv[2])));
  const int64_t rows = std::stol(argv[3]), columns = std::stol(argv[4]);
  const tg::Machine machine{tg::chosen_instruction_set(), {}};
  if (argc == 5) {
    const auto values = receive<float>(rows * columns), importance = receive<float>(columns);
    std::vector<uint8_t> blocks(rows * format.row_bytes(columns));
    tg::encode(machine, format, values.data(), rows, columns, importance.data(), blocks.data());
    send(blocks);
    return 0;
  }

  const auto dtype = static_cast<tg::Dtype>(std::stoi(argv[5]));
  const int item_size = dtype == tg::Dtype::kFloat32 ? 4 : 2;

  const auto blocks = receive(rows * format.row_bytes(columns)), bias = receive(rows * item_size);
  const tg::Weights weights{format, blocks.data(), rows, columns};
  std::vector<uint8_t> out(rows * columns * item_size);
  tg::dequantize(machine, weights, dtype, out.data());
  send(out);

  for (int i = 6; i < argc; ++i) {
    const int64_t tokens = std::stol(argv[i]);
    const auto x = receive(tokens * columns * item_size);
    out.resize(tokens * rows * item_size);
    for (const bool fast : {false, true}) {
      const tg::Projection projection{weights, out.data(), bias.data()};
      tg::linear(machine, {&projection, 1}, {x.data(), tokens, dtype, fast});
      send(out);
    }
  }

  std::vector<float> identity(rows * rows);
  for (int64_t row = 0; row < rows; ++row) identity[row * rows + row] = 1;
  out.resize(rows * columns * sizeof(float));
  tg::linear_backward(machine, weights, {identity.data(), rows, tg::Dtype::kFloat32, true}, out.data());
  send(out);
}
