"""One LoRA step over a packed model, beside the same over the dense model and bitsandbytes' NF4.

    python benchmarks/lora_step.py model.gguf

Needs Linux, peft and bitsandbytes. Rank 8 on all linear layers, 512 tokens and AdamW. The default dtype is the dense
model's fastest: bfloat16 where the processor has instructions for it, and otherwise float32. Each base runs in a fresh
process, in turns, and its time is that of the fastest step.
"""

import argparse
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from measuring import in_fresh_process, memory, seconds

import torch_gguf

TOKENS, RANK, STEPS = 512, 8, 3
PACKED, DENSE, NF4 = BASES = "torch_gguf", "dense", "bitsandbytes NF4"
FASTEST_DTYPE = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"


def write_peers(path: Path, folder: Path, dtype: str) -> None:
    """Both as checkpoints, so that no process is charged for quantizing."""
    torch_gguf.from_pretrained(path, dtype=dtype, dequantize=True).save_pretrained(folder / DENSE)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    load_checkpoint(folder / DENSE, dtype, quantization_config=nf4).save_pretrained(folder / NF4)


def load_checkpoint(folder: Path, dtype: str, **options: object) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map="cpu", use_kernels=False, **options
    )


def measure(base: str, path: Path, folder: Path, dtype: str, threads: int) -> tuple[float, int]:
    torch.set_num_threads(threads)
    after_imports = memory("VmRSS")
    model = torch_gguf.from_pretrained(path, dtype=dtype) if base == PACKED else load_checkpoint(folder / base, dtype)
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    ids = torch.randint(model.config.vocab_size, (1, TOKENS))

    def step() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return min(seconds(step) for _ in range(STEPS)), memory("VmHWM") - after_imports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each base; default: %(default)s")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default=FASTEST_DTYPE, help="default: %(default)s")
    options = parser.parse_args()

    runs: dict[str, list[tuple[float, int]]] = {base: [] for base in BASES}
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(write_peers, options.model, Path(folder), options.dtype)
        for base in BASES * options.rounds:
            runs[base].append(
                in_fresh_process(measure, base, options.model, Path(folder), options.dtype, options.threads)
            )
    print(f"{options.dtype}, {options.threads} threads\n")
    print("| Base | Step, s | Peak memory above the imports, MB |\n|---|--:|--:|")
    for base, results in runs.items():
        times, peaks = zip(*results, strict=True)
        print(f"| {base} | {min(times):.2f} | {max(peaks) / 1e6:,.0f} |")


if __name__ == "__main__":
    main()
