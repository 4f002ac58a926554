"""Fine-tune a GGUF model on conversations with LoRA, and write the adapter and a merged file for llama.cpp.

python examples/finetune_lora.py                          # teaches SmolLM2-135M-Instruct a few invented facts
python examples/finetune_lora.py model.gguf chats.jsonl --merged tuned.gguf
accelerate launch --use_fsdp --fsdp_version 2 --num_processes 2 examples/finetune_lora.py model.gguf chats.jsonl

Each line is {"messages": [{"role": "user", "content": ...}, ...]}. To train on the answers alone, give "prompt" and
"completion" instead, each as a list of messages. Needs `pip install trl peft`.
"""

import argparse
import json
import os
from pathlib import Path

import accelerate
import datasets
import peft
import torch
import transformers
import trl
from torch.distributed.tensor import DTensor

import torch_gguf as tg


def tune(model, conversations: list[dict], folder: Path, **settings) -> trl.SFTTrainer:
    transformers.set_seed(0)
    settings = {"learning_rate": 2e-4, "per_device_train_batch_size": 4, "max_length": 2048} | settings
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(str(folder), use_cpu=not torch.cuda.is_available(), report_to="none", **settings),
        train_dataset=datasets.Dataset.from_list(conversations),
        processing_class=tg.load_tokenizer(model.name_or_path),
        peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    return trainer


def load(source: str | Path):
    """On one machine's GPUs, what does not fit stays in the file. With several processes, the trainer places it."""
    accelerate.utils.disable_fsdp_ram_efficient_loading()  # Every process maps the file, so none need wait for weights.
    is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    return tg.from_pretrained(source, device_map="auto" if is_alone and torch.cuda.is_available() else None)


def answer(model, tokenizer, messages: list[dict]) -> str:
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
    ids = model.generate(**inputs, max_new_tokens=24, do_sample=False, use_cache=True)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="a GGUF file, folder or Hub repository, with a chat template")
    parser.add_argument("conversations", nargs="?", type=Path, help="a JSONL file")
    parser.add_argument("--adapter", type=Path, default=Path("lora.gguf"), help="default: %(default)s")
    parser.add_argument("--merged", type=Path, help="also write the tuned model here")
    parser.add_argument("--preset", default="Q4_K_M", help="of that; default: %(default)s")
    parser.add_argument("--effort", help="of that; default: the least that keeps the tuning")
    options = parser.parse_args()

    if options.conversations:
        lines = options.conversations.read_text("utf-8").split("\n")
        conversations, settings = [json.loads(line) for line in lines if line.strip()], {}
    else:
        from quillmoor import CONVERSATIONS, SETTINGS

        conversations, settings = CONVERSATIONS, SETTINGS
    if not (source := options.model):
        from quickstart import converted_model

        source = converted_model()

    folder = options.adapter.with_name(f"{options.adapter.stem}-run")  # checkpoints, and the adapter in PEFT's form
    trainer = tune(load(source), conversations, folder, **settings)
    adapter = {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    adapter = {
        name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in adapter.items()
    }  # FSDP
    if not trainer.is_world_process_zero():
        return
    trainer.model.save_pretrained(folder, state_dict=adapter)
    tokenizer = trainer.processing_class
    del trainer

    model = peft.PeftModel.from_pretrained(tg.from_pretrained(source), folder, torch_device="cpu")
    question = conversations[0].get("prompt") or conversations[0]["messages"][:-1]
    print(f"> {question[-1]['content']}\n{answer(model, tokenizer, question)}")
    tg.save_adapter(model, options.adapter)
    print(f"Run it with: llama-cli -m {source} --lora {options.adapter}")
    if options.merged:
        tg.save_model(model.merge_and_unload(), options.merged, preset=options.preset, effort=options.effort)
        print(f"Or merged:   llama-cli -m {options.merged}")


if __name__ == "__main__":
    main()
