"""Adapters on a rotated model train, merge and are saved as on the true one."""

import peft
import pytest
import torch
from helpers.families import output
from helpers.llama_cpp import RefusedError, llama_output
from helpers.models import byte_level_tokenizer, exact, random_ids
from helpers.released import released_model
from helpers.rotated import rotated_file
from helpers.rotated_cases import IDS, KEY, distance, each_case, exhaustive
from helpers.support import relative_error
from helpers.tuning import EXPERTS, tuned

import torch_gguf as tg
from torch_gguf import cli


@pytest.mark.filterwarnings("ignore:.*(finer|former formats|tie_word|save_embedding)")
@each_case("llama", "experts", "grouped")
def test_lora_trains_and_merges_as_on_the_true_model(files, case, tmp_path):
    path, true = files(case)
    settings = {
        "target_modules": ["q_proj", "k_proj", "out_proj", "in_proj_qkvz", "in_proj_z", "embed_tokens", "lm_head"]
    }
    settings |= {"target_parameters": EXPERTS} if case in ("experts", "tiled", "mixtral") else {}
    if case == "tied":  # A dense model would merge both updates into the one matrix.
        settings["target_modules"] = settings["target_modules"][:-2]
    model, expected = tuned(exact(path), **settings), tuned(exact(true, dequantize=True), **settings)
    for each in (model, expected):
        each(IDS, labels=IDS).loss.backward()
    ours = dict(model.named_parameters())
    for name, weight in expected.named_parameters():
        assert weight.grad is None or relative_error(ours[name].grad, weight.grad) < 1e-3

    model.save_pretrained(tmp_path / "adapter")
    for base in (exact(path), exact(true, dequantize=True)):
        assert distance(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), expected) < 1e-4
    merged = model.merge_and_unload()
    assert distance(merged, expected) < 1e-4
    assert distance(exact(tg.save_model(merged, tmp_path / "merged.gguf", torch_only=True)), expected) < 1e-4
    assert distance(tg.requantize(merged), expected) < distance(exact(true), expected) / 2


def test_unmerging_leaves_no_update(files):
    model = tuned(exact(path := files("llama")[0]), target_modules=["q_proj"])
    model.merge_adapter()
    model.unmerge_adapter()
    model = model.unload()
    assert distance(model, exact(path)) < 1e-4
    assert tg.requantize(model).model.layers[0].self_attn.q_proj.parts[0].weight.format.name == "Q4_0"


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [5]}]
)
def test_modules_that_are_trained_whole_are_in_the_true_basis(files, settings, tmp_path):
    path, true = files("llama")
    (model := tuned(exact(path), target_modules=["v_proj"], **settings)).save_pretrained(tmp_path)
    assert distance(peft.PeftModel.from_pretrained(exact(true, dequantize=True), tmp_path), model) < 1e-4
    expected = output(model, IDS)
    saved = tg.save_model(model.merge_and_unload(), tmp_path / "merged.gguf")
    assert relative_error(output(exact(saved), IDS), expected) < 1e-4


@pytest.mark.slow
def test_the_command_merges_into_a_tied_file(files, tmp_path):
    (model := tuned(exact(path := files("tied")[0]), target_modules=["q_proj", "lm_head"])).save_pretrained(tmp_path)
    cli.main(["convert", str(path), str(out := tmp_path / "out.gguf"), "--lora", str(tmp_path), "--preset", "F32"])
    assert tg.GGUFFile(out).metadata[KEY + "version"] == 1 and distance(exact(out), model) < 1e-4


@pytest.mark.slow
def test_llama_cpp_refuses_an_adapter_on_a_rotated_table(tmp_path):
    plain = tg.save_model(released_model("qwen3"), tmp_path / "a.gguf", byte_level_tokenizer(), "F32")
    path, adapter = rotated_file(plain, embedding=True, format="Q8_0")[0], tmp_path / "lora.gguf"
    adapted = tuned(exact(path), target_modules=["embed_tokens"])
    with pytest.raises(ValueError, match="holds it rotated"):
        tg.save_adapter(adapted, adapter)
    tg.save_adapter(adapted, adapter, torch_only=True)
    assert distance(tg.load_adapter(exact(path), adapter), adapted) < 1e-4
    with pytest.raises(RefusedError):
        llama_output(path, IDS, adapter=adapter)


@pytest.mark.parametrize("case", ["tied", pytest.param("tiled", marks=exhaustive)])
def test_checkpointed_training_on_the_fused_layers(files, case):
    path, true = files(case)
    gradients = []
    for model in (tuned(tg.from_pretrained(path)), tuned(exact(true))):
        model.gradient_checkpointing_enable()
        model.train()(ids := random_ids(4, 64), labels=ids).loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
    assert relative_error(*gradients) < 0.2
