"""Each family of diffusion models from a file with its original names, against the dense model."""

import runpy
from pathlib import Path

import accelerate
import pytest
import torch
from helpers.comfy_files import write
from helpers.models import byte_level_tokenizer, tiny_model
from helpers.support import relative_error
from PIL import Image

import torch_gguf as tg

diffusers = pytest.importorskip("diffusers")

from helpers.diffusion import DIFFUSION, build, denoise, dense_model, original_weights  # noqa: E402


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def empty(name, **changes):
    with accelerate.init_empty_weights():
        return build(name, **changes)


def packed_bytes(tensors):
    return sum(each.nbytes for name, each in tensors.items() if isinstance(each, tg.GGUFTensor) and "weight" in name)


@pytest.mark.parametrize(
    "options", [{"reshape": False}, {"prefix": "model.diffusion_model."}], ids=["plain", "prefixed and reshaped"]
)
@pytest.mark.parametrize("name", DIFFUSION)
def test_a_family_matches_the_dense_model(path, name, options):
    expected = dense_model(name)
    write(path, original_weights(name, expected), **options)
    model = tg.load_into(empty(name), path)
    assert relative_error(denoise(name, model), denoise(name, expected)) < 1e-5
    assert packed_bytes(model.state_dict()) == packed_bytes(tg.load_file(path)) > 0


@pytest.mark.parametrize("name", ["wan", "flux2", "z_image", "sdxl"])
def test_diffusers_own_names_are_left_alone(path, name):
    write(path, (expected := dense_model(name)).state_dict(), reshape=False)
    assert relative_error(denoise(name, tg.load_into(empty(name), path)), denoise(name, expected)) < 1e-5
    assert 0 < relative_error(denoise(name, tg.load_into(empty(name), path, "fast")), denoise(name, expected)) < 0.1


def test_split_rows_stay_in_the_map(path):
    write(path, original_weights("sd3", dense_model("sd3")), reshape=False)
    attention = tg.load_into(empty("sd3"), path).transformer_blocks[0].attn
    assert attention.to_k.weight.data_ptr() == attention.to_q.weight.data_ptr() + attention.to_q.weight.nbytes


def test_a_per_tensor_scale_follows_its_rows(path):
    expected = dense_model("z_image")
    weights, fused = original_weights("z_image", expected), "layers.0.attention.qkv"
    weights |= {f"{fused}.weight": weights[f"{fused}.weight"] * 4, f"{fused}.scale": torch.tensor([0.25])}
    write(path, weights | {f"{fused}.input_scale": torch.ones(1)}, reshape=False)
    assert relative_error(denoise("z_image", tg.load_into(empty("z_image"), path)), denoise("z_image", expected)) < 1e-5


def test_a_3d_convolution_in_ggmls_four_dimensions(path):
    weights = original_weights("wan", expected := dense_model("wan"))
    write(path, weights | {"patch_embedding.weight": weights["patch_embedding.weight"].flatten(0, 1)}, reshape=False)
    assert relative_error(denoise("wan", tg.load_into(empty("wan"), path)), denoise("wan", expected)) < 1e-5


@pytest.mark.parametrize(
    ("stored", "changes", "name", "config", "cause"),
    [
        ("wan_from_images", {}, "wan", {}, "unused: 'img_emb"),
        ("wan", {}, "wan", {"ffn_dim": 64}, r"'blocks\.0\.ffn\.0\.weight' has the shape \(96, 64\)"),
        ("wan", {}, "wan", {"num_layers": 3}, r"missing: 'blocks\.2\."),
        ("sdxl", {"stray.weight": torch.ones(4)}, "sdxl", {}, r"unused: 'stray\.weight'$"),
        ("sd3", {"t_embedder.mlp.0.bias": None}, "sd3", {}, r"missing: 't_embedder\.mlp\.0\.bias'$"),
        ("flux2", {}, "chroma", {}, "missing"),
        ("chroma", {}, "flux2", {}, "missing"),
        ("sdxl", {}, "sd3", {}, "missing"),
    ],
)
def test_another_model_is_refused(path, stored, changes, name, config, cause):
    weights = original_weights(stored, dense_model(stored)) | changes
    write(path, {key: weight for key, weight in weights.items() if weight is not None})
    model = empty(name, **config)
    with pytest.raises(tg.GGUFError, match=f"model.gguf: .*{cause}"):
        tg.load_into(model, path)
    assert all(weight.is_meta for weight in model.parameters())


def z_image_pipeline(transformer, text_encoder, tokenizer):
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(block_out_channels=(32,), latent_channels=8, shift_factor=0.1).eval()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.ZImagePipeline(scheduler, vae, text_encoder, tokenizer, transformer)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def paint(pipeline):
    options = {"height": 16, "width": 16, "num_inference_steps": 2, "max_sequence_length": 32, "output_type": "pt"}
    return pipeline("Hello, world!", **options, generator=torch.Generator().manual_seed(0)).images


OFFLOADING = {
    "none": lambda pipeline: None,
    "by model": lambda pipeline: pipeline.enable_model_cpu_offload(device="cpu"),
    # What `enable_sequential_cpu_offload` does. That asks for "cpu:0", on which accelerate fails for dense models too.
    "by layer": lambda pipeline: [
        accelerate.cpu_offload(part, torch.device("cpu"), offload_buffers=True)
        for part in (pipeline.text_encoder, pipeline.transformer, pipeline.vae)
    ],
    "by group": lambda pipeline: pipeline.enable_group_offload(torch.device("cpu"), offload_type="leaf_level"),
}


@pytest.mark.parametrize("offloading", OFFLOADING)
def test_a_pipeline_with_a_gguf_text_encoder_a_lora_and_offloading(path, offloading):
    text, tokenizer, denoiser = tiny_model("Qwen3"), byte_level_tokenizer(), dense_model("z_image")
    tokenizer.pad_token = tokenizer.eos_token
    encoder = tg.save_model(text, path.with_name("text.gguf"), tokenizer, "Q8_0")
    write(path, original_weights("z_image", denoiser), reshape=False)
    dense = z_image_pipeline(denoiser, text, tokenizer)
    packed = z_image_pipeline(
        tg.load_into(empty("z_image"), path), tg.from_pretrained(encoder, precision="exact"), tg.load_tokenizer(encoder)
    )
    without_lora, shapes = paint(dense), {"A": (4, 96), "B": (96, 4)}
    lora = {
        f"transformer.layers.{layer}.attention.to_{part}.lora_{side}.weight": torch.randn(shape) / 2
        for layer in range(2)
        for part in "qv"
        for side, shape in shapes.items()
    }
    for pipeline in (dense, packed):
        pipeline.load_lora_weights(dict(lora))
    OFFLOADING[offloading](packed)
    for _ in range(2):
        assert relative_error(paint(packed), paint(dense)) < 1e-4 < relative_error(without_lora, paint(dense)) / 10
    assert isinstance(packed.transformer.layers[0].attention.to_q.base_layer.weight, tg.GGUFTensor)


def test_the_example_paints(path, monkeypatch):
    text, tokenizer, denoiser = tiny_model("Qwen3"), byte_level_tokenizer(), dense_model("z_image")
    tokenizer.pad_token = tokenizer.eos_token
    monkeypatch.chdir(path.parent)
    z_image_pipeline(denoiser, text, tokenizer).save_pretrained("base")
    tg.save_model(text, "text.gguf", tokenizer, "Q8_0")
    write(path, original_weights("z_image", denoiser), reshape=False)
    monkeypatch.setattr("sys.argv", ["", path.name, "text.gguf", "A lighthouse", "--base", "base", "--size", "16"])
    runpy.run_path(Path(__file__).parents[2] / "examples/generate_image.py")
    assert Image.open("image.png").size == (16, 16) and len(Image.open("image.png").getcolors()) > 100
