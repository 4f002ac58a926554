"""`convert` reads a checkpoint as its author meant it, or refuses it by its cause."""

import functools
import json

import pytest
import torch
import transformers
from helpers.aliases import save_checkpoint
from helpers.families import family_model, output
from helpers.models import exact, random_ids, tiny_model
from helpers.support import relative_error
from helpers.tuning import tuned
from safetensors.torch import load_file, save_file

IDS = random_ids(2, 20)
FP8 = {"quant_method": "compressed-tensors", "format": "float-quantized"}
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def assert_converts_to(command, tmp_path):
    def check(model):
        printed = command("convert", tmp_path, tmp_path / "out.gguf", "--preset", "F32")
        assert relative_error(output(exact(tmp_path / "out.gguf"), IDS), output(model, IDS)) < 1e-4
        return printed

    return check


@pytest.fixture
def refusal(command, tmp_path):
    def run():
        before, printed = set(tmp_path.iterdir()), command("convert", tmp_path, tmp_path / "out.gguf", status=1)
        assert set(tmp_path.iterdir()) == before
        return printed.err

    return run


def rewrite(folder, change, form="safetensors", format="pt"):
    """Replaces the weights that `change` returns, and removes those for which it gives None."""
    weights = load_file(path := folder / "model.safetensors")
    weights = {
        name: each.contiguous().clone() for name, each in (weights | change(weights)).items() if each is not None
    }
    path.unlink()
    if form == "bin":
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        save_file(weights, path, {"format": format})


def as_fp8(model, tile, weights):
    """Codes and scales for the projections. The model gets the values that they stand for."""
    changed = {}
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weight = weights[name]
        extent = [step or size for step, size in zip(tile, weight.shape, strict=True)]
        scales = torch.rand(len(weight) // extent[0], weight.shape[1] // extent[1]) / 200 + 0.001
        codes = (weight * 200).to(torch.float8_e4m3fn)
        model.get_parameter(name).copy_(codes.float() * torch.kron(scales, torch.ones(extent)))
        changed |= {name: codes, f"{name}_scale": scales.squeeze() if scales.numel() == 1 else scales}
        changed[name.replace("weight", "input_scale")] = torch.ones(1)
    return changed


MISFITS = {
    "transposed": (lambda weights: {DOWN: weights[DOWN].T}, {}, r"down_proj.weight in"),
    "short_norm": (
        lambda weights: {"model.norm.weight": torch.ones(1)},
        {},
        "shape [1], but config.json calls for [64]",
    ),
    "resized": (lambda weights: {}, {"vocab_size": 440}, "calls for [440, 64]"),
    "other_heads": (lambda weights: {}, {"num_key_value_heads": 4}, "k_proj"),
    "more_layers": (lambda weights: {}, {"num_hidden_layers": 1}, "model.layers.1."),
    "no_head": (lambda weights: {"lm_head.weight": None}, {}, "lm_head.weight"),
}


@pytest.mark.parametrize("name, form", [*((name, "safetensors") for name in MISFITS), ("transposed", "bin")])
def test_weights_that_do_not_fit_the_config_are_named(tmp_path, refusal, name, form):
    change, config, cause = MISFITS[name]
    rewrite(save_checkpoint(tmp_path, tiny_model(), **config), change, form)
    assert cause in refusal()


def test_the_shapes_of_experts_and_of_fp8_weights_are_checked(tmp_path, refusal):
    save_checkpoint(tmp_path, family_model("qwen3_moe"), moe_intermediate_size=128)
    assert "experts.down_proj" in refusal()
    rewrite(tmp_path, lambda weights: {"model.layers.1.mlp.experts.1.up_proj.weight": torch.ones(3, 64)})
    assert "differ in shape" in refusal()
    save_checkpoint(tmp_path, model := tiny_model(), quantization_config=FP8, intermediate_size=128)
    rewrite(tmp_path, functools.partial(as_fp8, model, (1, None)))
    assert "calls for [64, 128]" in refusal()


def test_prediction_layers_that_are_numbered_with_the_rest_are_left_out(tmp_path, assert_converts_to):
    model = tiny_model()
    rewrite(save_checkpoint(tmp_path, model), lambda weights: {"model.layers.2.eh_proj.weight": torch.ones(64, 128)})
    assert "predict further tokens" in assert_converts_to(model).out


@pytest.mark.parametrize("sizes", [("1GB", "100KB"), ("100KB", "1GB")])
def test_the_last_save_into_a_folder_counts(tmp_path, assert_converts_to, sizes):
    save_checkpoint(tmp_path, model := tiny_model()).joinpath("model.safetensors").unlink()
    for size in sizes:
        model.lm_head.weight.neg_()
        model.save_pretrained(tmp_path, max_shard_size=size)
    assert_converts_to(model)


def test_files_that_are_missing_or_damaged_are_named(tmp_path, refusal):
    (single := save_checkpoint(tmp_path, tiny_model()) / "model.safetensors").write_bytes(single.read_bytes()[:-9])
    assert "cut short" in refusal()
    single.write_text("version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in refusal()
    tiny_model().save_pretrained(tmp_path, max_shard_size="100KB")
    next(tmp_path.glob("model-00002-*")).unlink()
    assert "lacks model-00002" in refusal()


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
        {"rope_type": "linear", "factor": 4.0},
        None,
    ],
)
def test_scaling_that_was_added_by_hand_keeps_the_base(tmp_path, assert_converts_to, scaling):
    plain = {"rope_type": "default", "rope_theta": 50.0}
    save_checkpoint(tmp_path, tiny_model("Qwen3", rope_parameters=plain), rope_scaling=scaling)
    meant = {"rope_theta": 50.0} | scaling if scaling else plain
    assert_converts_to(tiny_model("Qwen3", rope_parameters=meant))


def test_scaling_that_was_added_by_hand_is_for_the_layers_without_a_window(tmp_path, assert_converts_to):
    model, scaling = family_model("gemma3"), {"rope_type": "linear", "factor": 3.0}
    save_checkpoint(tmp_path, model, rope_scaling=scaling)
    parameters = json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    parameters["full_attention"] |= scaling
    assert_converts_to(family_model("gemma3", rope_parameters=parameters))


def test_two_bases_for_rope_are_refused(tmp_path, refusal):
    save_checkpoint(tmp_path, tiny_model(), rope_theta=5e5)
    assert "rope_theta 500000.0, but 10000.0" in refusal()


@pytest.mark.parametrize("form", ["safetensors", "bin", "fp8"])
def test_a_tied_checkpoint_may_hold_only_the_head(tmp_path, assert_converts_to, form):
    model, embedding = tiny_model(tie_word_embeddings=True), "model.embed_tokens.weight"
    save_checkpoint(tmp_path, model, **{"quantization_config": FP8} if form == "fp8" else {})
    if form == "fp8":
        rewrite(tmp_path, functools.partial(as_fp8, model, (1, None)))
    rewrite(tmp_path, lambda weights: {"lm_head.weight": weights[embedding], embedding: None}, form)
    assert_converts_to(model)


def test_a_head_of_its_own_beats_the_configs_tie(tmp_path, assert_converts_to):
    save_checkpoint(tmp_path, tiny_model(), tie_word_embeddings=True)
    assert_converts_to(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "mxfp4", "compressed-tensors"])
def test_dense_weights_under_a_stale_quantization_config(tmp_path, assert_converts_to, method):
    save_checkpoint(tmp_path, model := tiny_model(), quantization_config={"quant_method": method})
    assert_converts_to(model)


@pytest.mark.parametrize("tile", [(None, None), (1, None), (1, 32), (32, 32)])
def test_fp8_of_compressed_tensors(tmp_path, assert_converts_to, tile):
    save_checkpoint(tmp_path, model := tiny_model(), quantization_config=FP8)
    rewrite(tmp_path, functools.partial(as_fp8, model, tile))
    assert_converts_to(model)


@pytest.mark.parametrize(
    "cause, config, dtype",
    [
        ("by MLX", {"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, torch.uint32),
        ("by MLX", {"quantization": {"bits": 4}}, torch.uint32),
        ("by bitsandbytes", {"quantization_config": {"quant_method": "bitsandbytes"}}, torch.uint8),
        ("as int-quantized", {"quantization_config": FP8 | {"format": "int-quantized"}}, torch.int8),
        ("does not name", {}, torch.int8),
        ("has no scale", {"quantization_config": FP8}, torch.float8_e4m3fn),
    ],
)
def test_other_quantizations_are_named(tmp_path, refusal, cause, config, dtype):
    rewrite(save_checkpoint(tmp_path, tiny_model(), **config), lambda _: {DOWN: torch.ones(64, 96).to(dtype)})
    assert cause in refusal()


def test_dense_weights_in_the_layout_of_mlx_are_named(tmp_path, refusal):
    rewrite(save_checkpoint(tmp_path, tiny_model()), lambda weights: {DOWN: weights[DOWN].T}, format="mlx")
    assert "MLX wrote them" in refusal()


def test_an_adapter_beside_merged_weights_is_not_applied_again(tmp_path, assert_converts_to, refusal):
    (model := tuned(tiny_model())).save_pretrained(tmp_path)
    assert "holds an adapter, not a model" in refusal()
    save_checkpoint(tmp_path, model := model.merge_and_unload())
    assert "--lora" in assert_converts_to(model).err
