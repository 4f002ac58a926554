"""`compare`, and the options of `convert` that measure a model or merge an adapter."""

import re
import subprocess

import pytest
import torch
from helpers.aliases import save_checkpoint
from helpers.families import output
from helpers.models import (
    TEXTS,
    byte_level_tokenizer,
    exact,
    peer,
    random_ids,
    sentencepiece_tokenizer,
    tiny_file,
    tiny_model,
)
from helpers.support import relative_error
from helpers.tuning import EXPERTS, tuned

import torch_gguf as tg
from torch_gguf.hf.calibration import fisher
from torch_gguf.hf.export import planning
from torch_gguf.hf.export.cost import Cost

IDS = random_ids(2, 20)


@pytest.fixture
def checkpoint(tmp_path):
    return save_checkpoint(tmp_path / "checkpoint", tiny_model(max_position_embeddings=64), byte_level_tokenizer())


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(TEXTS) * 3, "utf-8-sig")
    return tmp_path / "text.txt"


def figures(printed):
    return [float(number) for number in re.findall(r"\d+\.\d+", printed.out)]


@pytest.mark.parametrize("options", [["--preset", "Q4_K"], ["--size", "130K", "--effort", "high"]])
def test_a_dry_run_tells_what_a_real_one_writes(command, checkpoint, text, tmp_path, options):
    arguments = "convert", checkpoint, (out := tmp_path / "out.gguf"), "--calibration", text, *options
    before, printed = set(tmp_path.iterdir()), command(*arguments, "--dry-run")
    assert set(tmp_path.glob("[!.]*")) == before and not printed.err and not command(*arguments).err
    matrices = {name: info for name, info in tg.GGUFFile(out).tensors.items() if len(info.shape) > 1}
    expected = [[name, info.format.name, f"{info.nbytes:,}", "bytes"] for name, info in matrices.items()]
    assert [line.split() for line in printed.out.splitlines()[:-1]] == expected
    assert f"{out.stat().st_size:,} bytes" in printed.out.splitlines()[-1]


def test_a_long_run_tells_its_cost_first(command, checkpoint, tmp_path, monkeypatch):
    arguments = "convert", checkpoint, tmp_path / "out.gguf", "--preset", "Q4_0", "--effort", "high"
    needs = r"takes about \d+ min on \d+ CPU.*, [\d.]+ GB of memory and [\d.]+ GB of disk"
    assert re.search(needs, command(*arguments, "--dry-run").out)
    monkeypatch.setattr(planning, "estimate", lambda *_: Cost(1e17, 2e9, 1e18))
    monkeypatch.setattr(fisher, "collect", lambda *_: float("stopped"))
    printed = command(*arguments, status=1).err
    assert re.search(r"(?s)hours.*2.0 GB of memory.*GB are free.*stopped", printed)


@pytest.mark.parametrize("family, base", [("Llama", "file"), ("Llama", "checkpoint"), ("Mixtral", "file")])
@pytest.mark.parametrize("adapter", ["lora.gguf", "lora"])
def test_an_adapter_is_merged(command, checkpoint, tmp_path, family, base, adapter):
    targets = {"target_modules": ["q_proj"], "target_parameters": EXPERTS} if family == "Mixtral" else {}
    model = tuned(exact(path := tiny_file(tmp_path, family, byte_level_tokenizer())), **targets)
    tg.save_adapter(model, tmp_path / "lora.gguf")
    model.save_pretrained(tmp_path / "lora")
    options = "--lora", tmp_path / adapter, "--preset", "F32"
    command("convert", path if base == "file" else checkpoint, tmp_path / "out.gguf", *options)
    assert relative_error(output(exact(tmp_path / "out.gguf"), IDS), output(model, IDS)) < 1e-4


def test_adapters_that_do_not_fit_are_refused(command, tmp_path):
    tuned(tiny_model(num_hidden_layers=3)).save_pretrained(tmp_path / "deep")
    path = tiny_file(tmp_path)
    for cause, adapter in {"another model": "deep", "no adapter_config": ".", "no such file": "absent"}.items():
        assert cause in command("convert", path, tmp_path / "out.gguf", "--lora", tmp_path / adapter, status=1).err


def test_compare_takes_a_file_or_a_checkpoint(command, checkpoint, text, tmp_path):
    model, tokenizer = tiny_model(max_position_embeddings=64), byte_level_tokenizer()
    dense, small = (tg.save_model(model, tmp_path / f"{p}.gguf", tokenizer, p) for p in ("F32", "Q4_1"))
    small = tg.save_model(tuned(model).merge_and_unload(), small, tokenizer, "Q4_1")
    options = text, "--precision", "exact", "--chunks", 2
    assert figures(command("compare", dense, dense, *options)) == [0, 0, 100]
    ids = torch.tensor(tokenizer.encode(text.read_text("utf-8-sig"))[:128]).view(2, 64)
    p, q = (torch.distributions.Categorical(logits=output(exact(each), ids)[:, 32:63]) for each in (dense, small))
    each, same = torch.distributions.kl_divergence(p, q), (p.mode == q.mode).float().mean()
    for reference in dense, checkpoint:
        expected = torch.stack([each.mean(), each.std() / 62**0.5, 100 * same]).tolist()
        assert figures(command("compare", small, reference, *options)) == pytest.approx(expected, rel=1e-3)
    other = tiny_file(tmp_path, tokenizer=sentencepiece_tokenizer())
    assert "another vocabulary" in command("compare", small, other, text, status=1).err


@pytest.mark.slow
def test_compare_agrees_with_llama_cpp(command, tmp_path):
    small, dense = peer("models/smollm2-135m-Q4_K_M.gguf"), peer("models/smollm2-135m-BF16.gguf")
    text, options = peer("llama_cpp_python-*/vendor/llama.cpp/CONTRIBUTING.md"), ["-c", "256", "--chunks", "8"]
    program = [peer("build/bin/llama-perplexity"), "-f", text, "--no-escape", "-t", "1", *options]
    program += ["--kl-divergence-base", tmp_path / "logits"]
    subprocess.run([*program, "-m", dense], check=True, capture_output=True)
    report = subprocess.run([*program, "-m", small, "--kl-divergence"], check=True, capture_output=True, text=True)
    rows = re.findall(r"^ +8 .*? ([\d.]+) ± +[\d.]+ +[\d.]+ ± +[\d.]+ % +([\d.]+) ±", report.stdout, re.MULTILINE)
    divergence, _, agreement = figures(command("compare", small, dense, text, *options))
    assert [divergence, agreement] == pytest.approx(list(map(float, rows[0])), rel=0.05)
