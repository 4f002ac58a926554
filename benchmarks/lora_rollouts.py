"""Decoding as TRL's GRPO calls it, with a LoRA adapter on, beside plain `generate` of the base model.

python benchmarks/lora_rollouts.py model.gguf
"""

import argparse
import statistics
from pathlib import Path

import peft
import torch
from measuring import seconds
from trl.trainer.utils import add_fused_lm_head

import torch_gguf

SHORT = 8  # tokens, whose time is taken off with the prompt's


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--batch", type=int, default=8, help="default: %(default)s, as in GRPO")
    parser.add_argument("--tokens", type=int, default=512, help="default: %(default)s, as in GRPO")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    options = parser.parse_args()

    plain, tuned = (torch_gguf.from_pretrained(options.model) for _ in range(2))
    tuned.gradient_checkpointing_enable()
    add_fused_lm_head(tuned)
    tuned = peft.get_peft_model(tuned, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")).train()
    ids = torch.randint(plain.config.vocab_size, (options.batch, 16))

    def time_of(model: torch.nn.Module, count: int, **settings: object) -> float:
        settings |= {"input_ids": ids, "attention_mask": torch.ones_like(ids), "do_sample": True, "top_k": 0}
        return seconds(lambda: model.generate(**settings, min_new_tokens=count, max_new_tokens=count))

    def speed(model: torch.nn.Module, **settings: object) -> float:
        short, long = (time_of(model, count, **settings) for count in (SHORT, SHORT + options.tokens))
        return options.batch * options.tokens / (long - short)

    for model, settings in ((plain, {}), (tuned, {"disable_compile": True})):  # The first call records the step.
        time_of(model, SHORT, **settings)
    pairs = [(speed(plain), speed(tuned, disable_compile=True)) for _ in range(options.rounds)]
    base, rollouts = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(rollouts / base for base, rollouts in pairs)
    print(f"Tokens a second: plain {base:.1f}, rollouts {rollouts:.1f}; median ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
