"""Training, replayed decoding and the quirks of the families that other tests only sample."""

import peft
import pytest
import torch
from helpers.families import family_file, family_model, output, sampled
from helpers.generating import ALL_GENERATING, assert_replays_like_eager, load
from helpers.models import edited, exact, random_ids
from helpers.released import all_linear
from helpers.sampled_families import SAMPLED
from helpers.support import relative_error
from helpers.tuning import tuned

import torch_gguf as tg
from torch_gguf.hf.adapters.applying import apply_adapter, open_adapter

pytestmark = pytest.mark.filterwarnings("error:.*(packed form|ignoring the key|this generation is not compiled)")

IDS = random_ids(2, 20)
SAMPLE = ["lfm3", "muse_glimmer", "hunyuan_moe", "falcon_h1", "kimi_linear", "minimax_m3", "step35"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", [pytest.param("exact", marks=pytest.mark.exhaustive), "fast"])
@pytest.mark.parametrize("family", sampled([name for name in SAMPLED if name in ALL_GENERATING], SAMPLE))
def test_the_step_is_replayed(tmp_path, eager_calls, family, precision):
    assert_replays_like_eager(tg.compile(load(family_file(tmp_path, family), precision)), eager_calls, precision)


def lora_gradients(model):
    model = all_linear(model, "dt_proj").train()  # which Jamba calls only if it is packed
    torch.manual_seed(0)  # for dropout
    model(input_ids=IDS)[0].square().mean().backward()
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return torch.cat([found[name].flatten() for name in sorted(found)])


@pytest.mark.slow
@pytest.mark.parametrize("family", sampled(SAMPLED, SAMPLE))
def test_a_lora_gets_the_gradients_that_it_gets_on_stock_modules(tmp_path, family):
    path = family_file(tmp_path, family)
    expected = lora_gradients(exact(path, dequantize=True))
    assert expected.any() and relative_error(lora_gradients(exact(path)), expected) < 1e-3


def test_falcon_h1_gives_the_same_model_with_the_checkpoints_multipliers(tmp_path):
    path, original = family_file(tmp_path, "falcon_h1"), family_model("falcon_h1")
    assert relative_error(output(exact(path, config=original.config), IDS), output(original, IDS)) < 1e-4


@pytest.mark.parametrize("way", ["PeftModel", "load_adapter", "--lora"])
def test_falcon_h1_takes_a_checkpoints_adapter_only_at_the_checkpoints_scale(tmp_path, way):
    def adapted(model, folder):
        if way == "PeftModel":
            return peft.PeftModel.from_pretrained(model, folder)
        model.load_adapter(str(folder)) if way == "load_adapter" else apply_adapter(model, open_adapter(folder))
        return model.eval()

    path, original = family_file(tmp_path, "falcon_h1"), family_model("falcon_h1")
    original.name_or_path = "tiiuae/Falcon-H1-0.5B-Base"
    theirs, ours = (tuned(base, target_modules=["q_proj", "k_proj"]) for base in (original, exact(path)))
    for name, model in ("theirs", theirs), ("ours", ours):
        model.save_pretrained(tmp_path / name, save_embedding_layers=False)
    with pytest.raises(ValueError, match=r"trained on tiiuae.*multipliers.*--lora"):
        adapted(exact(path), tmp_path / "theirs")
    for expected, name, config in (theirs, "theirs", original.config), (ours, "ours", None):
        found = adapted(exact(path, config=config), tmp_path / name)
        assert relative_error(output(found, IDS), output(expected, IDS)) < 1e-4


def test_apertus_is_saved_with_its_trained_activations(tmp_path):
    model = exact(family_file(tmp_path, "apertus"))
    model.model.layers[1].mlp.act_fn.alpha_p.data += 1
    assert torch.equal(output(exact(tg.save_model(model, tmp_path / "again.gguf")), IDS), output(model, IDS))


@pytest.mark.slow
@pytest.mark.parametrize("family", sampled(["step35", "mimo2", "mellum", "hy3", "exaone_moe", "cohere2_moe"], SAMPLE))
def test_the_lists_of_a_file_may_count_its_prediction_layer(tmp_path, family):
    path = family_file(tmp_path, family)
    keys, tensors = tg.GGUFFile(path).metadata, tg.load_file(path)
    layers = keys[count := f"{keys['general.architecture']}.block_count"]
    longer = {key: [*value, value[-1]] for key, value in keys.items() if isinstance(value, list)}
    longer |= {count: layers + 1, count.replace("block_count", "nextn_predict_layers"): 1}
    last = f"blk.{layers - 1}."
    added = {name.replace(last, f"blk.{layers}."): each for name, each in tensors.items() if name.startswith(last)}
    assert torch.equal(output(exact(edited(path, longer, added)), IDS), output(exact(path), IDS))
