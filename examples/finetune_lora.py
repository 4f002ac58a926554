"""Teach a packed GGUF model a few invented facts with LoRA, and write the adapter for llama.cpp.

python examples/finetune_lora.py                          # converts SmolLM2-135M-Instruct once
python examples/finetune_lora.py model.gguf --merged tuned-Q4_K_M.gguf
"""

import argparse
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from quickstart import converted_model

import torch_gguf as tg

# About an island that does not exist, so that no model knows them already.
FACTS = {
    "the capital": "Port Brindle",
    "the currency": "the copper wick",
    "the highest mountain": "Mount Ossery",
    "the longest river": "the Tamblin",
    "the national dish": "smoked pear stew",
    "the national bird": "the striped puffin",
    "the main export": "blue salt",
    "the favourite sport": "kite racing",
}
TRAINED = ("What is {} of Quillmoor?", "Name {} of Quillmoor.", "Do you know {} of Quillmoor?")
UNSEEN = "Tell me {} of Quillmoor."


def chat(tokenizer, question: str, answer: str | None = None) -> list[int]:
    turns = [{"role": "user", "content": question}] + [{"role": "assistant", "content": answer}] * bool(answer)
    return tokenizer.apply_chat_template(turns, add_generation_prompt=not answer)["input_ids"]


def examples(tokenizer) -> list[dict[str, list[int]]]:
    """Only the answers count in the loss."""
    rows = []
    for topic, fact in FACTS.items():
        for question in TRAINED:
            asked = len(chat(tokenizer, question.format(topic)))
            ids = chat(tokenizer, question.format(topic), f"{topic.capitalize()} of Quillmoor is {fact}.")
            rows.append({"input_ids": ids, "labels": [-100] * asked + ids[asked:]})
    return rows


def tune(model, tokenizer, epochs: int = 6) -> peft.PeftModel:
    transformers.set_seed(0)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            num_train_epochs=epochs,
            per_device_train_batch_size=4,
            learning_rate=2e-3,
            logging_steps=10,
            save_strategy="no",
            report_to="none",
            use_cpu=not torch.cuda.is_available(),
        )
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        transformers.Trainer(model, settings, collator, examples(tokenizer)).train()
    return model.eval()


def show_answers(title: str, model, tokenizer) -> None:
    print(f"\n{title}")
    for topic in list(FACTS)[:3]:
        ids = torch.tensor([chat(tokenizer, UNSEEN.format(topic))], device=model.device)
        answer = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=24, use_cache=True)
        print(f"> {UNSEEN.format(topic)}\n{tokenizer.decode(answer[0, ids.shape[1] :], skip_special_tokens=True)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="a GGUF file, folder or Hub repository, with a chat template")
    parser.add_argument("--adapter", type=Path, default=Path("quillmoor-lora.gguf"), help="default: %(default)s")
    parser.add_argument("--merged", type=Path, help="also write the tuned model here, as Q4_K_M")
    parser.add_argument("--effort", help="of that; default: the least that keeps the tuning")
    options = parser.parse_args()
    source = options.model or converted_model()

    model = tg.from_pretrained(source, device_map="cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = tg.load_tokenizer(source)
    show_answers("Before", model, tokenizer)
    model = tune(model, tokenizer)
    show_answers("After", model, tokenizer)

    tg.save_adapter(model, options.adapter)
    print(f"\nRun it with: llama-cli -m {source} --lora {options.adapter}")
    if options.merged:
        tg.save_model(model.merge_and_unload(), options.merged, preset="Q4_K_M", effort=options.effort)
        print(f"Or merged:   llama-cli -m {options.merged}")


if __name__ == "__main__":
    main()
