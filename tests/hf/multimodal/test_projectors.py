"""Models with a projector: written by `convert`, loaded, run, adapted and saved again."""

import copy
import io
import re
import shutil

import peft
import pytest
import torch
from helpers.models import edited, exact, random_ids
from helpers.multimodal import MULTIMODAL, converted, inputs_for, logits, original, save_checkpoint, tokenizer_of
from helpers.sampled_families import MISTRAL4
from helpers.support import relative_error
from helpers.tuning import tuned
from safetensors.torch import load_file, save_file
from transformers.utils import is_torchvision_available

import torch_gguf as tg
from torch_gguf.cli import main
from torch_gguf.hf.decoding.generation import without_loop_replay
from torch_gguf.nn.assembled import dense

pytestmark = pytest.mark.filterwarnings("error:.*(packed form|ignoring the key|not compiled|without a projector)")

ONE_OF_EACH_TYPE = ["qwen3_vl", "qwen3_5", "qwen2_5_vl", "gemma3", "gemma4", "idefics3", "mistral3"]
ONE_OF_EACH_TYPE += [
    pytest.param(name, marks=pytest.mark.exhaustive)
    for name in ("qwen4_exp", "gemma4_unified", "lfm2_vl", "lfm3_vl", "muse_glimmer")
]
TOWERS = ".*(vision|visual|audio|connector|projector).*"


def projector(path):
    return path.with_name(f"mmproj-{path.name}")


@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_stock_class_matches_the_original(files, name):
    path, expected = files(name), original(name)
    model, inputs = exact(path, mmproj=True), inputs_for(name, path)
    assert type(model) is type(expected)
    assert relative_error(logits(model, inputs), logits(expected, inputs)) < 1e-4
    assert model.get_memory_footprint() < 1.1 * (path.stat().st_size + projector(path).stat().st_size)
    other = dict(inputs, pixel_values=inputs["pixel_values"].flip(-1))
    assert relative_error(logits(model, other), logits(expected, inputs)) > 1e-3  # so the picture does count

    text = exact(path)
    assert not any(re.search("vis(ion|ual)", key) for key in text.state_dict())
    ids = {"input_ids": random_ids(1, 12) % 300}
    assert relative_error(logits(text, ids), logits(expected, ids)) < 1e-4


@pytest.mark.parametrize("name", ONE_OF_EACH_TYPE)
def test_fused_layers_match_the_original(files, name, tmp_path):
    """In F16 no activation is rounded to int8, which these random towers would magnify."""
    path = tg.save_model(exact(files(name), mmproj=True), tmp_path / "a.gguf", preset="F16")
    model, inputs = tg.from_pretrained(path, mmproj=True), inputs_for(name, path)
    assert any(hasattr(module, "_stock_class") for module in model.modules())
    assert relative_error(logits(model, inputs), logits(original(name), inputs)) < 5e-3


@pytest.mark.parametrize("precision", ["fast", "exact"])
@pytest.mark.parametrize("name", ONE_OF_EACH_TYPE)
def test_compiled_generation_replays_the_steps_after_an_image(files, name, precision, eager_calls):
    model, inputs = tg.from_pretrained(files(name), mmproj=True, precision=precision), inputs_for(name, files(name))
    settings = {"max_new_tokens": 12, "min_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    with without_loop_replay():
        expected, calls = model.generate(**inputs, **settings, disable_compile=True), len(eager_calls)
    actual = tg.compile(model).generate(**inputs, **settings)
    assert torch.equal(actual.sequences, expected.sequences)
    assert relative_error(torch.cat(actual.logits), torch.cat(expected.logits)) < (
        1e-4 if precision == "exact" else 0.05
    )
    assert len(eager_calls) - calls < 0.7 * calls


@pytest.mark.parametrize("name", ONE_OF_EACH_TYPE)
def test_saving_a_loaded_model_gives_both_files_again(files, name, tmp_path):
    tg.from_pretrained(files(name), mmproj=True).save_pretrained(tmp_path)
    for path in (files(name), projector(files(name))):
        assert (tmp_path / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("preset", ["F16", "BF16", "F32"])
def test_a_dense_pair_computes_in_float32(tmp_path, preset):
    path = converted(tmp_path, "qwen2_5_vl", "--preset", preset)
    model, inputs = exact(path, mmproj=True), inputs_for("qwen2_5_vl", path)
    assert tg.GGUFFile(projector(path)).tensors["mm.0.weight"].format.name == preset
    assert model.dtype == torch.float32
    assert relative_error(logits(model, inputs), logits(original("qwen2_5_vl"), inputs)) < 1e-4


@pytest.mark.parametrize("name", ONE_OF_EACH_TYPE)
def test_convolutions_and_tables_may_have_16_bits_too(files, tmp_path, name):
    tensors = tg.load_file(path := shutil.copy(projector(files(name)), tmp_path / "a.gguf"))
    halves = {key: dense(each, None, torch.bfloat16) for key, each in tensors.items() if each.dim() > 1}
    model, inputs = exact(files(name), mmproj=edited(path, tensors=halves)), inputs_for(name, files(name))
    assert relative_error(logits(model, inputs), logits(original(name), inputs)) < 1e-4


def test_the_originals_config_replaces_the_files(files):
    tower = MULTIMODAL["qwen2_5_vl"].config["vision_config"] | {"window_size": 56}
    expected, inputs = original("qwen2_5_vl", vision_config=tower), inputs_for("qwen2_5_vl", files("qwen2_5_vl"))
    model = exact(files("qwen2_5_vl"), mmproj=True, config=expected.config)
    assert relative_error(logits(model, inputs), logits(expected, inputs)) < 1e-4


@pytest.mark.parametrize(("options", "expected"), [((), "F16"), (("--projector-format", "Q8_0"), "Q8_0")])
def test_a_small_preset_leaves_the_projector_sixteen_bits(tmp_path, options, expected):
    path = projector(converted(tmp_path, "qwen3_vl", "--preset", "Q4_0", *options))
    formats = {name: each.format.name for name, each in tg.GGUFFile(path).tensors.items()}
    names = "v.blk.0.attn_qkv.weight", "v.blk.0.ffn_down.weight", "v.position_embd.weight", "v.patch_embd.weight.1"
    assert [formats[name] for name in names] == [expected, "F16", "F32", "F32"]


def test_a_model_in_memory_is_saved_with_its_processors_settings(files, tmp_path):
    processor = tg.load_processor(files("idefics3"), image_mean=[0.25] * 3, size={"longest_edge": 48})
    path = tg.save_model(original("idefics3"), tmp_path / "a.gguf", processor, "Q8_0", max_shard_size=50_000)
    images = tg.load_processor(path).image_processor
    assert (list(images.image_mean), images.size["longest_edge"]) == ([0.25] * 3, 48)
    assert (tmp_path / "mmproj-a.gguf").exists() and path.name.startswith("a-00001")


def test_copies_and_pickles_and_dense_models(files):
    model, inputs = tg.from_pretrained(files("gemma4"), mmproj=True), inputs_for("gemma4", files("gemma4"))
    torch.save(model, pickled := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)):
        assert torch.equal(logits(twin, inputs), logits(model, inputs))
    unpacked = tg.from_pretrained(files("gemma4"), mmproj=True, dequantize=True)
    assert not any(isinstance(weight, tg.GGUFTensor) for weight in unpacked.parameters())
    assert relative_error(logits(unpacked, inputs), logits(original("gemma4"), inputs)) < 1e-4


def test_early_files_have_the_mlps_names_swapped(files, tmp_path):
    path = shutil.copy(projector(files("idefics3")), tmp_path / "mmproj.gguf")
    swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    tensors = {".".join(swap.get(w, w) for w in name.split(".")): each for name, each in tg.load_file(path).items()}
    old = edited(path, {"clip.vision.feed_forward_length": 0, "clip.has_text_encoder": False}, tensors)
    inputs = inputs_for("idefics3", files("idefics3"))
    assert (
        relative_error(logits(exact(files("idefics3"), mmproj=old), inputs), logits(original("idefics3"), inputs))
        < 1e-4
    )


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "cause"),
    [
        ("idefics3", {"clip.projector_type": "llava"}, {}, "type 'llava' is not supported, only gemma3"),
        (
            "idefics3",
            {"clip.projector_type": "gemma3"},
            {},
            "of another model: 'gemma3' goes with gemma3, not with llama",
        ),
        ("idefics3", {"clip.vision.projection_dim": 96}, {}, "of another model: it gives embeddings of 96"),
        ("idefics3", {}, {"mm.model.fc.weight": torch.ones(96, 256)}, "'mm.model.fc.weight' has the shape"),
        ("idefics3", {}, {"v.post_ln.bias": None}, "missing: 'v.post_ln.bias'"),
        ("idefics3", {}, {"v.class_embd": torch.ones(64)}, "unused: 'v.class_embd'"),
        ("idefics3", {"clip.vision.feature_layer": [1]}, {}, "feature_layer' is .1., a setting"),
        ("idefics3", {"clip.use_gelu": False, "clip.use_silu": True}, {}, "use_silu' is True"),
        ("idefics3", {"clip.vision.attention.head_count": 7}, {}, "cannot express the file's settings"),
        ("idefics3", {"clip.vision.block_count": 10**6}, {}, "the limit is"),
        ("gemma3", {"clip.vision.projector.scale_factor": 99}, {}, "cannot express the file's settings"),
        ("qwen3_vl", {"clip.vision.is_deepstack_layers": [True, True, False, False]}, {}, "does not name the layers"),
        ("qwen3_vl", {"clip.vision.rope.freq_base": 5.0}, {}, "only 10000.0 is supported"),
    ],
)
def test_a_projector_that_does_not_fit_is_refused(files, tmp_path, name, keys, tensors, cause):
    changed = edited(shutil.copy(projector(files(name)), tmp_path / "a.gguf"), keys, tensors)
    with pytest.raises(tg.GGUFError, match=f"edited.gguf: .*{cause}"):
        tg.from_pretrained(files(name), mmproj=changed)


@pytest.mark.parametrize(
    ("text", "other", "cause"),
    [("mistral3", "idefics3", "vocabulary lacks <image>"), ("qwen3_vl", "qwen3_5", "feeds 0 of the text model's")],
)
def test_a_projector_of_another_model_of_the_same_width_is_refused(files, text, other, cause):
    for load in (tg.from_pretrained, tg.load_processor):
        with pytest.raises(tg.GGUFError, match=f"of another model.*{cause}"):
            load(files(text), mmproj=projector(files(other)))


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_large", "idefics3"])
def test_a_file_without_a_vocabulary_takes_the_ids_from_the_caller(files, tmp_path, name):
    path = tg.save_model(expected := original(name), tmp_path / "a.gguf", preset="Q8_0")
    model, inputs = (
        exact(path, mmproj=True, image_token_id=expected.config.image_token_id),
        inputs_for(name, files(name)),
    )
    assert relative_error(logits(model, inputs), logits(expected, inputs)) < 1e-4


@pytest.mark.parametrize("name", ONE_OF_EACH_TYPE)
def test_generation_has_the_text_models_special_tokens(files, name):
    whole, text = (tg.from_pretrained(files(name), mmproj=mmproj).generation_config for mmproj in (True, False))
    assert (whole.pad_token_id, whole.eos_token_id) == (text.pad_token_id, text.eos_token_id)


def test_a_model_that_is_offloaded(files):
    model = exact(files("qwen2_5_vl"), mmproj=True, device_map={"model.visual": "disk", "": "cpu"})
    inputs = inputs_for("qwen2_5_vl", files("qwen2_5_vl"))
    assert relative_error(logits(model, inputs), logits(original("qwen2_5_vl"), inputs)) < 1e-4


def test_gemmas_placeholder_may_lie_beyond_the_vocabulary(files, tmp_path):
    keys = tg.GGUFFile(path := shutil.copy(files("gemma3"), tmp_path / "a.gguf")).metadata
    tokens = [token.replace("<image_soft_token>", "<unused>") for token in keys["tokenizer.ggml.tokens"]]
    path, own = edited(path, {"tokenizer.ggml.tokens": tokens}), inputs_for("gemma3", files("gemma3"))
    shutil.copy(projector(files("gemma3")), tmp_path)
    inputs = inputs_for("gemma3", path)
    assert inputs["input_ids"].max() == len(tokens)
    assert relative_error(logits(exact(path, mmproj=True), inputs), logits(original("gemma3"), own)) < 1e-4
    again = tg.save_model(exact(path, mmproj=True), tmp_path / "again.gguf", tg.load_processor(path))
    assert torch.equal(inputs_for("gemma3", again)["input_ids"], inputs["input_ids"])


def test_towers_that_no_file_can_hold_leave_the_text_model(tmp_path):
    tower = MULTIMODAL["idefics3"].config["vision_config"] | {"hidden_act": "relu"}
    with pytest.warns(match="without a projector: GGUF cannot express hidden_act='relu'"):
        tg.save_model(original("idefics3", vision_config=tower), tmp_path / "a.gguf", tokenizer_of("idefics3"))
    assert [path.name for path in tmp_path.iterdir()] == ["a.gguf"]


def test_a_checkpoint_without_its_towers_weights_gives_the_text_model(tmp_path, capsys):
    path = save_checkpoint(tmp_path / "checkpoint", "gemma3") / "model.safetensors"
    kept = {name: each.clone() for name, each in load_file(path).items() if "language_model" in name}
    save_file(kept, path, {"format": "pt"})
    assert main(["convert", str(path.parent), str(tmp_path / "a.gguf")]) == 0
    assert "without the tower for images" in capsys.readouterr().out and not (tmp_path / "mmproj-a.gguf").exists()
    ids = {"input_ids": random_ids(1, 12) % 300}
    assert relative_error(logits(exact(tmp_path / "a.gguf"), ids), logits(original("gemma3"), ids)) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5", "idefics3", "gemma4"])
def test_lora_trains_as_over_the_original(files, name):
    inputs, gradients = inputs_for(name, files(name)), []
    for model in (exact(files(name), mmproj=True), original(name)):
        torch.manual_seed(0)
        targets = r".*(language|text)_model.*\.[qo]_proj|.*\.(qkv|fc1|up_proj\.linear)"
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
    assert relative_error(*gradients) < 1e-3


@pytest.mark.parametrize("name", ONE_OF_EACH_TYPE)
def test_an_adapter_serves_the_whole_model_and_the_text_model(files, name, tmp_path):
    path, ids = files(name), {"input_ids": random_ids(1, 12) % 300}
    model = tuned(exact(path, mmproj=True), target_modules=["q_proj", "k_proj", "down_proj"], exclude_modules=TOWERS)
    tg.save_adapter(model, adapter := tmp_path / "lora.gguf")
    inputs = inputs_for(name, path)
    assert relative_error(logits(model, inputs), logits(original(name), inputs)) > 0.01
    assert (
        relative_error(logits(tg.load_adapter(exact(path, mmproj=True), adapter), inputs), logits(model, inputs)) < 1e-4
    )
    assert relative_error(logits(tg.load_adapter(exact(path), adapter), ids), logits(model, ids)) < 1e-4


def test_an_adapter_on_a_tower_is_merged_since_no_adapter_file_holds_it(files, tmp_path):
    path, inputs = files("idefics3"), inputs_for("idefics3", files("idefics3"))
    untrained = peft.get_peft_model(exact(path, mmproj=True), peft.LoraConfig(target_modules=["q_proj"]))
    tg.save_adapter(untrained, tmp_path / "lora.gguf")
    assert all(name.startswith("blk.") for name in tg.GGUFFile(tmp_path / "lora.gguf").tensors)

    model = tuned(exact(path, mmproj=True), target_modules=["q_proj"])
    with pytest.raises(ValueError, match=r"adapts no projector.*exclude_modules"):
        tg.save_adapter(model, tmp_path / "lora.gguf")
    model.save_pretrained(tmp_path / "adapter")
    arguments = "convert", path, tmp_path / "merged.gguf", "--lora", tmp_path / "adapter", "--preset", "F32"
    assert main(list(map(str, arguments))) == 0
    assert relative_error(logits(exact(tmp_path / "merged.gguf", mmproj=True), inputs), logits(model, inputs)) < 1e-4


def test_a_text_adapter_is_merged_beside_the_checkpoints_towers(files, tmp_path):
    model, ids = tuned(exact(files("gemma3")), target_modules=["q_proj"]), {"input_ids": random_ids(1, 12) % 300}
    model.save_pretrained(tmp_path / "adapter")
    path = converted(tmp_path, "gemma3", "--lora", str(tmp_path / "adapter"), "--preset", "F32")
    assert relative_error(logits(exact(path, mmproj=True), ids), logits(model, ids)) < 1e-4


@pytest.mark.parametrize(("name", "effort"), [("idefics3", "quick"), ("qwen3_vl", "quick"), ("qwen2_5_vl", "high")])
def test_calibration_reads_the_text_model(tmp_path, name, effort):
    (text := tmp_path / "text.txt").write_text("The sky is blue. " * 400)
    path = converted(tmp_path, name, "--preset", "Q5_1", "--calibration", str(text), "--effort", effort)
    inputs = inputs_for(name, path)
    assert 0 < relative_error(logits(exact(path, mmproj=True), inputs), logits(original(name), inputs)) < 0.2


def test_pixtrals_tower_goes_with_mistral_small_4(tmp_path):
    expected = original("mistral3", text_config=MISTRAL4 | {"model_type": "mistral4"})
    path = tg.save_model(expected, tmp_path / "a.gguf", tokenizer_of("mistral3"), "F32", torch_only=True)
    inputs = inputs_for("mistral3", path)
    assert relative_error(logits(exact(path, mmproj=True), inputs), logits(expected, inputs)) < 1e-4


def test_the_settings_for_tiles_are_kept_and_checked(files, tmp_path):
    keys = tg.GGUFFile(projector(path := files("lfm2_vl"))).metadata
    assert (keys["clip.vision.image_resize_algo"], keys["clip.vision.preproc_max_tiles"]) == ("bicubic", 1)
    if not is_torchvision_available():
        with pytest.raises(ImportError, match="Lfm2VlImageProcessor needs torchvision"):
            tg.load_processor(path)
        return
    images = tg.load_processor(path).image_processor
    assert (images.resample, images.min_tiles, images.max_tiles, images.tile_size) == (3, 1, 1, 512)
    odd = edited(shutil.copy(projector(path), tmp_path / "a.gguf"), {"clip.vision.image_resize_algo": "box"})
    with pytest.raises(tg.GGUFError, match="'box', and only"):
        tg.load_processor(path, mmproj=odd)
