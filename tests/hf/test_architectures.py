"""Every family against its original model: as llama.cpp converts it today, as it used to, and as we write it."""

import copy
import logging
import os
import pickle
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers.families import FAMILIES, family_file, family_model, output, require_transformers, sampled
from helpers.models import edited, exact, random_ids
from helpers.support import relative_error
from safetensors.torch import load_file

import torch_gguf as tg
from torch_gguf.formats import Format
from torch_gguf.hf.architectures import ARCHITECTURES, architecture_of_file
from torch_gguf.nn.assembled import dense

pytestmark = [
    pytest.mark.filterwarnings("ignore:Initializing zero-element"),
    pytest.mark.filterwarnings("error:.*(packed form|ignoring the key)"),
]

ZOO = sorted(path.parent.name for path in Path(os.environ.get("TORCH_GGUF_TEST_DATA", "")).glob("zoo/*/model.gguf"))
IDS = random_ids(2, 20)


@pytest.fixture(params=ZOO or ["any"])
def zoo(reference_data, request):
    path = reference_data / "zoo" / request.param / "model.gguf"
    require_transformers(architecture_of_file(tg.GGUFFile(path).metadata, tg.load_file(path)).since)
    return path


@pytest.mark.parametrize("dequantize", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_llama_cpps_conversion_matches_the_original_model(zoo, dequantize):
    inputs = load_file(zoo.with_name("expected.safetensors"))
    expected = inputs.pop("logits" if "logits" in inputs else "last_hidden_state")
    model = exact(zoo, dequantize=dequantize)
    assert (output(model, inputs.pop("input_ids"), **inputs) - expected).abs().max() <= 1e-3 * expected.abs().max()

    file = tg.GGUFFile(zoo)
    prefix = file.metadata["general.architecture"]
    unrun = f"blk.{model.config.num_hidden_layers}." if f"{prefix}.nextn_predict_layers" in file.metadata else "none"
    packed = [info for info in file.tensors.values() if isinstance(info.format, Format) and unrun not in info.name]
    held = sum(weight.nbytes for weight in model.parameters() if isinstance(weight, tg.GGUFTensor))
    assert held == (0 if dequantize else sum(info.nbytes for info in packed))


def test_we_write_what_llama_cpp_does(zoo, tmp_path):
    tg.save_model(exact(zoo, dequantize=True), tmp_path / "ours.gguf", None, "Q8_0")
    ours, theirs = tg.load_file(tmp_path / "ours.gguf"), tg.load_file(zoo)
    shared = ours.keys() & theirs.keys()  # they fuse some, and keep the prediction layers
    assert len(shared) > len(ours) / 2
    for name in shared:
        bound = 0.01 if theirs[name].nbytes < theirs[name].numel() else 1e-6  # Q8_0 holds MXFP4 only roughly
        assert relative_error(*(dense(each[name], None, torch.float64) for each in (ours, theirs))) <= bound, name


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.exhaustive), torch.bfloat16])
def test_loading_and_saving_gives_the_same_file(zoo, tmp_path, dtype):
    assert tg.save_model(exact(zoo, dtype=dtype), tmp_path / "copy.gguf").read_bytes() == zoo.read_bytes()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_loading_logs_no_warning(tmp_path, family, caplog):
    path = family_file(tmp_path, family)
    logging.Logger.warning_once.cache_clear()
    caplog.clear()
    with mock.patch.object(logging.getLogger("transformers"), "propagate", True):
        tg.from_pretrained(path)
    assert [record.getMessage() for record in caplog.records] == []


def test_every_class_has_a_family():
    assert {architecture.model_class for architecture in ARCHITECTURES} == {name for name, _ in FAMILIES.values()}


def test_the_docs_list_every_architecture():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    named = {name for each in ARCHITECTURES for name in (each.name, each.model_class.removesuffix("ForCausalLM"))}
    assert not [name for name in named if f"`{name}`" not in page]


def file_and_original(folder, family):
    original = family_model(family)
    return tg.save_model(original, folder / "model.gguf", None, "Q8_0", torch_only=True), original


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tmp_path, family):
    path, original = file_and_original(tmp_path, family)
    model = exact(path)
    assert type(model) is type(original)
    assert relative_error(output(model, IDS), output(original, IDS)) < 1e-4
    if model.can_generate():
        result = model.generate(IDS[:, :9], max_new_tokens=6, return_dict_in_generate=True, output_logits=True)
        so_far = result.sequences[:, :-1]
        inputs = (IDS[:, :9], {"decoder_input_ids": so_far}) if model.config.is_encoder_decoder else (so_far, {})
        assert relative_error(torch.stack(result.logits, 1), output(model, inputs[0], **inputs[1])[:, -6:]) < 1e-4


# Those with a module of ours, a part removed or added, or a config that differs by layer.
UNUSUAL = ["llama", "qwen3_next", "qwen3_5", "deepseek_v3", "gpt_oss", "llama4", "gemma3n", "gemma4", "gemma_embedding"]
UNUSUAL += ["stablelm", "gpt2", "mamba", "nemotron_h_moe", "glm5_next", "deepseek_v4", "qwen4_exp", "inkling2_loop"]
UNUSUAL += ["t5", "bert", "modern_bert_classifier", "muse_glimmer", "apertus"]


@pytest.mark.parametrize("family", sampled(FAMILIES, UNUSUAL))
def test_each_family_pickled_with_a_given_config_and_in_bfloat16(tmp_path, family):
    path, original = file_and_original(tmp_path, family)
    model, expected = exact(path), output(original, IDS)
    assert relative_error(output(pickle.loads(pickle.dumps(model)), IDS), expected) < 1e-4
    assert relative_error(output(exact(path, config=model.config), IDS), expected) < 1e-4
    halved = output(tg.from_pretrained(path, dtype=torch.bfloat16), IDS).float()
    assert torch.cosine_similarity(halved, expected, dim=-1).median() > 0.98


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gpt_oss", "deepseek_v2", "deepseek_v3"])
def test_yarn_at_long_positions(tmp_path, family):
    positions = {"position_ids": 6000 * torch.arange(IDS.shape[1]).expand_as(IDS)}
    expected = output(family_model(family), IDS, **positions)
    assert relative_error(output(exact(family_file(tmp_path, family)), IDS, **positions), expected) < 1e-4


def test_gemma_2_keeps_its_cap_on_attention_scores(tmp_path):
    cap = {"attn_logit_softcapping": 0.5}
    path, original = family_file(tmp_path, "gemma2", **cap), family_model("gemma2", **cap)
    assert relative_error(output(exact(path), IDS), output(original, IDS)) < 1e-4


def test_t5s_own_head_stays_its_own(tmp_path):
    path = edited(family_file(tmp_path, "t5"), {"t5.torch_gguf.form": None}, {"output.weight": torch.randn(448, 64)})
    for model in (exact(path), exact(path, dequantize=True)):
        before = output(model, IDS)
        model.tie_weights()
        assert torch.equal(output(model, IDS), before) and not model.config.scale_decoder_outputs


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3", "gpt2"])
def test_a_base_model_and_a_copy_keep_the_files_layout(tmp_path, family):
    model = exact(path := family_file(tmp_path, family))
    expected = output(model.base_model, IDS)
    assert torch.equal(output(exact(path, model_class=type(model.base_model)), IDS), expected)
    assert relative_error(output(copy.deepcopy(model.base_model).double(), IDS), expected) < 1e-4


@pytest.mark.parametrize(
    ("family", "layer"), [("qwen3_5", "linear_attn.out_proj"), ("deepseek_v3", "self_attn.kv_b_proj")]
)
def test_an_assembled_layer_shows_the_originals_weight_and_refuses_writes(tmp_path, family, layer):
    models = exact(family_file(tmp_path, family)), family_model(family)
    ours, theirs = (model.model.layers[0].get_submodule(layer) for model in models)
    assert (ours.weight.shape, ours.weight.dtype) == (theirs.weight.shape, torch.float32)
    with warnings.catch_warnings(action="ignore"):
        assert torch.equal(ours.weight, theirs.weight)
        with pytest.raises(RuntimeError, match="would write"):
            ours.weight.data += 1
