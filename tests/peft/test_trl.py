"""TRL's trainers at their defaults, and the example that uses one."""

import json
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import datasets
import peft
import pytest
import trl
from helpers import fsdp_on_cpu, ranks
from helpers.families import output
from helpers.models import byte_level_tokenizer, exact, random_ids, tiny_file
from helpers.support import relative_error

import torch_gguf as tg
from torch_gguf.hf.fused import layer_pieces, trl_head

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:.*packed form")

EXAMPLE = Path(__file__).parents[2] / "examples/finetune_lora.py"
IDS = random_ids(2, 12)
PROMPTS = [[{"role": "user", "content": f"{i}+1?"}] for i in range(8)]
RIGHT, WRONG = ([[{"role": "assistant", "content": f"{i + step}"}] for i in range(8)] for step in (1, 2))
CHATS = [prompt + answer for prompt, answer in zip(PROMPTS, RIGHT, strict=True)]
COLUMNS = {
    "SFT": {"messages": CHATS},
    "DPO": {"prompt": PROMPTS, "chosen": RIGHT, "rejected": WRONG},
    "GRPO": {"prompt": PROMPTS},
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("model"), tokenizer=byte_level_tokenizer())


def length(completions, **rest):
    return [float(len(set(completion[0]["content"]))) for completion in completions]


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_trainer_finds_the_tokenizer_and_takes_our_head_and_pieces(path, tmp_path, monkeypatch, kind):
    calls, log_probs = [], trl_head._log_probs
    monkeypatch.setattr(
        trl_head, "_log_probs", lambda given, *rest: calls.append(given["weight"]) or log_probs(given, *rest)
    )
    in_pieces, cut = layer_pieces.in_pieces, []
    monkeypatch.setattr(layer_pieces, "TOKENS", 16)
    monkeypatch.setattr(layer_pieces, "in_pieces", lambda *a, **k: cut.append(in_pieces(*a, **k)) or cut[-1])
    settings = {"max_steps": 2, "use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    trainer = getattr(trl, f"{kind}Trainer")(
        tg.from_pretrained(path),
        args=getattr(trl, f"{kind}Config")(
            tmp_path, **settings, **{"max_completion_length": 6} if kind == "GRPO" else {}
        ),
        train_dataset=datasets.Dataset.from_dict(COLUMNS[kind]),
        peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
        **{"reward_funcs": length} if kind == "GRPO" else {},
    )
    assert trainer.processing_class("1+1?") == tg.load_tokenizer(path)("1+1?")
    trainer.train()
    assert sum(isinstance(weight, tg.GGUFTensor) for weight in calls) >= 2
    assert sum(each is not None and each.requires_grad for each in cut) == 4  # two steps of two layers
    assert all(weight.any() for name, weight in trainer.model.named_parameters() if "lora_B.default" in name)


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_the_example_trains_alike_under_fsdp_and_in_one_process(tmp_path, is_tied):
    path = tiny_file(tmp_path, tokenizer=byte_level_tokenizer(), tie_word_embeddings=is_tied)
    rows = [{"messages": chat} for chat in CHATS]
    (chats := tmp_path / "chats.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "accelerate.commands.launch", "--use_fsdp", "--fsdp_version", "2", "--num_processes", "2"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port), fsdp_on_cpu.__file__]
    files = ["--adapter", tmp_path / "lora.gguf", "--merged", tmp_path / "merged.gguf", "--preset", "F32"]
    command = [sys.executable, *launch, EXAMPLE, path, chats, *files]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and "packed form" not in result.stderr, result.stderr[-6000:]
    held = [int(size) for size in re.findall(r"packed bytes: (\d+)", result.stdout)]
    assert held == pytest.approx([ranks.packed_bytes(exact(path)) / 2] * 2, rel=0.01)

    tune, base = runpy.run_path(str(EXAMPLE))["tune"], output(exact(path), IDS)

    def change_by(rows):
        tuned = tune(tg.from_pretrained(path), rows, tmp_path, per_device_train_batch_size=8).model
        tg.save_adapter(tuned, tmp_path / "alone.gguf")
        return output(tg.load_adapter(exact(path), tmp_path / "alone.gguf"), IDS) - base

    sharded, alone = output(tg.load_adapter(exact(path), tmp_path / "lora.gguf"), IDS) - base, change_by(rows)
    # FSDP computes in bfloat16, which flips Adam's step for small gradients. Losing a rank's rows must do far more.
    assert relative_error(sharded, alone) < relative_error(change_by(rows[:4]), alone) / 2
    assert relative_error(output(exact(tmp_path / "merged.gguf"), IDS) - base, sharded) < 0.01
