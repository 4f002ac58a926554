"""`rotate=True` and `--rotate` write files that llama.cpp runs as the same model."""

from pathlib import Path

import pytest
import torch
from helpers import multimodal
from helpers.families import family_file, family_model, output
from helpers.llama_cpp import llama_output
from helpers.models import TEXTS, byte_level_tokenizer, exact, random_ids
from helpers.released import released_model
from helpers.rotated import rotated_file
from helpers.rotated_cases import CASES, IDS, KEY, TIED, assert_same_file, distance, each_case, exhaustive, is_new
from helpers.support import relative_error
from helpers.tuning import is_packed, tuned

import torch_gguf as tg
from torch_gguf import cli


def test_other_families_are_refused_both_ways(tmp_path):
    with pytest.raises(tg.GGUFError, match="not for 'gemma2'; get a file"):
        exact(rotated_file(family_file(tmp_path, "gemma2"))[0])
    with pytest.raises(ValueError, match="refuses a rotated gemma2"):
        tg.save_model(family_model("gemma2"), tmp_path / "a.gguf", rotate=True)


@each_case("tied", "grouped")
def test_writing_a_rotated_file(case, tmp_path):
    model = family_model(CASES[case][0], **CASES[case][1])
    with pytest.warns(UserWarning, match="gives nonsense"):
        path = tg.save_model(model, tmp_path / "a.gguf", preset="F32", rotate=True, torch_only=True)
    assert "blk.1.ffn_up" in str(tg.GGUFFile(path).metadata[KEY + "weight_names"])
    assert distance(exact(path), model) < 1e-4


@is_new
def test_rotating_blocks_needs_a_preset(files, tmp_path):
    source, out = family_file(tmp_path, "llama"), tmp_path / "out.gguf"
    with pytest.raises(ValueError, match="name a preset"):
        tg.save_model(exact(source), out, rotate=True)
    cli.main(["convert", str(source), str(out), "--rotate"])
    assert is_packed(exact(out).lm_head.parts[0].weight) and distance(exact(out), exact(source)) < 0.05


@pytest.mark.slow
@is_new
@pytest.mark.parametrize("options", [["--preset", "Q8_0"], ["--preset", "Q8_0", "--calibration", "text"]])
def test_rotating_a_dense_file(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(TEXTS[0])
    source = tg.save_model(model := family_model("qwen3_5"), "a.gguf", byte_level_tokenizer(), "BF16", torch_only=True)
    assert cli.main(["convert", str(source), "b.gguf", "--rotate", "--torch-only", *options]) == 0
    assert distance(exact("b.gguf"), model) < 0.05
    assert cli.main(["convert", "b.gguf", "c.gguf", "--no-rotate", "--torch-only", *options]) == 0
    assert KEY + "version" not in tg.GGUFFile("c.gguf").metadata and distance(exact("c.gguf"), model) < 0.07


def test_the_importance_is_of_the_rotated_input(files):
    path, true = files("llama")
    model, tokenizer, inputs = exact(path), byte_level_tokenizer(), []
    model.model.layers[1].mlp.down_proj.parts[0].register_forward_pre_hook(lambda _, given: inputs.append(given[0][0]))
    found = tg.Importance.collect(model, tokenizer, TEXTS[0])["blk.1.ffn_down.weight"]
    assert relative_error(found, torch.cat(inputs).square().mean(0)) < 1e-5
    assert relative_error(found, tg.Importance.collect(exact(true), tokenizer, TEXTS[0])["blk.1.ffn_down.weight"]) > 0.1


@is_new
@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "effort"),
    [("tied", "high"), *(pytest.param(case, "max", marks=exhaustive) for case in ("llama", "experts", "grouped"))],
)
def test_error_feedback_works_in_the_rotated_basis(case, effort, tmp_path):
    model, errors = family_model(CASES[case][0], **CASES[case][1]), []
    ids, tokenizer = random_ids(8, 64), byte_level_tokenizer()
    for each in ("quick", effort):
        path = tg.save_model(model, tmp_path / "a.gguf", tokenizer, "Q4_0", rotate=True, effort=each, torch_only=True)
        errors.append(relative_error(output(exact(path), ids), output(model, ids)))
    assert errors[1] < 0.95 * errors[0]


@is_new
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3", TIED),
        ("Qwen3.5-MoE", {}),
        *(
            pytest.param(name, {}, marks=exhaustive)
            for name in ("Llama-3.2", "mixtral", "qwen3_moe", "Qwen3-Next", "Qwen3.5")
        ),
    ],
)
def test_llama_cpp_runs_our_file_and_our_adapter(name, changes, tmp_path):
    model, adapter = released_model(name, **changes), tmp_path / "lora.gguf"
    path = tg.save_model(model, tmp_path / "a.gguf", byte_level_tokenizer(), "F32", rotate=True)
    assert relative_error(llama_output(path, IDS), output(model, IDS)) < 0.002
    # One packed matrix keeps the 16-bit ones packed too, and so in rotated layers.
    packed = tg.save_model(model, tmp_path / "b.gguf", preset="F16", formats={"token_embd": "Q8_0"}, rotate=True)
    tg.save_adapter(adapted := tuned(exact(packed)), adapter)
    path = tg.save_model(exact(packed), path, byte_level_tokenizer(), "F32")
    assert distance(adapted, model) > 0.05
    assert relative_error(llama_output(path, IDS, adapter=adapter), output(adapted, IDS)) < 0.002


def test_a_checkpoint_with_rotated_weights_is_refused(tmp_path, capsys):
    family_model("qwen3").config.save_pretrained(tmp_path)
    (tmp_path / "hadamard_packing.json").write_text('{"kind": "hadamard-weight-fold"}')
    assert cli.main(["convert", str(tmp_path), str(tmp_path / "a.gguf")]) == 1
    assert "are rotated" in capsys.readouterr().err


@pytest.mark.slow
@is_new
def test_with_a_projector(tmp_path):
    expected, path = multimodal.original("qwen3_5", **TIED), tmp_path / "a.gguf"
    tg.save_model(expected, path, multimodal.tokenizer_of("qwen3_5"), "Q8_0", rotate=True)
    model, inputs = exact(path, mmproj=True), multimodal.inputs_for("qwen3_5", path)
    assert tg.GGUFFile(path).metadata[KEY + "version"] == 2
    assert relative_error(multimodal.logits(model, inputs), multimodal.logits(expected, inputs)) < 0.05
    assert_same_file(tg.save_model(model, tmp_path / "b.gguf"), path)
