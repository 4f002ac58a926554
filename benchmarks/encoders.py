"""Each encoder's error and time as a share of ggml's, on a model's weights, with and without importance.

python benchmarks/encoders.py path/to/libggml-base.so path/to/transformers-model text.txt
"""

import argparse
import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

import torch_gguf as tg
from torch_gguf.formats import FORMATS, Format

CONTEXT, CHUNKS = 512, 4  # of the calibration text
NAMES = [name for name in FORMATS if name not in ("Q8_1", "Q8_K")]  # ggml keeps those two for activations

Sample = tuple[Tensor, Tensor]  # float32 weights, and the mean square of each column's input


class Ggml:
    def __init__(self, path: Path) -> None:
        self.library = ctypes.CDLL(str(path))
        self.library.ggml_quantize_requires_imatrix.restype = ctypes.c_bool
        pointer, size = ctypes.c_void_p, ctypes.c_int64
        self.library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, size, size, size, pointer]
        self.pool = ThreadPoolExecutor(torch.get_num_threads())

    def encode(self, dense: Tensor, format: Format, importance: Tensor | None) -> Tensor:
        rows, columns = dense.shape
        if importance is None and self.library.ggml_quantize_requires_imatrix(format.type_id):
            importance = torch.ones(columns)
        blocks = torch.empty(rows, format.row_bytes(columns), dtype=torch.uint8)
        addresses, step = (dense.data_ptr(), blocks.data_ptr()), -(-rows // torch.get_num_threads())

        def encode_rows(first: int) -> None:
            extent = first * columns, min(step, rows - first), columns
            weights = None if importance is None else importance.data_ptr()
            self.library.ggml_quantize_chunk(format.type_id, *addresses, *extent, weights)

        list((map if step == rows else self.pool.map)(encode_rows, range(0, rows, step)))
        return blocks

    def decode(self, blocks: Tensor, format: Format) -> Tensor:
        values = torch.empty(len(blocks), format.columns(blocks.shape[1]))
        decode = getattr(self.library, "dequantize_row_" + format.name.lower().replace("_k", "_K"))
        decode(ctypes.c_void_p(blocks.data_ptr()), ctypes.c_void_p(values.data_ptr()), ctypes.c_int64(values.numel()))
        return values


def our_encode(dense: Tensor, format: Format, importance: Tensor | None) -> Tensor:
    return tg.quantize(dense, format, importance).blocks


def load_samples(folder: Path, text: Path, layer_count: int) -> list[Sample]:
    """The matrices of evenly spaced layers, cut to a multiple of 256 columns."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).base_model.requires_grad_(False)
    chosen = torch.linspace(0, len(model.layers) - 1, layer_count).round().int().tolist()
    squares = {m: [] for i in chosen for m in model.layers[i].modules() if isinstance(m, torch.nn.Linear)}
    for module in squares:
        module.register_forward_pre_hook(lambda module, inputs: squares[module].append(inputs[0][0].square()))
    ids = AutoTokenizer.from_pretrained(folder)(text.read_text(), return_tensors="pt", verbose=False).input_ids
    for chunk in ids.split(CONTEXT, 1)[:CHUNKS]:
        model(chunk)
    ends = {module: module.in_features // 256 * 256 for module in squares}
    return [(m.weight[:, :end].contiguous(), torch.cat(squares[m]).mean(0)[:end]) for m, end in ends.items()]


def timed(encode: Callable[..., Tensor], *arguments: object) -> tuple[Tensor, float]:
    """The blocks, and the best time of as many calls as fit in 20 ms."""
    times: list[float] = []
    while sum(times) < 0.02:
        start = time.perf_counter()
        blocks = encode(*arguments)
        times.append(time.perf_counter() - start)
    return blocks, min(times)


def compare(ggml: Ggml, format: Format, samples: list[Sample], weighted: bool) -> list[str]:
    """The mean and the worst of the matrices' error ratios, and the ratio of the total times."""
    results = torch.empty(2, len(samples), 2)  # ours and ggml's, by matrix: error and time
    for side, encode in enumerate((our_encode, ggml.encode)):
        encode(samples[0][0][:1], format, None)  # builds the tables
        for i, (dense, importance) in enumerate(samples):
            blocks, seconds = timed(encode, dense, format, importance if weighted else None)
            squares = (ggml.decode(blocks, format) - dense).double().square() * (importance if weighted else 1)
            results[side, i] = torch.tensor([squares.mean().sqrt(), seconds])
    errors, times = results[0, :, 0] / results[1, :, 0], results[..., 1].sum(1)
    return [f"{errors.mean():.3f}", f"{errors.max():.3f}", f"{times[0] / times[1]:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("libggml_base", type=Path)
    parser.add_argument("model", type=Path, help="the folder of a dense decoder-only model")
    parser.add_argument("text", type=Path, help="from which the importance is collected")
    parser.add_argument("--layers", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=1, help="for both sides; default: %(default)s")
    parser.add_argument("--formats", nargs="+", choices=NAMES, default=NAMES, metavar="FORMAT")
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    ggml, samples = Ggml(options.libggml_base), load_samples(options.model, options.text, options.layers)
    print(f"{len(samples)} matrices, {sum(dense.numel() for dense, _ in samples) / 1e6:.1f} million weights\n")
    print("| Format | Error | Worst | Time | Error, with importance | Worst | Time |\n|---|" + "--:|" * 6)
    for name in options.formats:
        cells = [cell for weighted in (False, True) for cell in compare(ggml, FORMATS[name], samples, weighted)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
