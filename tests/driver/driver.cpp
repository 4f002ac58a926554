// Runs the kernels without Python, so that another processor's can be checked under an emulator.
//
//   driver FORMAT CODEBOOK_BYTES ROWS COLUMNS DTYPE TOKENS...
//
// Reads the codebook, the blocks, the bias and then each input. Writes the dequantized matrix and then each input's
// exact and fast products.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "instruction_sets.h"
#include "operations.h"

template <class Byte = uint8_t>
std::vector<Byte> receive(size_t size) {
  std::vector<Byte> bytes(size);
  if (std::fread(bytes.data(), 1, size, stdin) != size) std::exit(2);
  return bytes;
}

void send(const std::vector<uint8_t>& bytes) { std::fwrite(bytes.data(), 1, bytes.size(), stdout); }

int main(int argc, char** argv) {
  if (argc < 6) return 2;
  const tg::BlockFormat format(argv[1], receive<int8_t>(std::stol(argv[2])));
  const int64_t rows = std::stol(argv[3]), columns = std::stol(argv[4]);
  const auto dtype = static_cast<tg::Dtype>(std::stoi(argv[5]));
  const int item_size = dtype == tg::Dtype::kFloat32 ? 4 : 2;

  const auto blocks = receive(rows * format.row_bytes(columns)), bias = receive(rows * item_size);
  const tg::Machine machine{tg::chosen_instruction_set(), {}};
  const tg::Weights weights{format, blocks.data(), rows, columns};
  std::vector<uint8_t> out(rows * columns * item_size);
  tg::dequantize(machine, weights, dtype, out.data());
  send(out);

  for (int i = 6; i < argc; ++i) {
    const int64_t tokens = std::stol(argv[i]);
    const auto x = receive(tokens * columns * item_size);
    out.resize(tokens * rows * item_size);
    for (const bool fast : {false, true}) {
      tg::linear(machine, weights, {x.data(), out.data(), tokens, dtype, fast}, bias.data());
      send(out);
    }
  }
}
