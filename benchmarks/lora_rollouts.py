"""Decoding as TRL's GRPO calls it, with a LoRA adapter on, beside plain `generate` of the base model.

python benchmarks/lora_rollouts.py model.gguf

A generation takes up to a minute, over which a machine's speed drifts. So each model has a process, and the two take
turns of half a second. That needs POSIX signals.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import peft
import torch
from measuring import seconds
from trl.trainer.utils import add_fused_lm_head

import torch_gguf

SHORT = 8  # tokens, whose time is taken off with the prompt's
TURN_SECONDS = 0.5


def generate_on_request(pipe: Connection, path: Path, batch: int, is_tuned: bool) -> None:
    model = torch_gguf.from_pretrained(path)
    if is_tuned:
        model.gradient_checkpointing_enable()
        add_fused_lm_head(model)
        config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config).train()
    ids = torch.randint(model.config.vocab_size, (batch, 16), generator=torch.Generator().manual_seed(0))
    settings = {"attention_mask": torch.ones_like(ids), "do_sample": True, "top_k": 0, "disable_compile": is_tuned}
    while count := pipe.recv():
        model.generate(input_ids=ids, min_new_tokens=count, max_new_tokens=count, **settings)
        pipe.send(None)


def seconds_in_turns(workers: dict[int, Connection], tokens: int) -> list[float]:
    """How long each process runs to generate `tokens`. The other one is stopped meanwhile."""
    spent, running = dict.fromkeys(workers, 0.0), dict(workers)
    for pid, pipe in workers.items():
        os.kill(pid, signal.SIGSTOP)
        pipe.send(tokens)
    while running:
        for pid, pipe in list(running.items()):
            os.kill(pid, signal.SIGCONT)
            spent[pid] += seconds(partial(pipe.poll, TURN_SECONDS))
            if pipe.poll():
                running.pop(pid).recv()
            else:
                os.kill(pid, signal.SIGSTOP)
    return list(spent.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--batch", type=int, default=8, help="default: %(default)s, as in GRPO")
    parser.add_argument("--tokens", type=int, default=512, help="default: %(default)s, as in GRPO")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    options = parser.parse_args()

    context, workers = multiprocessing.get_context("spawn"), {}
    try:
        for is_tuned in (False, True):
            pipe, other_end = context.Pipe()
            process = context.Process(
                target=generate_on_request, args=(other_end, options.model, options.batch, is_tuned)
            )
            process.daemon = True
            process.start()
            other_end.close()
            workers[process.pid] = pipe
        seconds_in_turns(workers, SHORT)  # The first call records the step.
        pairs = []
        for _ in range(options.rounds):
            short, long = (seconds_in_turns(workers, count) for count in (SHORT, SHORT + options.tokens))
            pairs.append([options.batch * options.tokens / (b - a) for a, b in zip(short, long, strict=True)])
    finally:
        for pid in workers:
            os.kill(pid, signal.SIGCONT)
    for pipe in workers.values():
        pipe.send(0)
    for child in multiprocessing.active_children():
        child.join()
    base, rollouts = map(statistics.median, zip(*pairs, strict=True))
    ratios = [rollouts / base for base, rollouts in pairs]
    print(f"Tokens a second: plain {base:.1f}, rollouts {rollouts:.1f}; median ratio {statistics.median(ratios):.2f}")
    print("Each round:", ", ".join(f"{ratio:.3f}" for ratio in ratios))


if __name__ == "__main__":
    main()
