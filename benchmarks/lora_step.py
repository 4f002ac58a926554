"""One LoRA step over a packed model, beside the same at TRL's defaults, the dense model's and bitsandbytes' NF4.

    python benchmarks/lora_step.py model.gguf
    python benchmarks/lora_step.py model.gguf --tokens 2048 --checkpointing --bases packed --rounds 1 --steps 1

Needs Linux and peft, and trl or bitsandbytes for their rows. Rank 8 on all linear layers, and AdamW. The default dtype
is the dense model's fastest: bfloat16 where the processor has instructions for it, and otherwise float32. Each base
runs in a fresh process, in turns, and its time is that of the fastest step. Added memory is the anonymous memory of the
first forward and backward pass, so without the weights and the optimizer.
"""

import argparse
import tempfile
import threading
import time
from pathlib import Path

import peft
import torch
import transformers
from measuring import in_fresh_process, memory, seconds

import torch_gguf

RANK = 8
PACKED, TRL, DENSE, NF4 = BASES = "packed", "trl", "dense", "nf4"
FASTEST_DTYPE = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"


def write_peers(options: argparse.Namespace, folder: Path) -> None:
    """Both as checkpoints, so that no process is charged for quantizing."""
    dtype = options.dtype
    torch_gguf.from_pretrained(options.model, dtype=dtype, dequantize=True).save_pretrained(folder / DENSE)
    if NF4 in options.bases:
        nf4 = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
        load_checkpoint(folder / DENSE, dtype, quantization_config=nf4).save_pretrained(folder / NF4)


def load_checkpoint(folder: Path, dtype: str, **options: object) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map="cpu", use_kernels=False, **options
    )


def load(base: str, options: argparse.Namespace, folder: Path) -> peft.PeftModel:
    if base in (PACKED, TRL):
        model = torch_gguf.from_pretrained(options.model, dtype=options.dtype)
    else:
        model = load_checkpoint(folder / base, options.dtype)
    if options.layers:
        del model.base_model.layers[options.layers :]
    if options.checkpointing:
        model.gradient_checkpointing_enable()
    if base == TRL:  # as its SFTTrainer does
        from trl.trainer.utils import add_fused_lm_head

        add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
    return peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear")).train()


def measure(base: str, options: argparse.Namespace, folder: Path) -> tuple[float, int, int]:
    torch.set_num_threads(options.threads)
    after_imports, model = memory("VmRSS"), load(base, options, folder)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    ids = torch.randint(model.config.vocab_size, (1, options.tokens))
    anonymous, is_over = [memory("RssAnon")], threading.Event()

    def follow() -> None:  # Linux records no peak of anonymous memory alone.
        while not is_over.is_set():
            anonymous.append(memory("RssAnon"))
            time.sleep(0.005)

    def step() -> None:
        with torch.autocast("cpu", enabled=base == TRL):
            loss = model(
                input_ids=ids, labels=ids, use_cache=False, **{"fused_lm_head": True} if base == TRL else {}
            ).loss
        loss.backward()
        is_over.set()
        optimizer.step()
        optimizer.zero_grad()

    threading.Thread(target=follow, daemon=True).start()
    fastest = min(seconds(step) for _ in range(options.steps))
    return fastest, memory("VmHWM") - after_imports, max(anonymous) - anonymous[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--bases", nargs="+", choices=BASES, default=BASES, help="default: all")
    parser.add_argument("--tokens", type=int, default=512, help="default: %(default)s")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--layers", type=int, help="runs only so many")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each base; default: %(default)s")
    parser.add_argument("--steps", type=int, default=3, help="in each turn; default: %(default)s")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default=FASTEST_DTYPE, help="default: %(default)s")
    options = parser.parse_args()

    runs: dict[str, list[tuple[float, int, int]]] = {base: [] for base in options.bases}
    with tempfile.TemporaryDirectory() as folder:
        if runs.keys() & {DENSE, NF4}:
            in_fresh_process(write_peers, options, Path(folder))
        for base in list(runs) * options.rounds:
            runs[base].append(in_fresh_process(measure, base, options, Path(folder)))
    print(f"{options.dtype}, {options.threads} threads\n")
    print("| Base | Step, s | Peak memory above the imports, MB | Added memory, MB |\n|---|--:|--:|--:|")
    for base, results in runs.items():
        times, peaks, added = zip(*results, strict=True)
        print(f"| {base} | {min(times):.2f} | {max(peaks) / 1e6:,.0f} | {max(added) / 1e6:,.0f} |")


if __name__ == "__main__":
    main()
