"""`convert` replaces none of its inputs, and no run throws away a calibration or leaves its temporaries."""

import os
import signal
import subprocess
import sys

import pytest
from helpers.aliases import save_checkpoint
from helpers.models import TEXTS, byte_level_tokenizer, exact, tiny_model
from helpers.tuning import tuned

import torch_gguf as tg
from torch_gguf.hf.calibration import fisher
from torch_gguf.hf.export import calibrated

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("inputs"), byte_level_tokenizer()
    save_checkpoint(folder / "checkpoint", model := tiny_model(max_position_embeddings=64, num_hidden_layers=1))
    (folder / "text.txt").write_text("\n".join(TEXTS) * 9, "utf-8")
    tg.Importance.collect(model, tokenizer, TEXTS[0]).save(folder / "imatrix.gguf")
    tg.save_model(model, folder / "split.gguf", tokenizer, max_shard_size=250_000)
    adapter = tuned(exact(tg.save_model(model, folder / "model.gguf", tokenizer)))
    adapter.save_pretrained(folder / "adapter")
    tg.save_adapter(adapter, folder / "lora.gguf")
    os.link(folder / "model.gguf", folder / "alias.gguf")
    (folder / "statistics").mkdir()
    (folder / "statistics/manifest.json").write_text("{}")
    return folder


@pytest.mark.parametrize(
    "arguments",
    [
        "model.gguf model.gguf",
        "model.gguf checkpoint/../alias.gguf",
        "split-00001-of-00002.gguf split-00002-of-00002.gguf",
        "split-00001-of-00002.gguf split.gguf --max-shard-size 50K",
        "checkpoint checkpoint/model.safetensors",
        "checkpoint checkpoint/tokenizer.json",
        "model.gguf text.txt --calibration text.txt",
        "model.gguf imatrix.gguf --importance imatrix.gguf",
        "model.gguf lora.gguf --lora lora.gguf",
        "model.gguf adapter/adapter_model.safetensors --lora adapter",
        "model.gguf statistics/manifest.json --statistics statistics",
    ],
)
def test_no_input_is_replaced(command, inputs, monkeypatch, arguments):
    monkeypatch.chdir(inputs)
    before = contents(inputs)
    assert "another name" in command("convert", *arguments.split(), status=1).err
    assert contents(inputs) == before


def test_an_effort_needs_something_to_spend_it_on(command, inputs, tmp_path):
    assert (
        "--preset" in command("convert", inputs / "model.gguf", tmp_path / "a.gguf", "--effort", "high", status=1).err
    )


def test_a_dry_run_leaves_its_measurements_to_the_real_one(command, inputs, tmp_path, monkeypatch):
    arguments = "convert", inputs / "model.gguf", tmp_path / "out.gguf", "--calibration", inputs / "text.txt"
    assert ".out.gguf.work" in command(*arguments, "--size", "100K", "--dry-run").out
    monkeypatch.setattr(fisher, "collect", None)
    command(*arguments, "--size", "90K")
    assert list(tmp_path.iterdir()) == [tmp_path / "out.gguf"]


def test_an_interrupted_calibration_outlives_other_runs(command, inputs, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    quick = "convert", inputs / "model.gguf", tmp_path / "out.gguf", "--preset", "Q4_0"
    high = *quick, "--effort", "high", "--calibration", inputs / "text.txt"
    with monkeypatch.context() as patch:
        patch.setattr(calibrated, "_with_admm", interrupt)
        command(*high, status=130)
    work = contents(tmp_path / ".out.gguf.work")
    monkeypatch.setattr(fisher, "collect", None)
    for mistake in ["--format", "atn_v=Q8_0"], ["--size", "1K"], ["--statistics", inputs], ["--format", "attn=Q4_K"]:
        command(*high, *mistake, status=1)
    command(*quick)
    assert work and contents(tmp_path / ".out.gguf.work") == work
    command(*high)
    assert list(tmp_path.iterdir()) == [tmp_path / "out.gguf"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="there are no such signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_signal_leaves_no_temporaries_for_good(command, inputs, tmp_path, name):
    script = f"""
import os, signal, sys, torch_gguf.cli, torch_gguf.hf.export.writing as writing
writing.encode = lambda *arguments: os.kill(os.getpid(), signal.{name})
torch_gguf.cli.main(sys.argv[1:])
"""
    arguments = "convert", inputs / "checkpoint", tmp_path / "out.gguf", "--max-shard-size", "20K"
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode == -getattr(signal, name)
    assert any(tmp_path.iterdir()) == (name == "SIGKILL")
    command(*arguments)
    assert not list(tmp_path.glob(".*"))


def test_a_write_in_progress_keeps_its_temporaries(inputs, tmp_path, monkeypatch):
    model, fsync = exact(inputs / "model.gguf"), os.fsync

    def write_meanwhile(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        tg.save_model(model, tmp_path / "out.gguf", preset="F16")

    monkeypatch.setattr(os, "fsync", write_meanwhile)
    assert tg.save_model(model, tmp_path / "out.gguf").read_bytes() == (inputs / "model.gguf").read_bytes()
