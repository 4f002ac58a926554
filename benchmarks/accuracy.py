"""How far a packed model's logits are from its dequantized twin's, beside llama.cpp's on the same file and text.

python benchmarks/accuracy.py path/to/llama-perplexity model.gguf text.txt
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

import torch_gguf as tg

CONTEXT = 512
SCORED = slice(CONTEXT // 2, CONTEXT - 1)  # the positions of each chunk that llama-perplexity saves
RANGE = 16  # it raises each log-probability to within this much of the largest


def llama_cpp_predictions(
    program: Path, model: Path, text: Path, chunks: int, *more: object
) -> tuple[torch.Tensor, torch.Tensor]:
    """The token ids `[chunks, CONTEXT]`, and log-probabilities `[chunks, scored positions, vocabulary]`."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "logits")
        options = ["-m", model, "-f", text, "-c", CONTEXT, "--chunks", chunks, "--save-all-logits", saved, *more]
        result = subprocess.run([program, *map(str, options)], capture_output=True, text=True, errors="replace")
        data = saved.read_bytes() if saved.exists() else b""
    if result.returncode or len(data) <= 20:
        raise SystemExit(f"{program} saved no logits:\n{result.stderr[-1000:]}")
    _, vocabulary, chunks = np.frombuffer(data, np.int32, 3, offset=8).tolist()
    ids = np.frombuffer(data, np.int32, chunks * CONTEXT, offset=20).reshape(chunks, CONTEXT)
    row = np.dtype([("scale", "f4", 1), ("lowest", "f4", 1), ("codes", "u2", vocabulary + vocabulary % 2)])
    rows = np.frombuffer(data, row, offset=20 + ids.nbytes).reshape(chunks, -1)
    return torch.tensor(ids).long(), torch.from_numpy(rows["lowest"] + rows["scale"] * rows["codes"][..., :vocabulary])


def divergence(reference: torch.Tensor, other: torch.Tensor) -> float:
    """Mean KL between log-probabilities, cut off as llama.cpp's saved ones are so that all are treated alike."""
    cut, other_cut = (x.double().clamp(min=x.amax(-1, keepdim=True) - RANGE) for x in (reference, other))
    return float((reference.double().exp() * (cut - other_cut)).sum(-1).mean())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_perplexity", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path, help=f"of at least {2 * CONTEXT} tokens")
    parser.add_argument("--chunks", type=int, default=4, help=f"of {CONTEXT} tokens each; default: %(default)s")
    options = parser.parse_args()

    ids, peer = llama_cpp_predictions(options.llama_perplexity, options.model, options.text, options.chunks)
    if (tokenizer := tg.load_tokenizer(options.model)).add_bos_token:
        ids[:, 0] = tokenizer.bos_token_id  # as llama-perplexity does after saving them

    def logits(**how: object) -> torch.Tensor:
        model = tg.from_pretrained(options.model, dtype=torch.float32, **how)
        return torch.stack([model(chunk[None]).logits[0, SCORED] for chunk in ids])

    dense = logits(dequantize=True)
    packed = {precision: logits(precision=precision) for precision in ("exact", "fast")}
    reference = dense.log_softmax(-1)
    print(f"{options.model.name}, {dense.shape[0] * dense.shape[1]} positions, against the dequantized float32 model\n")
    print("| Run | Mean KL | Same top token | Largest logit error |\n|---|---|---|---|")
    rows = [(name, ours.log_softmax(-1), f"{(ours - dense).abs().max():.2g}") for name, ours in packed.items()]
    for name, predicted, error in [*rows, ("llama.cpp", peer, "")]:
        agreement = (predicted.argmax(-1) == reference.argmax(-1)).float().mean()
        print(f"| {name} | {divergence(reference, predicted):z.5f} | {agreement:.1%} | {error} |")


if __name__ == "__main__":
    main()
