"""What `convert` keeps of a checkpoint, and the checkpoints that are not plain."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from helpers.aliases import ALIASES, original, save_checkpoint
from helpers.families import output, require_transformers
from helpers.models import exact, random_ids, tiny_file, tiny_model
from helpers.support import relative_error
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import torch_gguf as tg

IDS = random_ids(2, 20)


@pytest.fixture
def convert(command, tmp_path):
    """The file's path, and what the command printed."""
    return lambda source, *options: (tmp_path / "out.gguf", command("convert", source, tmp_path / "out.gguf", *options))


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def add_modules(folder, pooling, *layers, activation="Identity"):
    modules = [("1_Pooling", "Pooling"), *((f"{2 + i}_Dense", "Dense") for i in range(len(layers)))]
    write_json(folder / "modules.json", [{"path": p, "type": f"sentence_transformers.models.{t}"} for p, t in modules])
    write_json(folder / "1_Pooling/config.json", pooling)
    for (name, _), weight in zip(modules[1:], layers, strict=True):
        write_json(folder / name / "config.json", {"activation_function": f"torch.nn.{activation}"})
        save_file({"linear.weight": weight}, folder / name / "model.safetensors")


@pytest.mark.parametrize("name", ALIASES)
def test_alias_classes(convert, tmp_path, name):
    require_transformers("5.27")
    path, printed = convert(save_checkpoint(tmp_path, model := original(name)))
    assert relative_error(output(exact(path), IDS), output(model, IDS)) < 1e-4
    assert not printed.err and ("tower for images" in printed.out) == name.startswith("glm4v")
    assert ("its projector" in printed.out) == name.startswith("qwen")


@pytest.mark.parametrize(
    ("name", "pooling", "expected"),
    [
        ("bert", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, 2),
        ("roberta", {"pooling_mode_mean_tokens": True, "include_prompt": True}, 1),
        ("qwen3", {"pooling_mode": "lasttoken"}, 3),
    ],
)
def test_pooling_is_kept(convert, tmp_path, name, pooling, expected):
    add_modules(save_checkpoint(tmp_path, original(name).base_model), pooling)
    metadata = tg.GGUFFile(convert(tmp_path)[0]).metadata
    assert metadata[f"{metadata['general.architecture']}.pooling_type"] == expected


def test_the_layers_after_pooling_are_kept_or_named(convert, tmp_path):
    layers, mean = (torch.randn(96, 64), torch.randn(64, 96)), {"pooling_mode_mean_tokens": True}
    add_modules(save_checkpoint(tmp_path, model := original("gemma_embedding")), mean, *layers)
    loaded = exact(path := convert(tmp_path)[0])
    embedding = loaded.dense_3(loaded.dense_2(output(loaded, IDS).mean(1)))
    expected = output(transformers.AutoModel.from_pretrained(tmp_path), IDS).mean(1) @ layers[0].T @ layers[1].T
    assert type(loaded) is type(model) and relative_error(embedding, expected) < 0.02
    assert tg.save_model(loaded, tmp_path / "copy.gguf").read_bytes() == path.read_bytes()

    add_modules(tmp_path, {"pooling_mode_max_tokens": True}, *layers, activation="Tanh")
    warnings = convert(tmp_path)[1].err
    assert "cannot express the pooling ['max_tokens']" in warnings and "layers in 2_Dense, 3_Dense" in warnings


def test_bidirectional_attention_is_kept_or_refused(convert, command, tmp_path):
    model = original("qwen3", is_causal=False)
    assert relative_error(output(model, IDS), output(original("qwen3"), IDS)) > 0.1
    assert relative_error(output(exact(convert(save_checkpoint(tmp_path, model))[0]), IDS), output(model, IDS)) < 1e-4
    save_checkpoint(tmp_path, original("gemma2"), use_bidirectional_attention=True)
    assert "bidirectional" in command("convert", tmp_path, tmp_path / "a.gguf", status=1).err


def test_a_processors_template_and_the_sampling_settings_are_kept(convert, tmp_path):
    save_checkpoint(tmp_path, tiny_model()).joinpath("chat_template.jinja").unlink()
    write_json(tmp_path / "chat_template.json", {"chat_template": "{{ messages }}"})
    write_json(tmp_path / "generation_config.json", {"do_sample": True, "temperature": 0.7, "top_k": 20})
    path, _ = convert(tmp_path)
    config = exact(path).generation_config
    assert tg.load_tokenizer(path).chat_template == "{{ messages }}" and (config.temperature, config.top_k) == (0.7, 20)


def test_mxfp4_experts_are_copied(convert, tmp_path):
    model, packed = original("gpt_oss"), {}
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(121, 124, shape).byte()
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_checkpoint(tmp_path, model, quantization_config={"quant_method": "mxfp4"})
    weights = {name: each for name, each in model.state_dict().items() if f"{name}_blocks" not in packed}
    save_file(weights | packed, tmp_path / "model.safetensors")
    path, printed = convert(tmp_path)
    assert not printed.err and tg.GGUFFile(path).tensors["blk.1.ffn_up_exps.weight"].format.name == "MXFP4"
    assert relative_error(output(exact(path), IDS), output(model, IDS)) < 1e-4


@pytest.mark.parametrize("family", ["deepseek_v3", "minimax_m2", "qwen3"])
def test_fp8_weights_take_the_scales_of_their_tiles(convert, tmp_path, family):
    tiles = {"quant_method": "fp8", "weight_block_size": [32, 48]}
    weights = load_file(save_checkpoint(tmp_path, original(family)) / "model.safetensors")
    small = dict(weights)
    for name, weight in weights.items():
        if ".layers." in name and weight.dim() == 2 and not name.endswith("gate.weight"):
            scales = torch.rand(-(-len(weight) // 32), -(-weight.shape[1] // 48)) / 200 + 0.001
            codes = (weight * 200).to(torch.float8_e4m3fn)
            weight.copy_(codes.float() * torch.kron(scales, torch.ones(32, 48))[: len(weight), : weight.shape[1]])
            small |= {name: codes, f"{name}_scale_inv": scales}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    expected = output(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), IDS)
    save_checkpoint(tmp_path, original(family), quantization_config=tiles)
    save_file(small, tmp_path / "model.safetensors")
    path, printed = convert(tmp_path, "--preset", "F16")
    assert not printed.err and relative_error(output(exact(path, dtype=torch.float32), IDS), expected) < 2e-3


def test_quantizing_again_warns_and_the_file_type_follows_the_weights(convert, tmp_path):
    source = tiny_file(tmp_path)
    for options, warns, file_type in [
        (["--preset", "Q8_0"], False, 7),
        (["--preset", "F16"], False, 1),
        (["--preset", "Q4_0"], True, 2),
        (["--format", "attn_v=Q4_0"], True, 7),
        (["--format", "weight=Q5_1"], True, 9),
    ]:
        path, printed = convert(source, *options)
        assert ("quantized already, as Q8_0" in printed.err) == warns
        assert tg.GGUFFile(path).metadata["general.file_type"] == file_type
    dense = tg.save_model(exact(source, dequantize=True), tmp_path / "dense.gguf")
    assert tg.GGUFFile(dense).metadata["general.file_type"] == 0


@pytest.mark.slow
def test_a_successful_conversion_prints_one_line(tmp_path):
    save_checkpoint(tmp_path, original("qwen3_moe"))
    command = [sys.executable, "-m", "torch_gguf", "convert", tmp_path, tmp_path / "a.gguf"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not result.stderr and result.stdout.count("\n") == 1
