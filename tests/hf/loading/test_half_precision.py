"""F16 and BF16 matrices, under activations of another dtype."""

import pickle

import pytest
import torch
from helpers.families import family_model, output
from helpers.generating import assert_matches_eager
from helpers.models import edited, exact, random_ids
from helpers.support import relative_error
from helpers.tuning import tuned

import torch_gguf as tg

pytestmark = pytest.mark.filterwarnings("error:.*(packed form|not compiled)")

IDS = random_ids(2, 20)


def mixed(folder, family, half="F16"):
    """All its matrices have 16 bits but one kind."""
    formats = {"(attn_output|ssm_out)": "Q8_0"}
    return tg.save_model(family_model(family), folder / "a.gguf", None, half, formats=formats, torch_only=True)


@pytest.mark.parametrize("half", ["F16", "BF16"])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe", "gpt2", "gpt_oss", "deepseek_v3", "mamba"])
def test_they_stay_mapped_in_a_quantized_file(tmp_path, family, half):
    model = tg.from_pretrained(path := mixed(tmp_path, family, half))
    assert model.dtype == torch.float32 and model.get_memory_footprint() < 1.1 * path.stat().st_size
    assert model.get_input_embeddings().weight.nbytes == 2 * model.get_input_embeddings().weight.numel()
    assert relative_error(output(exact(path), IDS), output(family_model(family), IDS)) < 1e-4
    assert torch.equal(output(pickle.loads(pickle.dumps(model)), IDS), output(model, IDS))
    assert tg.save_model(model, tmp_path / "copy.gguf").read_bytes() == path.read_bytes()
    assert_matches_eager(tg.compile(exact(path)), IDS[:1, :5])


def test_adapters_train_merge_and_pack_again(tmp_path):
    model = tuned(exact(mixed(tmp_path, "llama")))
    model(input_ids=IDS, labels=IDS).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)
    expected, merged = output(model, IDS), tg.requantize(model.merge_and_unload())
    assert merged.model.layers[0].mlp.up_proj.weight.format.name == "F16"
    assert relative_error(output(merged, IDS), expected) < 0.02


def overflowing(folder, family, norm):
    path = tg.save_model(family_model(family), folder / "a.gguf", None, "F16")
    return edited(path, tensors={norm: tg.load_file(path)[norm] * 1e5})


def test_a_family_that_overflows_float16_does_not_get_it(tmp_path):
    path = overflowing(tmp_path, "gemma3", "blk.1.post_ffw_norm.weight")
    model = tg.from_pretrained(path)
    assert model.get_memory_footprint() < 1.1 * path.stat().st_size
    assert relative_error(output(model, IDS), output(tg.from_pretrained(path, dtype=torch.float32), IDS)) < 0.002


def test_any_other_stays_dense_and_says_if_it_overflows(tmp_path):
    model = tg.from_pretrained(overflowing(tmp_path, "llama", "blk.0.ffn_norm.weight"))
    assert all(type(weight) is torch.nn.Parameter and weight.dtype == torch.float16 for weight in model.parameters())
    with pytest.raises(FloatingPointError, match=r"dtype=torch\.float32"):
        model.generate(IDS, max_new_tokens=2)
