"""F16 and BF16 matrices, under activations of another dtype or of their own."""

import argparse
import pickle

import pytest
import torch
from helpers.families import family_model, output
from helpers.generating import assert_matches_eager, assert_same, each_decoder, generate, load
from helpers.models import edited, exact, random_ids
from helpers.support import relative_error
from helpers.tuning import tuned

import torch_gguf as tg
from torch_gguf import ops
from torch_gguf.cli.arguments import add_model_arguments, load_model
from torch_gguf.hf.decoding.step import Step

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


@pytest.fixture
def without_16_bit_instructions(monkeypatch):
    capabilities = dict(torch.cpu.get_capabilities()) | {"avx512_bf16": False, "amx_fp16": False}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)


@pytest.mark.usefixtures("without_16_bit_instructions")
@pytest.mark.parametrize(("half", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16)])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "qwen3_moe", "t5"])
def test_an_unquantized_file_generates_fast_and_stays_a_dense_model(tmp_path, monkeypatch, family, half, dtype):
    path = tg.save_model(family_model(family), tmp_path / "a.gguf", None, half)
    model, stock = (tg.from_pretrained(path, dtype=dtype, dequantize=dequantize) for dequantize in (False, True))
    assert all(type(weight) is torch.nn.Parameter for weight in model.parameters())
    assert list(map(type, model.modules())) == list(map(type, stock.modules())) and "generate" not in vars(stock)

    options = {"attention_mask": torch.tensor([[1] * 20, [0] * 3 + [1] * 17]), "eos_token_id": None, "pad_token_id": 0}
    options |= {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    expected = tg.from_pretrained(path, dtype=torch.float32, dequantize=True).generate(IDS, **options)
    options["prefix_allowed_tokens_fn"] = lambda row, so_far: [int(expected.sequences[row, len(so_far)])]
    their_error = relative_error(torch.stack(stock.generate(IDS, **options).logits), torch.stack(expected.logits))

    steps, widened = [], []
    monkeypatch.setattr(Step, "replay", lambda *args, run=Step.replay: steps.append(1) or run(*args))
    monkeypatch.setattr(Step, "replay_next", lambda *args, run=Step.replay_next: steps.append(run(*args)))
    monkeypatch.setattr(ops, "call_linear", lambda *args, call=ops.call_linear: widened.append(1) or call(*args))
    error = relative_error(torch.stack(model.generate(IDS, **options).logits), torch.stack(expected.logits))
    assert error < 2 * their_error and len(steps) >= 6 and widened


@pytest.mark.parametrize("family", each_decoder())
def test_a_dense_model_replays_by_default_to_the_stock_logits(tmp_path, family):
    path = tg.save_model(family_model(family), tmp_path / "a.gguf", None, "F32", torch_only=True)
    model, stock = (load(path, "fast", dequantize=dequantize) for dequantize in (False, True))
    assert_same(generate(model, IDS[:, :9]), generate(stock, IDS[:, :9]))


def test_generation_follows_the_training_of_a_dense_model(tmp_path):
    model = tg.from_pretrained(tg.save_model(family_model("llama"), tmp_path / "a.gguf", None, "F32"))
    before = model.generate(IDS, max_new_tokens=8, eos_token_id=None)
    model(IDS, labels=IDS).loss.backward()
    torch.optim.Adam(model.parameters(), 0.1).step()
    assert not torch.equal(model.generate(IDS, max_new_tokens=8, eos_token_id=None), before)
    assert_matches_eager(model, IDS)


@pytest.mark.usefixtures("without_16_bit_instructions")
@pytest.mark.parametrize("half", ["F16", "BF16"])
def test_the_commands_run_an_unquantized_file_in_float32_from_its_map(tmp_path, half):
    path, parser = tg.save_model(family_model("llama"), tmp_path / "a.gguf", None, half), argparse.ArgumentParser()
    add_model_arguments(parser)
    model = load_model(parser.parse_args([str(path), "--device", "cpu"]))
    assert model.dtype == torch.float32 and model.get_memory_footprint() < 1.1 * path.stat().st_size
    assert relative_error(output(model, IDS), output(tg.from_pretrained(path, dtype=torch.float32), IDS)) < 0.002
