"""What `save_model` and `requantize` do about an update that is finer than the format's steps."""

import pickle
import warnings

import pytest
import torch
from helpers.families import family_model, output
from helpers.models import byte_level_tokenizer, exact, random_ids, tiny_model
from helpers.support import relative_error
from helpers.tuning import EXPERTS, is_packed, tuned

import torch_gguf as tg
from torch_gguf.hf.calibration import fisher

IDS = random_ids(4, 32)
SMALL = {"deviation": 0.02, "r": 2}  # beside the steps of Q4_0


def base_file(folder, preset="Q4_0", family="llama"):
    model = tiny_model(max_position_embeddings=64, num_hidden_layers=1) if family == "llama" else family_model(family)
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(std=0.08)
    return tg.save_model(model, folder / "base.gguf", byte_level_tokenizer(), preset)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return base_file(tmp_path_factory.mktemp("model"))


def share_kept(model, merged, base):
    """How much of the change that the tuning made to the logits is in the model's."""
    untuned = output(exact(base, dtype=torch.float32), IDS)
    update = output(merged, IDS) - untuned
    return float(((output(model, IDS) - untuned) * update).sum() / update.square().sum())


@pytest.mark.parametrize(
    "deviation", [0.02, pytest.param(0.03, marks=pytest.mark.exhaustive)]
)  # Error feedback alone keeps little of the first.
def test_the_default_effort_keeps_what_plain_rounding_erases(path, tmp_path, deviation):
    merged = tuned(exact(path), deviation, r=2).merge_and_unload()
    with pytest.warns(match=r"would erase \d+% of the tuning.* Name no effort"):
        quick = tg.save_model(merged, tmp_path / "quick.gguf", preset="Q4_0", effort="quick")
    with pytest.warns(match=r'the effort is "high". That takes about \d+ min'):
        chosen = tg.save_model(merged, tmp_path / "chosen.gguf", preset="Q4_0")
    assert share_kept(exact(quick), merged, path) < 0.6 < share_kept(exact(chosen), merged, path) < 1.3
    assert chosen.stat().st_size == quick.stat().st_size


def test_a_model_that_has_forgotten_its_file_is_measured_too(path, tmp_path):
    merged = pickle.loads(pickle.dumps(tuned(exact(path), **SMALL).merge_and_unload()))
    with pytest.warns(match='the effort is "high"'):
        tg.save_model(merged, tmp_path / "a.gguf", preset="Q4_0")


@pytest.mark.filterwarnings("ignore:.*quantized already")
@pytest.mark.parametrize("between", [None, "Q8_0"])
def test_quantizing_a_merged_file_in_a_second_step_knows_the_base(path, tmp_path, between):
    first = tg.save_model(tuned(exact(path), **SMALL).merge_and_unload(), tmp_path / "first.gguf", preset=between)
    assert tg.save_model(exact(first), tmp_path / "same.gguf").read_bytes() == first.read_bytes()
    with pytest.warns(match="would erase much of the tuning"):
        second = tg.save_model(exact(first), tmp_path / "second.gguf", preset="Q4_0", effort="quick")
    assert tg.GGUFFile(second).metadata == tg.GGUFFile(path).metadata


def test_nothing_is_measured_where_plain_rounding_keeps_the_tuning(path, tmp_path, monkeypatch):
    monkeypatch.setattr(fisher, "collect", None)
    small, large = (tuned(exact(path), **settings).merge_and_unload() for settings in (SMALL, {"deviation": 0.1}))
    untuned = exact(path, dequantize=True, dtype=torch.bfloat16)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for model, options in [
            (small, {"formats": {"blk": "Q8_0"}}),
            (large, {"preset": "Q4_0"}),
            (untuned, {"preset": "Q4_0"}),
            (tuned(tiny_model(), **SMALL).merge_and_unload(), {"preset": "Q4_0"}),
        ]:
            tg.save_model(model, tmp_path / "a.gguf", **options)


@pytest.mark.parametrize("family, preset, deviation", [("bert", "Q4_0", 0.01), ("llama", "BF16", 0.002)])
def test_a_tuning_that_no_effort_keeps_is_refused(tmp_path, family, preset, deviation):
    path = base_file(tmp_path, preset, family)
    merged = tuned(exact(path, dtype=torch.float32), deviation).merge_and_unload()
    with pytest.raises(ValueError, match=r"Choose a finer preset, such as .*F16"):
        tg.save_model(merged, tmp_path / "a.gguf", preset=preset)
    assert share_kept(exact(tg.save_model(merged, tmp_path / "a.gguf"), dtype=torch.float32), merged, path) > 0.99


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_requantize_takes_a_finer_format_for_a_small_update(tmp_path, family):
    path = base_file(tmp_path, family=family)
    targets = {"target_modules": [], "target_parameters": EXPERTS} if family == "qwen3_moe" else {}
    expected, merged = (tuned(exact(path), **SMALL, **targets).merge_and_unload() for _ in range(2))
    with pytest.warns(match="packed as .*Q8_0"):
        tg.requantize(merged)
    assert list(map(is_packed, merged.parameters())) == list(map(is_packed, exact(path).parameters()))
    assert share_kept(merged, expected, path) > 0.9


def test_requantize_refuses_an_update_that_no_format_keeps(path):
    merged = tuned(exact(path), deviation=0.001).merge_and_unload()
    before = output(merged, IDS)
    with pytest.raises(ValueError, match="keep the adapter"):
        tg.requantize(merged)
    assert relative_error(output(merged, IDS), before) == 0
