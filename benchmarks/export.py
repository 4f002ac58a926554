"""How near our files come to the model that they were written from, when llama.cpp runs them.

    python benchmarks/export.py presets path/to/llama.cpp/bin checkpoint dense.gguf text.txt
    python benchmarks/export.py adapter path/to/llama.cpp/bin model.gguf text.txt

`presets` sets our conversion of a checkpoint beside llama-quantize's of its dense GGUF. `adapter` tunes a model as the
example does, and sets the adapter's file and the merged model beside the untuned base.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from accuracy import SCORED, divergence, llama_cpp_predictions

import torch_gguf as tg

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from finetune_lora import tune

PRESETS = ("Q4_K_M", "Q2_K", "IQ4_XS")


@torch.no_grad()
def predictions(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return torch.stack([model(input_ids=chunk[None]).logits[0, SCORED] for chunk in ids]).log_softmax(-1)


def presets(options: argparse.Namespace, folder: Path) -> None:
    original = transformers.AutoModelForCausalLM.from_pretrained(
        options.checkpoint, dtype=torch.float32, use_kernels=False
    )
    print("| Preset | Size, MB | llama-quantize's | Mean KL | llama-quantize's | Same token ids |")
    print("|---|--:|--:|--:|--:|---|")
    for preset in PRESETS:
        ours, theirs = files = folder / "ours.gguf", folder / "theirs.gguf"
        for command in (
            [sys.executable, "-m", "torch_gguf", "convert", options.checkpoint, ours, "--preset", preset],
            [options.programs / "llama-quantize", options.dense, theirs, preset],
        ):
            subprocess.run(command, check=True, capture_output=True)
        runs = [
            llama_cpp_predictions(options.programs / "llama-perplexity", f, options.text, options.chunks) for f in files
        ]
        reference = predictions(original, runs[1][0])
        sizes = " | ".join(f"{file.stat().st_size / 1e6:.2f}" for file in files)
        errors = " | ".join(f"{divergence(reference, predicted):.4f}" for _, predicted in runs)
        print(
            f"| {preset} | {sizes} | {errors} | {'yes' if torch.equal(runs[0][0], runs[1][0]) else 'no'} |", flush=True
        )


def adapter(options: argparse.Namespace, folder: Path) -> None:
    def in_llama_cpp(model: Path, *more: object) -> tuple[torch.Tensor, torch.Tensor]:
        return llama_cpp_predictions(options.programs / "llama-perplexity", model, options.text, options.chunks, *more)

    tuned = tune(tg.from_pretrained(options.model, precision="exact"), tg.load_tokenizer(options.model))
    ids, base = in_llama_cpp(options.model)
    reference = predictions(tuned, ids)
    tg.save_adapter(tuned, folder / "adapter.gguf")
    merged = tuned.merge_and_unload()
    runs = {
        "The base, in llama.cpp": base,
        "The base and our adapter, in llama.cpp": in_llama_cpp(options.model, "--lora", folder / "adapter.gguf")[1],
        "The merged model": predictions(merged, ids),
        "Its file, in llama.cpp": in_llama_cpp(tg.save_model(merged, folder / "merged.gguf"))[1],
        "The merged model after `requantize`": predictions(tg.requantize(merged), ids),
    }
    print("| Run | Mean KL from the tuned model |\n|---|--:|")
    for name, predicted in runs.items():
        print(f"| {name} | {divergence(reference, predicted):z.5f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for command, inputs in ((presets, ("checkpoint", "dense")), (adapter, ("model",))):
        subparser = commands.add_parser(command.__name__)
        for name in ("programs", *inputs, "text"):
            subparser.add_argument(name, type=Path)
        subparser.add_argument("--chunks", type=int, default=8, help="of 512 tokens each; default: %(default)s")
        subparser.set_defaults(run=command)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.run(options, Path(folder))


if __name__ == "__main__":
    main()
