"""Every family against its original model: as llama.cpp converts it today, as it used to, and as we write it."""

import copy
import os
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from helpers.families import FAMILIES, family_file, family_model, output, require_transformers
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


def test_every_class_has_a_family():
    assert {architecture.model_class for architecture in ARCHITECTURES} == {name for name, _ in FAMILIES.values()}


def test_the_docs_list_every_architecture():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    assert not [each.name for each in ARCHITECTURES if f"`{each.name}`" not in page or each.model_class not in page]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tmp_path, family):
    path, original = family_file(tmp_path, family), family_model(family)
    model, expected = exact(path), output(original, IDS)
    assert type(model) is type(original)
    assert relative_error(output(model, IDS), expected) < 1e-4
    assert relative_error(output(pickle.loads(pickle.dumps(model)), IDS), expected) < 1e-4
    assert relative_error(output(exact(path, config=model.config), IDS), expected) < 1e-4
    halved = output(tg.from_pretrained(path, dtype=torch.bfloat16), IDS).float()
    assert torch.cosine_similarity(halved, expected, dim=-1).median() > 0.98
    if model.can_generate():
        result = model.generate(IDS[:, :9], max_new_tokens=6, return_dict_in_generate=True, output_logits=True)
        so_far = result.sequences[:, :-1]
        inputs = (IDS[:, :9], {"decoder_input_ids": so_far}) if model.config.is_encoder_decoder else (so_far, {})
        assert relative_error(torch.stack(result.logits, 1), output(model, inputs[0], **inputs[1])[:, -6:]) < 1e-4


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gpt_oss", "deepseek_v2", "deepseek_v3"])
def test_yarn_at_long_positions(tmp_path, family):
    positions = {"position_ids": 6000 * torch.arange(IDS.shape[1]).expand_as(IDS)}
    expected = output(family_model(family), IDS, **positions)
    assert relative_error(output(exact(family_file(tmp_path, family)), IDS, **positions), expected) < 1e-4


@pytest.mark.parametrize(("family", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_gemma_27b_scales_attention_by_its_width(tmp_path, family, layers):
    changes = {"num_hidden_layers": layers, "layer_types": None, "query_pre_attn_scalar": 64 // 4}
    model = exact(family_file(tmp_path, family, **changes))
    assert relative_error(output(model, IDS), output(family_model(family, **changes), IDS)) < 1e-3


def test_gemma_2_keeps_its_cap_on_attention_scores(tmp_path):
    cap = {"attn_logit_softcapping": 0.5}
    path, original = family_file(tmp_path, "gemma2", **cap), family_model("gemma2", **cap)
    assert relative_error(output(exact(path), IDS), output(original, IDS)) < 1e-4


def one_tensor_for_each_expert(tensors, original):
    stacks = {name: stack for name, stack in tensors.items() if "_exps" in name}
    split = {name.replace("_exps", f".{i}"): each for name, stack in stacks.items() for i, each in enumerate(stack)}
    return {}, split | dict.fromkeys(stacks)


def unsplit_keys_and_values(tensors, original):
    keys = {"head_count_kv": 4, "key_length": 80, "value_length": 24, "key_length_mla": None, "value_length_mla": None}
    whole = {
        f"blk.{i}.attn_kv_b.weight": each.self_attn.kv_b_proj.weight for i, each in enumerate(original.model.layers)
    }
    parts = dict.fromkeys(name for name in tensors if "attn_k_b" in name or "attn_v_b" in name)
    return {f"attention.{key}": value for key, value in keys.items()} | {"expert_gating_func": None}, whole | parts


def unsplit_delta_projection(tensors, original):
    whole = {"blk.0.ssm_in.weight": original.model.layers[0].linear_attn.in_proj_qkvz.weight}
    keys = {"attention.recurrent_layers": None, "full_attention_interval": 2}
    return keys, whole | {"blk.0.attn_qkv.weight": None, "blk.0.attn_gate.weight": None}


def fused_attention(tensors, original):
    changes = {}
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [name.replace("attn_q", f"attn_{part}") for part in "qkv"]
        changes |= {name.replace("attn_q", "attn_qkv"): torch.cat([tensors[p] for p in parts]), **dict.fromkeys(parts)}
    return {}, changes


def separate_attention(tensors, original):
    parts = zip("qkv", tensors["blk.1.attn_qkv.weight"].split([64, 32, 32]), strict=True)
    return {}, {f"blk.1.attn_{part}.weight": rows for part, rows in parts} | {"blk.1.attn_qkv.weight": None}


def without_leading_ones(tensors, original):
    """As llama-quantize leaves them."""
    return {}, {name: tensor[0] for name, tensor in tensors.items() if tensor.dim() == 2 and len(tensor) == 1}


def renamed(old, new):
    return lambda tensors, original: ({}, {old: None, new: tensors[old]})


def copied(old, new):
    return lambda tensors, original: ({}, {new: tensors[old]})


def with_keys(**keys):
    return lambda tensors, original: ({name.replace("__", "."): value for name, value in keys.items()}, {})


OTHER_CONVERTERS = [
    ("mixtral", one_tensor_for_each_expert),
    ("mixtral", with_keys(expert_feed_forward_length=None, expert_weights_norm=None, expert_group_count=1)),
    ("deepseek_v2", unsplit_keys_and_values),
    ("deepseek_v3", unsplit_keys_and_values),
    ("qwen3_next", unsplit_delta_projection),
    ("phi2", fused_attention),
    ("bert", fused_attention),
    ("phi3", separate_attention),
    ("qwen2_moe", without_leading_ones),
    ("mamba2", without_leading_ones),
    ("bert", without_leading_ones),
    ("deepseek_v4", with_keys(attention__compress_ratios=[0, 4, 128, 0])),
    ("gemma4", copied("blk.0.attn_k.weight", "blk.2.attn_k.weight")),
    ("t5", copied("token_embd.weight", "output.weight")),
    ("bloom", copied("token_embd.weight", "output.weight")),
    ("gemma2", with_keys(attn_logit_softcapping=None, final_logit_softcapping=None, attention__sliding_window=None)),
    ("gemma3", with_keys(rope__freq_base_swa=None, attention__sliding_window_pattern=2)),
    ("gpt_oss", with_keys(rope__scaling__yarn_truncate=None, attention__sliding_window_pattern=None)),
    ("starcoder2", with_keys(attention__sliding_window=None)),
    ("stablelm", with_keys(use_parallel_residual=False)),
    ("granite", with_keys(ssm__conv_kernel=4, expert_count=0, attention__head_count_kv=[2, 2])),
]


@pytest.mark.parametrize(("family", "change"), OTHER_CONVERTERS)
def test_files_from_other_converters(tmp_path, family, change):
    path, original = family_file(tmp_path, family), family_model(family)
    keys, tensors = change(tg.load_file(path), original)
    assert keys or tensors
    prefix = tg.GGUFFile(path).metadata["general.architecture"]
    model = exact(edited(path, {f"{prefix}.{key}": value for key, value in keys.items()}, tensors))
    assert relative_error(output(model, IDS), output(original, IDS)) < 1e-4


def test_gemma_3_without_a_window_sees_everything(tmp_path):
    changes = {"layer_types": ["full_attention"] * 2}
    absent = {"gemma3.attention.sliding_window": None, "gemma3.attention.sliding_window_pattern": None}
    model = exact(edited(family_file(tmp_path, "gemma3", **changes), absent))
    assert relative_error(output(model, IDS), output(family_model("gemma3", **changes), IDS)) < 1e-4


def test_deepseek_v3_keeps_the_groups_that_its_first_files_left_out(tmp_path):
    shape = {"num_hidden_layers": 61, "first_k_dense_replace": 60, "n_routed_experts": 256}
    absent = {"deepseek2.expert_group_count": None, "deepseek2.expert_group_used_count": None}
    config = exact(edited(family_file(tmp_path, "deepseek_v3", **shape), absent)).config
    assert (config.n_group, config.topk_group) == (8, 4)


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


INEXPRESSIBLE = [
    ("gemma4", "attention.sliding_window_pattern", [True, False, False, True], "head_count_kv"),
    ("gemma4", "feed_forward_length", [96, 64, 96, 96], "differs between layers"),
    ("gemma4", "attention.sliding_window_pattern", [True], "1 values for 4 layers"),
    ("olmo3", "attention.sliding_window_pattern", [True, True, False], "3 values for 2 layers.*pruned"),
    ("lfm2", "attention.head_count_kv", [0, 2, 0], "3 values for 2 layers.*pruned"),
    ("gemma3n", "activation_sparsity_scale", [1.0] + [0.0] * 4, "5 values for 4 layers.*pruned"),
    ("deepseek_v4", "attention.compress_ratios", [0, 4, 128, 4], "4 values for 3 layers.*pruned"),
    ("gemma4", "expert_used_count", None, "expert_used_count' is missing"),
    ("gemma2", "rope.freq_base_swa", 500.0, "freq_base_swa"),
    ("lfm2", "attention.sliding_window", 8, "sliding_window"),
    ("deepseek_v3", "attention.temperature_scale", 0.1, "temperature_scale"),
    ("deepseek_v2", "expert_weights_norm", True, "expert_weights_norm"),
    ("deepseek_v2", "expert_gating_func", 3, "expert_gating_func"),
    ("qwen3_moe", "expert_weights_scale", 2.0, "expert_weights_scale"),
    ("qwen3_moe", "expert_used_count", 5, "5 of 4 experts"),
    ("deepseek_v3", "expert_group_count", 3, "3 groups"),
    ("qwen3_5", "ssm.inner_size", 100, "no multiple"),
    ("qwen3_5", "ssm.group_count", 4, "cannot express"),
    ("granite", "rope.scaling.finetuned", False, "finetuned"),
    ("phi3", "rope.scaling.factor", 2.0, "Phi3ForCausalLM cannot express"),
    ("bert", "attention.causal", True, "causal"),
    ("mistral", "attention.causal", False, "attention.causal"),
]


@pytest.mark.parametrize(("family", "key", "value", "cause"), INEXPRESSIBLE)
def test_a_setting_that_the_class_cannot_express_is_refused(tmp_path, family, key, value, cause):
    path = family_file(tmp_path, family)
    with pytest.raises(tg.GGUFError, match=f"edited.gguf: .*{cause}"):
        exact(edited(path, {f"{tg.GGUFFile(path).metadata['general.architecture']}.{key}": value}))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3", {"query_pre_attn_scalar": 7}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("gemma2", {"final_logit_softcapping": None}),
    ],
)
def test_a_model_that_no_file_can_express_is_not_written(tmp_path, family, changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        family_file(tmp_path, family, **changes)


def test_a_pruned_model_with_its_old_pattern_of_layers_is_not_written(tmp_path):
    model = family_model("olmo3")
    del model.model.layers[1]
    model.config.num_hidden_layers = 1
    with pytest.raises(ValueError, match="2 layer_types for 1 layers"):
        tg.save_model(model, tmp_path / "a.gguf")
