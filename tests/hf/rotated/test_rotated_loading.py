"""Rotated files load packed, and everything outside their layers sees the true model."""

import copy
import io

import pytest
import torch
from helpers import generating
from helpers.families import family_file, output
from helpers.models import edited, exact
from helpers.rotated import rotated_file
from helpers.rotated_cases import IDS, KEY, TIED, assert_same_file, distance, each_case, exhaustive
from helpers.support import relative_error
from helpers.tuning import tuned

import torch_gguf as tg
from torch_gguf.backends import extension


@pytest.mark.filterwarnings("ignore:.*dequantizes the whole")
@each_case("llama", "tied", "experts", "grouped", "in parts", "some")
def test_it_loads_packed_as_the_true_model(files, case, tmp_path):
    path, true = files(case)
    model, expected = exact(path), exact(true, dequantize=True)
    assert distance(model, expected) < 1e-4
    if case != "some":  # in which a layer that is rotated only in part has to become dense
        assert model.get_memory_footprint() < 1.3 * path.stat().st_size
    for name, layer in expected.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Embedding):
            assert relative_error(model.get_submodule(name).weight + 0, layer.weight) < 1e-6
    assert_same_file(tg.save_model(model, tmp_path / "again.gguf", torch_only=True), path)


@each_case("tied", "grouped")
def test_dense_models_are_the_true_one_and_lose_nothing_when_saved(files, case, tmp_path):
    path, true = files(case)
    expected = exact(true, dequantize=True)
    for model in (exact(path, dequantize=True), exact(path).dequantize()):
        assert (state := model.state_dict()).keys() == expected.state_dict().keys()
        assert all(relative_error(state[name], each) < 1e-6 for name, each in expected.state_dict().items())
        assert (model.lm_head.weight is model.get_input_embeddings().weight) == (case == "tied")
    again = tg.save_model(exact(path, dequantize=True, dtype=torch.bfloat16), tmp_path / "a.gguf", torch_only=True)
    assert distance(exact(again), expected) < 1e-4
    plain = tg.save_model(exact(path), tmp_path / "b.gguf", preset="F32", rotate=False, torch_only=True)
    assert not [key for key in tg.GGUFFile(plain).metadata if key.startswith(KEY)]
    assert distance(exact(plain), expected) < 1e-4


def test_an_unquantized_file_and_a_base_model(files, tmp_path):
    path, true = rotated_file(family_file(tmp_path, "qwen3", **TIED), embedding=True)
    assert distance(exact(path), exact(true)) < 1e-4
    path, true = files("tied")
    base = exact(path, model_class=type(exact(true).model))
    assert distance(base, exact(true).model) < 1e-4
    assert distance(exact(tg.save_model(base, tmp_path / "base.gguf")), exact(true)) < 1e-4


def test_the_tied_table_is_held_once_and_can_be_resized(files, tmp_path):
    path, true = files("tied")
    model, expected = exact(path), exact(true)
    assert model.lm_head.parts[0].weight is model.get_input_embeddings().parts[0].weight
    model.tie_weights()
    model.resize_token_embeddings(500)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert relative_error(output(model, IDS)[..., :448], output(expected, IDS)) < 1e-4
    saved = tg.save_model(model, tmp_path / "larger.gguf")
    assert tg.GGUFFile(saved).metadata[KEY + "version"] == 2 and distance(exact(saved), model) < 1e-4


def test_copies_and_casts(files):
    model, buffer = tg.from_pretrained(files("tied")[0]), io.BytesIO()
    torch.save(model, buffer)
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)):
        assert torch.equal(output(twin, IDS), output(model, IDS))
    assert distance(model.to(torch.bfloat16), exact(files("tied")[1])) < 0.1


@pytest.mark.skipif(extension.unavailable_reason, reason="counts the native kernels' calls")
@pytest.mark.parametrize(("case", "per_layer", "others"), [("tied", 4, 2), ("experts", 4, 1)])
def test_matmuls_that_share_an_input_share_its_transform(files, case, per_layer, others):
    def calls(model):
        token = extension.listener.set((made := []).append)
        try:
            output(model, IDS[:, :1])
        finally:
            extension.listener.reset(token)
        return [call[0] for call in made]

    model = tg.from_pretrained(files(case)[0])
    layers = model.config.num_hidden_layers
    assert calls(model).count("hadamard") == per_layer * layers + others
    assert calls(copy.deepcopy(exact(files(case)[0]))).count("hadamard") == per_layer * layers + others
    if case == "tied":
        assert calls(model).count("linear") == per_layer * layers + 1
        assert calls(tuned(model)).count("hadamard") == per_layer * layers + others


def test_a_hook_that_edits_an_input_is_seen(files):
    models = tg.from_pretrained(files("llama")[0]), exact(files("llama")[1])
    for model in models:
        model.model.layers[0].self_attn.k_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].neg_())
    assert distance(*models) < 0.05 < distance(models[0], exact(files("llama")[1]))


@pytest.mark.parametrize(("precision", "tolerance"), [("fast", 0.05), ("exact", 1e-4)])
def test_a_global_hook_that_edits_an_input_is_seen(files, precision, tolerance):
    models = tg.from_pretrained(files("llama")[0], precision=precision), exact(files("llama")[1])
    keys = [model.model.layers[0].self_attn.k_proj for model in models]
    edit = torch.nn.modules.module.register_module_forward_pre_hook
    with edit(lambda module, inputs: inputs[0].neg_() if module in keys else None):
        assert distance(*models) < tolerance


@each_case("tied", "experts")
def test_the_replayed_step(files, case, monkeypatch):
    calls, stock = [], tg.nn.rotated.shared_rotation
    monkeypatch.setattr(tg.nn.rotated, "shared_rotation", lambda *given: calls.append(1) or stock(*given))
    generating.assert_replays_like_eager(generating.load(files(case)[0], "fast"), calls, "fast")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 3}, "only 1 and 2"),
        ({"version": None}, "version' is missing"),
        ({"version": 1}, "tied_output"),
        ({"inverse_weight_names": None}, "tied_output"),
        ({"block_size": 48}, "power of two"),
        ({"block_size": 4096}, "blocks of 4096"),
        ({"transform": "fourier"}, "fourier"),
        ({"sign_mode": "seeded"}, "seeded"),
        ({"sign_widths": [2], "sign_values": [1, -1]}, "lacks"),
        ({"sign_widths": [2], "sign_values": [1, 0]}, "1 or -1"),
        ({"weight_names": ["blk.0.attn_norm.weight"]}, "not defined"),
        ({"weight_names": ["blk.9.attn_q.weight"]}, "the file lacks"),
        ({"twist": 1}, "twist' is unknown"),
    ],
)
def test_keys_at_fault_are_refused_by_name(files, changes, cause):
    with pytest.raises(tg.GGUFError, match=cause):
        exact(edited(files("tied")[0], {KEY + key: value for key, value in changes.items()}))


@pytest.mark.slow
def test_offloading_and_export(files, tmp_path):
    path, true = files("tied")
    offloaded = exact(path, device_map={"": "disk"})
    assert distance(offloaded, exact(true)) < 1e-4
    assert_same_file(tg.save_model(offloaded, tmp_path / "again.gguf"), path)
    program = torch.export.export(exact(path), (), {"input_ids": IDS, "use_cache": False})
    assert relative_error(program.module()(input_ids=IDS, use_cache=False).logits, output(exact(true), IDS)) < 1e-4


@exhaustive
@pytest.mark.parametrize("case", ["tied", "experts"])
def test_it_compiles_as_one_graph(files, case):
    model = tg.from_pretrained(files(case)[0])
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert relative_error(compiled(IDS, use_cache=False).logits, output(model, IDS)) < 0.03
