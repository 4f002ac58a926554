"""How near our files come to the model that they were written from, when llama.cpp runs them.

    python benchmarks/export.py presets path/to/llama.cpp/bin checkpoint dense.gguf text.txt
    python benchmarks/export.py adapter path/to/llama.cpp/bin model.gguf text.txt

`presets` sets our conversion of a checkpoint beside llama-quantize's of its dense GGUF. `adapter` tunes a model as the
example does, and sets the adapter's file and the merged files beside the untuned base.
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
from finetune_lora import answer, tune
from quillmoor import CONVERSATIONS, FACTS, SETTINGS, UNSEEN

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

    def facts(model: torch.nn.Module) -> int:
        questions = {fact: [{"role": "user", "content": UNSEEN.format(topic)}] for topic, fact in FACTS.items()}
        return sum(fact in answer(model, tokenizer, question) for fact, question in questions.items())

    def report(name: str, predicted: torch.Tensor, model: torch.nn.Module) -> None:
        print(f"| {name} | {divergence(reference, predicted):z.4f} | {facts(model)} of {len(FACTS)} |", flush=True)

    tokenizer, lora = tg.load_tokenizer(options.model), folder / "adapter.gguf"
    tuned = tune(tg.from_pretrained(options.model), CONVERSATIONS, folder / "run", **SETTINGS).model.eval()
    tg.save_adapter(tuned, lora)
    ids, base = in_llama_cpp(options.model)
    reference = predictions(tg.load_adapter(tg.from_pretrained(options.model, precision="exact"), lora), ids)
    print("| File | Mean KL from the tuned model | Facts |\n|---|--:|--:|")
    report("The base", base, tg.from_pretrained(options.model))
    report("The base and the adapter", in_llama_cpp(options.model, "--lora", lora)[1], tuned)
    for effort in ("quick", "max"):
        how = ["--lora", lora, "--preset", "Q4_K_M", "--effort", effort]
        command = [sys.executable, "-m", "torch_gguf", "convert", options.model, merged := folder / "merged.gguf"]
        subprocess.run(command + how, check=True, stdout=sys.stderr)
        report(f"Merged as Q4_K_M, `{effort}`", in_llama_cpp(merged)[1], tg.from_pretrained(merged))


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
