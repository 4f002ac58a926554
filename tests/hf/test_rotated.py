"""Rotated files load packed, and everything outside their layers sees the true model."""

import copy
import io
from pathlib import Path

import peft
import pytest
import torch
from helpers import generating
from helpers.families import family_file, family_model, output
from helpers.llama_cpp import RefusedError, llama_output
from helpers.models import TEXTS, byte_level_tokenizer, edited, exact, random_ids
from helpers.released import released_model
from helpers.rotated import rotated_file
from helpers.support import relative_error
from helpers.tuning import EXPERTS, is_packed, tuned

import torch_gguf as tg
from torch_gguf import cli
from torch_gguf.backends import extension

IDS = random_ids(1, 12)
KEY = "prism.hadamard."
TIED = {"tie_word_embeddings": True}
is_new = pytest.mark.filterwarnings("ignore:the file is rotated", "ignore:.*quantized already")
exhaustive = pytest.mark.exhaustive

# A family, the changes to its config, and how its file is rotated.
CASES = {
    "llama": ("llama", {}, {"embedding": True}),
    "tied": ("qwen3", TIED, {"embedding": True}),
    "experts": ("qwen3_moe", {}, {"signs": False}),
    "grouped": ("qwen3_5", {}, {"grouped": True}),
    "tiled": ("qwen3_5_moe", {}, {"block": 16}),
    "in parts": ("qwen3_next", {}, {}),
    "some": ("qwen3_next", {}, {"only": "attn_(qkv|k)\\b|up_exps|shexp"}),
    "mixtral": ("mixtral", {}, {"block": 4}),
}


def each_case(*quick):
    return pytest.mark.parametrize("case", [pytest.param(c, marks=() if c in quick else exhaustive) for c in CASES])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    made = {}

    def files(case):
        """The rotated file, and the true model's."""
        if case not in made:
            family, changes, rotation = CASES[case]
            made[case] = rotated_file(
                family_file(tmp_path_factory.mktemp("rotated"), family, **changes), format="Q4_0", **rotation
            )
        return made[case]

    return files


def distance(model, other):
    return relative_error(output(model, IDS), output(other, IDS))


def assert_same_file(path, other):
    assert tg.GGUFFile(path).metadata == tg.GGUFFile(other).metadata
    ours, theirs = tg.load_file(path), tg.load_file(other)
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert torch.equal(*(getattr(each, "blocks", each) for each in (tensor, theirs[name]))), name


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
    if case == "tied":
        assert calls(model).count("linear") == per_layer * layers + 1
        assert calls(tuned(model)).count("hadamard") == per_layer * layers + others


def test_a_hook_that_edits_an_input_is_seen(files):
    models = tg.from_pretrained(files("llama")[0]), exact(files("llama")[1])
    for model in models:
        model.model.layers[0].self_attn.k_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].neg_())
    assert distance(*models) < 0.05 < distance(models[0], exact(files("llama")[1]))


@each_case("tied", "experts")
def test_the_replayed_step(files, case, monkeypatch):
    calls, stock = [], tg.nn.rotated.shared_rotation
    monkeypatch.setattr(tg.nn.rotated, "shared_rotation", lambda *given: calls.append(1) or stock(*given))
    generating.assert_replays_like_eager(generating.load(files(case)[0], "fast"), calls, "fast")


@pytest.mark.filterwarnings("ignore:.*(finer|former formats|tie_word|save_embedding)")
@each_case("llama", "experts", "grouped")
def test_lora_trains_and_merges_as_on_the_true_model(files, case, tmp_path):
    path, true = files(case)
    settings = {
        "target_modules": ["q_proj", "k_proj", "out_proj", "in_proj_qkvz", "in_proj_z", "embed_tokens", "lm_head"]
    }
    settings |= {"target_parameters": EXPERTS} if case in ("experts", "tiled", "mixtral") else {}
    if case == "tied":  # A dense model would merge both updates into the one matrix.
        settings["target_modules"] = settings["target_modules"][:-2]
    model, expected = tuned(exact(path), **settings), tuned(exact(true, dequantize=True), **settings)
    for each in (model, expected):
        each(IDS, labels=IDS).loss.backward()
    ours = dict(model.named_parameters())
    for name, weight in expected.named_parameters():
        assert weight.grad is None or relative_error(ours[name].grad, weight.grad) < 1e-3

    model.save_pretrained(tmp_path / "adapter")
    for base in (exact(path), exact(true, dequantize=True)):
        assert distance(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), expected) < 1e-4
    merged = model.merge_and_unload()
    assert distance(merged, expected) < 1e-4
    assert distance(exact(tg.save_model(merged, tmp_path / "merged.gguf", torch_only=True)), expected) < 1e-4
    assert distance(tg.requantize(merged), expected) < distance(exact(true), expected) / 2


def test_unmerging_leaves_no_update(files):
    model = tuned(exact(path := files("llama")[0]), target_modules=["q_proj"])
    model.merge_adapter()
    model.unmerge_adapter()
    model = model.unload()
    assert distance(model, exact(path)) < 1e-4
    assert tg.requantize(model).model.layers[0].self_attn.q_proj.parts[0].weight.format.name == "Q4_0"


@pytest.mark.parametrize(
    "settings", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [5]}]
)
def test_modules_that_are_trained_whole_are_in_the_true_basis(files, settings, tmp_path):
    path, true = files("llama")
    (model := tuned(exact(path), target_modules=["v_proj"], **settings)).save_pretrained(tmp_path)
    assert distance(peft.PeftModel.from_pretrained(exact(true, dequantize=True), tmp_path), model) < 1e-4
    expected = output(model, IDS)
    saved = tg.save_model(model.merge_and_unload(), tmp_path / "merged.gguf")
    assert relative_error(output(exact(saved), IDS), expected) < 1e-4


def test_the_command_merges_into_a_tied_file(files, tmp_path):
    (model := tuned(exact(path := files("tied")[0]), target_modules=["q_proj", "lm_head"])).save_pretrained(tmp_path)
    cli.main(["convert", str(path), str(out := tmp_path / "out.gguf"), "--lora", str(tmp_path), "--preset", "F32"])
    assert tg.GGUFFile(out).metadata[KEY + "version"] == 1 and distance(exact(out), model) < 1e-4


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


def test_other_families_are_refused_both_ways(tmp_path):
    with pytest.raises(tg.GGUFError, match="not for 'gemma2'; get a file"):
        exact(rotated_file(family_file(tmp_path, "gemma2"))[0])
    with pytest.raises(ValueError, match="refuses a rotated gemma2"):
        tg.save_model(family_model("gemma2"), tmp_path / "a.gguf", rotate=True)


@each_case("tied", "grouped")
def test_writing_a_rotated_file(case, tmp_path):
    model = family_model(CASES[case][0], **CASES[case][1])
    with pytest.warns(UserWarning, match="gives nonsense"):
        path = tg.save_model(model, tmp_path / "a.gguf", preset="F32", rotate=True, torch_only=True)
    assert "blk.1.ffn_up" in str(tg.GGUFFile(path).metadata[KEY + "weight_names"])
    assert distance(exact(path), model) < 1e-4


@is_new
def test_rotating_blocks_needs_a_preset(files, tmp_path):
    source, out = family_file(tmp_path, "llama"), tmp_path / "out.gguf"
    with pytest.raises(ValueError, match="name a preset"):
        tg.save_model(exact(source), out, rotate=True)
    cli.main(["convert", str(source), str(out), "--rotate"])
    assert is_packed(exact(out).lm_head.parts[0].weight) and distance(exact(out), exact(source)) < 0.05


@is_new
@pytest.mark.parametrize("options", [["--preset", "Q8_0"], ["--preset", "Q8_0", "--calibration", "text"]])
def test_rotating_a_dense_file(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(TEXTS[0])
    source = tg.save_model(model := family_model("qwen3_5"), "a.gguf", byte_level_tokenizer(), "BF16", torch_only=True)
    assert cli.main(["convert", str(source), "b.gguf", "--rotate", "--torch-only", *options]) == 0
    assert distance(exact("b.gguf"), model) < 0.05
    assert cli.main(["convert", "b.gguf", "c.gguf", "--no-rotate", "--torch-only", *options]) == 0
    assert KEY + "version" not in tg.GGUFFile("c.gguf").metadata and distance(exact("c.gguf"), model) < 0.07


def test_the_importance_is_of_the_rotated_input(files):
    path, true = files("llama")
    model, tokenizer, inputs = exact(path), byte_level_tokenizer(), []
    model.model.layers[1].mlp.down_proj.parts[0].register_forward_pre_hook(lambda _, given: inputs.append(given[0][0]))
    found = tg.Importance.collect(model, tokenizer, TEXTS[0])["blk.1.ffn_down.weight"]
    assert relative_error(found, torch.cat(inputs).square().mean(0)) < 1e-5
    assert relative_error(found, tg.Importance.collect(exact(true), tokenizer, TEXTS[0])["blk.1.ffn_down.weight"]) > 0.1


@is_new
@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "effort"),
    [("tied", "high"), *(pytest.param(case, "max", marks=exhaustive) for case in ("llama", "experts", "grouped"))],
)
def test_error_feedback_works_in_the_rotated_basis(case, effort, tmp_path):
    model, errors = family_model(CASES[case][0], **CASES[case][1]), []
    ids, tokenizer = random_ids(8, 64), byte_level_tokenizer()
    for each in ("quick", effort):
        path = tg.save_model(model, tmp_path / "a.gguf", tokenizer, "Q4_0", rotate=True, effort=each, torch_only=True)
        errors.append(relative_error(output(exact(path), ids), output(model, ids)))
    assert errors[1] < 0.95 * errors[0]


@is_new
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3", TIED),
        ("Qwen3.5-MoE", {}),
        *(
            pytest.param(name, {}, marks=exhaustive)
            for name in ("Llama-3.2", "mixtral", "qwen3_moe", "Qwen3-Next", "Qwen3.5")
        ),
    ],
)
def test_llama_cpp_runs_our_file_and_our_adapter(name, changes, tmp_path):
    model, adapter = released_model(name, **changes), tmp_path / "lora.gguf"
    path = tg.save_model(model, tmp_path / "a.gguf", byte_level_tokenizer(), "F32", rotate=True)
    assert relative_error(llama_output(path, IDS), output(model, IDS)) < 0.002
    # One packed matrix keeps the 16-bit ones packed too, and so in rotated layers.
    packed = tg.save_model(model, tmp_path / "b.gguf", preset="F16", formats={"token_embd": "Q8_0"}, rotate=True)
    tg.save_adapter(adapted := tuned(exact(packed)), adapter)
    path = tg.save_model(exact(packed), path, byte_level_tokenizer(), "F32")
    assert distance(adapted, model) > 0.05
    assert relative_error(llama_output(path, IDS, adapter=adapter), output(adapted, IDS)) < 0.002


@pytest.mark.slow
def test_llama_cpp_refuses_an_adapter_on_a_rotated_table(tmp_path):
    plain = tg.save_model(released_model("qwen3"), tmp_path / "a.gguf", byte_level_tokenizer(), "F32")
    path, adapter = rotated_file(plain, embedding=True, format="Q8_0")[0], tmp_path / "lora.gguf"
    adapted = tuned(exact(path), target_modules=["embed_tokens"])
    with pytest.raises(ValueError, match="holds it rotated"):
        tg.save_adapter(adapted, adapter)
    tg.save_adapter(adapted, adapter, torch_only=True)
    assert distance(tg.load_adapter(exact(path), adapter), adapted) < 1e-4
    with pytest.raises(RefusedError):
        llama_output(path, IDS, adapter=adapter)


@pytest.mark.parametrize("case", ["tied", pytest.param("tiled", marks=exhaustive)])
def test_checkpointed_training_on_the_fused_layers(files, case):
    path, true = files(case)
    gradients = []
    for model in (tuned(tg.from_pretrained(path)), tuned(exact(true))):
        model.gradient_checkpointing_enable()
        model.train()(ids := random_ids(4, 64), labels=ids).loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
    assert relative_error(*gradients) < 0.2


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
