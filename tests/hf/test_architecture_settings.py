"""Files that say a thing otherwise or leave it out, and settings that a class or a file cannot express."""

import pytest
import torch
from helpers.families import family_file, family_model, output
from helpers.models import edited, exact, random_ids
from helpers.support import relative_error

import torch_gguf as tg
from torch_gguf.hf.loading.pipeline import load_config

pytestmark = [
    pytest.mark.filterwarnings("ignore:Initializing zero-element"),
    pytest.mark.filterwarnings("error:.*(packed form|ignoring the key)"),
]

IDS = random_ids(2, 20)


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
    ("ernie_moe", with_keys(expert_shared_count=None, expert_shared_feed_forward_length=7)),
    ("kimi_linear", with_keys(attention__value_length=72)),
    ("minimax_m3", with_keys(attention__indexer__types=None)),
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


def config_at_depth(path, layers, **keys):
    """The config of a file like this one, but with so many layers. Building them all would be slow."""
    prefix = tg.GGUFFile(path).metadata["general.architecture"]
    keys = {f"{prefix}.{key}": value for key, value in (keys | {"block_count": layers}).items()}
    return load_config(edited(path, keys, {f"blk.{layer}.attn_norm.weight": torch.ones(64) for layer in range(layers)}))


def test_deepseek_v3_keeps_the_groups_that_its_first_files_left_out(tmp_path):
    keys = {"expert_count": 256, "expert_group_count": None, "expert_group_used_count": None}
    config = config_at_depth(family_file(tmp_path, "deepseek_v3"), 61, **keys)
    assert (config.n_group, config.topk_group) == (8, 4)


@pytest.mark.parametrize(("family", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_gemma_27b_scales_attention_by_its_width(tmp_path, family, layers):
    config = config_at_depth(family_file(tmp_path, family), layers, **{"attention.sliding_window_pattern": None})
    assert (config.query_pre_attn_scalar, config.head_dim) == (64 // 4, 32)


def test_mistral_small_4_under_deepseeks_name(tmp_path):
    path = family_file(tmp_path, "mistral4")
    keys = {key.replace("mistral4.", "deepseek2."): value for key, value in tg.GGUFFile(path).metadata.items()}
    tg.save_file(tg.load_file(path), other := tmp_path / "other.gguf", keys | {"general.architecture": "deepseek2"})
    assert relative_error(output(exact(other), IDS), output(family_model("mistral4"), IDS)) < 1e-4


def test_muse_glimmer_with_weights_in_the_norms_of_its_queries_is_refused(tmp_path):
    path = edited(family_file(tmp_path, "muse_glimmer"), tensors={"blk.1.attn_q_norm.weight": torch.rand(32)})
    with pytest.raises(tg.GGUFError, match=r"attn_q_norm.* one finite value"):
        exact(path)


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
    ("step35", "attention.head_count", [4, 6, 8], "differs between layers of one kind"),
    ("mimo2", "attention.head_count_kv", [2, 2], "2 with a window"),
    ("jamba", "attention.head_count_kv", [2, 2, 0, 2], "regular steps"),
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
        ("hunyuan_moe", {"moe_topk": [1, 2]}),
        ("falcon_h1", {"mamba_norm_before_gate": True}),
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
