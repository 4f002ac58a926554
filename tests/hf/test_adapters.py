"""LoRA in llama.cpp's files."""

import subprocess
import sys
import warnings

import peft
import pytest
import torch
import transformers
from helpers.families import family_file, family_model, output
from helpers.models import edited, exact, peer, random_ids, tiny_file, tiny_model
from helpers.support import relative_error
from helpers.tuning import EXPERTS, tuned

import torch_gguf as tg

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:.*packed form")

IDS = random_ids(2, 12)
UNEVEN = {
    "lora_alpha": 3,
    "use_rslora": True,
    "rank_pattern": {"0.self_attn.k_proj": 6},
    "alpha_pattern": {"v_proj": 9},
}
CASES = {
    "llama": {**UNEVEN, "target_modules": ["q_proj", "k_proj", "v_proj", "down_proj", "embed_tokens", "lm_head"]},
    "qwen3_moe": {},
    "qwen3_next": {},
    "qwen3_5": {},
    "gpt_oss": {"target_parameters": EXPERTS},
    "llama4": {"target_modules": ["q_proj"], "target_parameters": EXPERTS},
    "nemotron_h_moe": {"target_modules": ["q_proj"], "target_parameters": ["experts.up_proj", "experts.down_proj"]},
    "deepseek_v3": {"target_modules": ["o_proj", "gate_proj", "up_proj", "down_proj"]},
    "gpt2": {},
    "gpt_neox": {},
    "phi3": {},
    "t5": {},
    "bert": {},
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("model"))


def saved(model, folder):
    tg.save_adapter(model, folder / "adapter.gguf")
    return folder / "adapter.gguf"


def applied_as_llama_cpp_does(path, adapter):
    """The base file with `alpha / rank * b @ a` added to each tensor that the adapter names."""
    base, pairs = tg.load_file(path), tg.load_file(adapter)
    alpha, merged = tg.GGUFFile(adapter).metadata["adapter.lora.alpha"], {}
    for name in {name.rpartition(".")[0] for name in pairs}:
        a, b = pairs[f"{name}.lora_a"], pairs[f"{name}.lora_b"]
        update = a @ b.T if name == "token_embd.weight" else b @ a
        merged[name] = base[name].dequantize() + alpha / b.shape[-1] * update
    return exact(edited(path, tensors=merged, name="merged.gguf"))


@pytest.mark.parametrize("family", CASES)
def test_an_adapter_is_in_the_base_files_layout_and_loads_back(tmp_path, family):
    model = tuned(exact(path := family_file(tmp_path, family)), **CASES[family])
    expected, adapter, packed = output(model, IDS), saved(model, tmp_path), exact(path)
    assert relative_error(output(packed, IDS), expected) > 0.01
    assert relative_error(output(applied_as_llama_cpp_does(path, adapter), IDS), expected) < 1e-4
    for base in (packed, family_model(family)):
        loaded = tg.load_adapter(base, adapter)
        assert relative_error(output(loaded, IDS), expected) < 1e-4
        assert not any(weight.requires_grad for weight in loaded.parameters())


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama_fused_qkv", {**UNEVEN, "target_modules": ["k_proj", "v_proj"]}),
        ("qwen3_5", {}),
        ("qwen3_5_moe_fused_gate_up", {"target_parameters": EXPERTS}),
    ],
)
def test_an_adapter_names_the_fused_tensors_of_its_base(reference_data, tmp_path, case, settings):
    (path := tmp_path / "base.gguf").write_bytes((reference_data / "zoo" / case / "model.gguf").read_bytes())
    model, ids = tuned(exact(path), **settings), IDS % 256
    adapter = saved(model, tmp_path)
    for other in (applied_as_llama_cpp_does(path, adapter), tg.load_adapter(exact(path), adapter)):
        assert relative_error(output(other, ids), output(model, ids)) < 1e-4


def test_several_active_adapters_are_summed(path, tmp_path):
    model = tuned(exact(path), target_modules=["q_proj", "up_proj"])
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    assert relative_error(output(tg.load_adapter(exact(path), saved(model, tmp_path)), IDS), output(model, IDS)) < 1e-4


def test_a_loaded_adapter_can_be_trained_and_saved_by_peft(path, tmp_path):
    adapter = saved(tuned(exact(path), **UNEVEN), tmp_path)
    model = tg.load_adapter(exact(path), adapter, is_trainable=True)
    model(input_ids=IDS, labels=IDS).loss.backward()
    assert all((weight.grad is not None) == ("lora_" in name) for name, weight in model.named_parameters())
    model.save_pretrained(tmp_path / "peft")
    assert torch.equal(output(peft.PeftModel.from_pretrained(exact(path), tmp_path / "peft"), IDS), output(model, IDS))


@pytest.mark.parametrize("outtype", ["f32", "q8_0"])
@pytest.mark.slow
def test_what_llama_cpps_converter_writes(path, tmp_path, outtype):
    converter = peer("llama_cpp_python-*/vendor/llama.cpp/convert_lora_to_gguf.py")
    tiny_model().save_pretrained(tmp_path / "base")
    model = tuned(tiny_model(), deviation=0.02, r=32, lora_alpha=16, target_modules=CASES["llama"]["target_modules"])
    model.save_pretrained(tmp_path / "peft", save_embedding_layers=False)
    options = ["--base", tmp_path / "base", "--outtype", outtype, "--outfile", tmp_path / "adapter.gguf"]
    subprocess.run([sys.executable, converter, tmp_path / "peft", *options], check=True, capture_output=True)
    loaded = tg.load_adapter(exact(path), tmp_path / "adapter.gguf")
    assert relative_error(output(loaded, IDS), output(model, IDS)) < (1e-4 if outtype == "f32" else 0.01)


INEXPRESSIBLE = {
    "DoRA": ("llama", {"use_dora": True}),
    "modules_to_save": ("llama", {"modules_to_save": ["norm"]}),
    "bias='all'": ("qwen2", {"bias": "all"}),
    "lora_bias": ("qwen2", {"lora_bias": True}),
    "lm_head.weight, since .* tied": ("gemma", {"target_modules": ["lm_head"]}),
    "embed_tokens.weight, since .* tied": ("gemma", {"target_modules": ["embed_tokens"]}),
    "would ignore .*kv_b_proj": ("deepseek_v3", {"target_modules": ["kv_b_proj"]}),
    "would ignore .*wpe": ("gpt2", {"target_modules": ["wpe"]}),
    "NaN": ("llama", {"deviation": torch.nan}),
}


@pytest.mark.parametrize("cause", INEXPRESSIBLE)
def test_what_the_format_cannot_express_is_named(tmp_path, cause):
    family, settings = INEXPRESSIBLE[cause]
    warnings.simplefilter("ignore")  # DoRA dequantizes
    with pytest.raises(ValueError, match=cause):
        saved(tuned(exact(family_file(tmp_path, family)), **settings), tmp_path)
    assert not (tmp_path / "adapter.gguf").exists()


def test_only_lora_is_saved(path, tmp_path):
    with pytest.raises(ValueError, match="not IA3"):
        saved(peft.get_peft_model(exact(path), peft.IA3Config()), tmp_path)
    with pytest.raises(TypeError, match="PeftModel"):
        saved(exact(path), tmp_path)


Q = "blk.0.attn_q.weight"
UNFITTING = {
    "not a LoRA adapter": ({"adapter.type": None}, {}),
    "for the architecture 'qwen2'": ({"general.architecture": "qwen2"}, {}),
    "not one of a pair": ({}, {f"{Q}.lora_b": None}),
    "do not make": ({}, {f"{Q}.lora_b": torch.ones(7, 4)}),
    "not finite": ({}, {f"{Q}.lora_b": torch.full((128, 4), torch.inf)}),
    "no matrix 'blk.9": ({}, {f"blk.9.attn_q.weight.lora_{side}": torch.ones(4, 4) for side in "ab"}),
}


@pytest.mark.parametrize("cause", UNFITTING)
def test_an_adapter_that_does_not_fit_changes_nothing(path, tmp_path, cause):
    adapter, model = edited(saved(tuned(exact(path)), tmp_path), *UNFITTING[cause]), exact(path)
    with pytest.raises(tg.GGUFError, match=f"edited.gguf: .*{cause}"):
        tg.load_adapter(model, adapter)
    assert type(model) is transformers.LlamaForCausalLM and "lora" not in repr(model)
