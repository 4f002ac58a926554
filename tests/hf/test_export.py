"""`save_model` and `Importance`."""

import errno
import os
import pickle
import re
import signal
import subprocess
import sys

import pytest
import torch
from helpers.families import family_file, family_model, output
from helpers.models import (
    TEXTS,
    byte_level_tokenizer,
    edited,
    exact,
    peer,
    random_ids,
    run_llama_cpp,
    tiny_file,
    tiny_model,
)
from helpers.support import relative_error
from helpers.tuning import tuned

import torch_gguf as tg
from torch_gguf.hf.export.planning import plan_export
from torch_gguf.hf.export.reading import Input
from torch_gguf.hf.export.recipe import Recipe
from torch_gguf.quantization.presets import PRESETS

pytestmark = pytest.mark.filterwarnings("error:.*packed form")

IDS = random_ids(2, 12)
TEXT = "\n".join(TEXTS)


@pytest.fixture
def path(tmp_path):
    return tiny_file(tmp_path, tokenizer=byte_level_tokenizer())


def formats_of(path):
    return {name: info.format.name for name, info in tg.GGUFFile(path).tensors.items()}


def blocks_of(path):
    return {name: t.blocks if isinstance(t, tg.GGUFTensor) else t for name, t in tg.load_file(path).items()}


DEEP = {"hidden_size": 256, "num_hidden_layers": 16, "num_attention_heads": 8}


def test_the_mix_of_q4_k_m(tmp_path):
    model = tiny_model(**DEEP | {"intermediate_size": 40})
    formats = formats_of(tg.save_model(model, tmp_path / "a.gguf", preset="Q4_K_M"))
    assert [i for i in range(16) if formats[f"blk.{i}.attn_v.weight"] == "Q6_K"] == [0, 1, 4, 7, 10, 13, 14, 15]
    names = ("token_embd", "output", "output_norm", "blk.2.attn_v", "blk.2.ffn_up", "blk.2.ffn_down")
    assert [formats[f"{name}.weight"] for name in names] == ["Q4_K", "Q6_K", "F32", "Q4_K", "Q4_K", "F16"]


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_loads_and_is_near_the_original(tmp_path, preset):
    model = tiny_model(hidden_size=256, num_hidden_layers=1)
    loaded = exact(tg.save_model(model, tmp_path / "a.gguf", preset=preset), dtype=torch.float32)
    usual = "Q8_0" if preset == "MXFP4_MOE" else PRESETS[preset].usual
    assert usual == formats_of(tmp_path / "a.gguf")["blk.0.ffn_up.weight"]
    limit = 0.6 if preset in ("Q1_0", "IQ1_S", "IQ1_M", "IQ2_XXS") else 0.35  # These cannot hold many zeros.
    for name, weight in loaded.named_parameters():
        assert relative_error(weight.dequantize(), model.get_parameter(name)) < limit, name


MIXES = {
    "llama": {**DEEP, "intermediate_size": 256},
    "qwen2": {"num_hidden_layers": 8, "tie_word_embeddings": True, "hidden_size": 96, "intermediate_size": 256},
    "mixtral": {**DEEP, "num_hidden_layers": 8, "num_local_experts": 8, "intermediate_size": 32},
    "falcon": DEEP,
    "qwen3_5": {"linear_value_head_dim": 16, "hidden_size": 256},
    "deepseek_v3": {"hidden_size": 256, "moe_intermediate_size": 256},
}


@pytest.mark.parametrize("family", MIXES)
@pytest.mark.slow
def test_the_mixes_are_llama_quantizes(tmp_path, family):
    program, model = peer("build/bin/llama-quantize"), family_model(family, **MIXES[family])
    dense = tg.save_model(model, tmp_path / "dense.gguf", preset="F16")
    unfit = set() if family in ("llama", "falcon") else {"Q1_0"}  # llama-quantize has no fallback for its rows
    for preset in PRESETS.keys() - {"F32", "F16", "BF16", *unfit}:
        chosen = plan_export(Input(model), dense, Recipe(preset)).text.formats
        report = subprocess.run(
            [program, "--dry-run", dense, preset], capture_output=True, text=True, check=True
        ).stderr
        theirs = dict(re.findall(r"(\S+\.weight) +- \[.*-> +[\d.]+ MiB \((\w+)\)", report))
        assert len(theirs) > 8
        assert {name: chosen[name].name for name in theirs} == {n: f.upper() for n, f in theirs.items()}, preset


def test_patterns_override_the_preset_in_their_order(path):
    formats = {r"blk\.0\.attn_[qk]": "bf16", r"blk\.0": "Q4_1"}
    chosen = formats_of(tg.save_model(exact(path), path, formats=formats))
    names = ("blk.0.attn_q", "blk.0.attn_v", "blk.0.attn_norm", "blk.1.attn_q")
    assert [chosen[f"{name}.weight"] for name in names] == ["BF16", "Q4_1", "F32", "Q8_0"]


REFUSED = {
    "unknown preset": {"preset": "Q4"},
    "unknown format": {"formats": {"attn": "Q9"}},
    "not a regular expression": {"formats": {"(": "Q4_0"}},
    "matches no matrix": {"formats": {"q_proj": "Q4_0"}},
    "rows of 64, no multiple of Q4_K": {"formats": {"attn_q": "Q4_K"}},
    "max_shard_size": {"max_shard_size": "1GB"},
    "covers none": {"importance": tg.Importance()},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_option_is_named(path, cause):
    with pytest.raises(ValueError, match=cause):
        tg.save_model(exact(path), path, **REFUSED[cause])


def test_what_would_be_lost_is_refused(path):
    with pytest.raises(TypeError, match="merge_and_unload"):
        tg.save_model(tuned(exact(path)), path)
    model = exact(path, dequantize=True)
    model.model.extra = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"no place for model\.extra\.weight"):
        tg.save_model(model, path)
    del model.model.extra
    model.resize_token_embeddings(500, mean_resizing=False)
    with pytest.raises(ValueError, match="pass the tokenizer"):
        tg.save_model(model, path)


def test_a_merged_model_changes_only_its_merged_tensors(path):
    path = edited(path, {"general.license": "mit", "llama.rope.scaling.finetuned": True})
    before, metadata = {name: t.clone() for name, t in blocks_of(path).items()}, tg.GGUFFile(path).metadata
    model = tuned(exact(path), target_modules=["q_proj"]).merge_and_unload()
    expected = output(model, IDS)
    tg.save_model(model, path, tg.load_tokenizer(path), "Q8_0")  # over the file that it is mapped from
    assert [name for name, t in blocks_of(path).items() if not torch.equal(t, before[name])] == [
        f"blk.{i}.attn_q.weight" for i in (0, 1)
    ]
    assert tg.GGUFFile(path).metadata == metadata
    assert torch.equal(output(model, IDS), expected) and relative_error(output(exact(path), IDS), expected) < 0.05


def test_changes_to_the_config_the_tokenizer_and_small_weights_are_written(path, tmp_path):
    model, tokenizer = exact(edited(path, {"general.license": "mit"}), rms_norm_eps=0.5), tg.load_tokenizer(path)
    model.model.norm.weight.data *= 2
    tokenizer.chat_template = "{{ messages[0].content }}"
    for each in (model, pickle.loads(pickle.dumps(model))):
        saved = tg.save_model(each, tmp_path / "a.gguf", tokenizer)
        assert torch.equal(output(exact(saved), IDS), output(model, IDS))
        assert tg.load_tokenizer(saved).chat_template == tokenizer.chat_template
        assert tg.GGUFFile(saved).metadata["general.license"] == "mit"


def test_an_offloaded_model_is_saved_whole(tmp_path):
    path = family_file(tmp_path, "qwen3_next", tie_word_embeddings=True)
    assert tg.save_model(exact(path, device_map={"": "disk"}), tmp_path / "a.gguf").read_bytes() == path.read_bytes()


def test_shards(path, tmp_path):
    first = tg.save_model(exact(path), tmp_path / "split.gguf", max_shard_size=40_000)
    shards = sorted(tmp_path.glob("split-*"))
    assert len(shards) > 2 and shards[0] == first and all(shard.stat().st_size < 42_000 for shard in shards[1:])
    assert tg.save_model(exact(shards[-1]), tmp_path / "joined.gguf").read_bytes() == path.read_bytes()


def test_llama_cpp_reads_our_shards(path, tmp_path):
    first = tg.save_model(exact(path), tmp_path / "split.gguf", max_shard_size=40_000)
    run_llama_cpp("llama-bench", "-m", first, "-p", 2, "-n", 0, "-r", 1, "-t", 1)


@pytest.mark.parametrize("max_shard_size", [None, 40_000])
def test_a_full_disk_leaves_the_old_files_whole(path, tmp_path, monkeypatch, max_shard_size):
    tg.save_model(model := exact(path), path, max_shard_size=max_shard_size)
    before, room = {file: file.read_bytes() for file in tmp_path.iterdir()}, [None] * (2 if max_shard_size else 0)

    def fsync(descriptor):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    model.model.layers[0].input_layernorm.weight.data *= 2
    with pytest.raises(OSError, match="No space"):
        tg.save_model(model, path, max_shard_size=max_shard_size)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="there is no SIGKILL")
def test_a_kill_leaves_the_old_file_whole(path):
    script = """
import os, signal, sys, torch_gguf as tg, torch_gguf.hf.export.writing as writing
writing.encode = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
tg.save_model(tg.from_pretrained(sys.argv[1]), sys.argv[1], formats={"blk.1.ffn_up": "Q4_0"})
"""
    before = path.read_bytes()
    assert subprocess.run([sys.executable, "-c", script, path], capture_output=True).returncode == -signal.SIGKILL
    assert path.read_bytes() == before


def test_importance_is_the_mean_square_of_each_input():
    model, tokenizer, inputs = tiny_model(), byte_level_tokenizer(), []
    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda module, x: inputs.append(x[0][0]))
    importance = tg.Importance.collect(model, tokenizer, TEXT, context=64)
    assert sum(map(len, inputs)) == len(tokenizer.encode(TEXT)) > 64
    assert relative_error(importance["blk.1.ffn_down.weight"], torch.cat(inputs).square().mean(0)) < 1e-6
    assert not any(module._forward_pre_hooks for module in model.model.layers[0].modules())


@pytest.mark.parametrize(
    "family", ["qwen3_5_moe", "gpt_oss", "deepseek_v3", "gpt2", "t5", "bert", "llama4", "nemotron_h_moe", "deepseek_v4"]
)
def test_packed_and_dense_models_have_the_same_importance(tmp_path, family):
    path = family_file(tmp_path, family)
    ours, theirs = (
        tg.Importance.collect(exact(path, dequantize=d), byte_level_tokenizer(), TEXT) for d in (False, True)
    )
    ours.save(tmp_path / "imatrix.gguf")
    loaded = tg.Importance.load(tmp_path / "imatrix.gguf")
    assert loaded.keys() == theirs.keys() and all(relative_error(loaded[name], theirs[name]) < 1e-3 for name in loaded)
    assert all(loaded[name].dim() == 1 + ("_exps" in name) for name in loaded)
    tg.save_model(exact(path), tmp_path / "a.gguf", preset="Q4_0", importance=loaded)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5"])
def test_importance_agrees_with_llama_imatrix_and_llama_quantize_reads_it(tmp_path, family):
    tokenizer, text = byte_level_tokenizer(), "The 12 quick foxes jump over a lazy dog; why? " * 3 + TEXTS[0] + TEXTS[3]
    model = family_model(family, linear_key_head_dim=32, linear_value_head_dim=32)  # llama.cpp needs them equal
    path = tg.save_model(model, tmp_path / "a.gguf", tokenizer)
    (tmp_path / "text").write_text(text * 2, encoding="utf-8")
    context = len(tokenizer.encode(text)) // 2
    options = ["-f", tmp_path / "text", "-c", context, "-b", context, "--chunks", 1, "--no-ppl", "-t", 1]
    run_llama_cpp("llama-imatrix", "-m", path, "-o", tmp_path / "theirs.gguf", *options)
    theirs = tg.Importance.load(tmp_path / "theirs.gguf")
    ours = tg.Importance.collect(exact(path), tokenizer, tokenizer.decode(tokenizer.encode(text)[:context]))
    shared = theirs.keys() & ours.keys()
    assert all("ffn_gate_inp" in name for name in theirs.keys() - shared) and len(shared) > 10
    assert all(relative_error(ours[name], theirs[name]) < 0.02 for name in shared)
    ours.save(tmp_path / "ours.gguf")
    run_llama_cpp("llama-quantize", "--imatrix", tmp_path / "ours.gguf", path, tmp_path / "b.gguf", "IQ2_M", 1)


def test_importance_that_does_not_fit_is_refused(path, tmp_path):
    with pytest.raises(tg.GGUFError, match="not an importance matrix"):
        tg.Importance.load(path)
    with pytest.raises(ValueError, match="empty"):
        tg.Importance.collect(exact(path), byte_level_tokenizer(), "")
    other = tg.Importance.collect(tiny_model(hidden_size=96), byte_level_tokenizer(), TEXT)
    with pytest.raises(ValueError, match="for another model"):
        tg.save_model(exact(path), path, preset="Q4_0", importance=other)
    other.save(tmp_path / "imatrix.gguf")
    with pytest.raises(tg.GGUFError, match="an importance matrix, not a model"):
        tg.from_pretrained(tmp_path / "imatrix.gguf")
