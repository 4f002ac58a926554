"""diffusers' Flux transformer from ComfyUI's files, against diffusers' own loading and against the dense model."""

import subprocess
import sys

import pytest
import torch
from helpers.comfy_files import SMALL_FLUX, flux_weights, write
from helpers.support import relative_error

import torch_gguf as tg

diffusers = pytest.importorskip("diffusers")
Flux = diffusers.FluxTransformer2DModel
dequantize_gguf_tensor = pytest.importorskip("diffusers.quantizers.gguf.utils").dequantize_gguf_tensor

REAL_WIDTH = 3072


@pytest.fixture
def path(tmp_path):
    return tmp_path / "flux.gguf"


@pytest.fixture
def converter(monkeypatch):
    """diffusers' converter for a config. It holds Flux's width as a constant, which is all that this changes."""
    convert = diffusers.loaders.single_file_utils.convert_flux_transformer_checkpoint_to_diffusers

    def for_config(config):
        width, code = config["attention_head_dim"] * config["num_attention_heads"], convert.__code__
        if width != REAL_WIDTH:
            constants = tuple(width if value == REAL_WIDTH else value for value in code.co_consts)
            monkeypatch.setattr(convert, "__code__", code.replace(co_consts=constants))
        return convert

    return for_config


def empty(config, dtype=torch.float32):
    with torch.device("meta"):
        return Flux(**config).to(dtype)


def dense(config, state):
    model = empty(config)
    model.load_state_dict(state, assign=True)
    return model


def theirs(config, path, dtype):
    empty(config).save_config(path.parent)
    quantization = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
    return Flux.from_single_file(
        str(path), config=str(path.parent), quantization_config=quantization, torch_dtype=dtype, local_files_only=True
    )


def run(model, dtype=torch.float32):
    config, generator = model.config, torch.Generator().manual_seed(1)
    shapes = {
        "hidden_states": (2, 16, config.in_channels),
        "encoder_hidden_states": (2, 7, config.joint_attention_dim),
        "pooled_projections": (2, config.pooled_projection_dim),
    }
    return model(
        **{name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()},
        timestep=torch.tensor([1, 2]) / 32,  # times 1000, these are still exact in bfloat16
        guidance=torch.tensor([1, 4]) / 16 if config.guidance_embeds else None,
        img_ids=torch.randint(4, (16, 3), generator=generator),
        txt_ids=torch.zeros(7, 3),
    ).sample


def assert_holds(model, state):
    for name, weight in model.state_dict().items():
        assert torch.equal(weight.dequantize() if isinstance(weight, tg.GGUFTensor) else weight, state[name]), name


def compare_with_diffusers(config, path, format, dtype, converter):
    """diffusers decodes in float16, so each side is held to the dense model of its own reading of the same bytes."""
    state = converter(config)(write(path, flux_weights(config), format, reshape=False))
    ours, peer = tg.load_into(empty(config, dtype), path), theirs(config, path, dtype)
    for name, weight in ours.named_parameters():
        if isinstance(weight, tg.GGUFTensor):
            assert torch.equal(weight.blocks, peer.get_parameter(name).as_tensor()), name
    rounded = {name: dequantize_gguf_tensor(weight).float() for name, weight in peer.named_parameters()}
    with torch.no_grad():
        actual, tolerance = run(ours, dtype), 1e-5 if dtype == torch.float32 else 2e-2
        assert actual.dtype == dtype
        assert relative_error(actual, run(dense(config, state))) < tolerance
        assert relative_error(run(peer, dtype), run(dense(config, rounded))) < tolerance


@pytest.mark.parametrize(
    ("format", "dtype", "changes"),
    [
        ("Q8_0", torch.float32, {}),
        ("Q4_0", torch.bfloat16, {"guidance_embeds": False}),
        ("Q4_K", torch.float32, {"num_attention_heads": 8, "num_layers": 1, "num_single_layers": 1}),
        *(
            pytest.param(format, dtype, {"num_attention_heads": 8}, marks=pytest.mark.exhaustive)
            for format in ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_1", "Q5_0", "Q5_1", "BF16")
            for dtype in (torch.float32, torch.bfloat16)
        ),
    ],
)
def test_matches_diffusers_own_loading(path, converter, format, dtype, changes):
    compare_with_diffusers(SMALL_FLUX | changes, path, format, dtype, converter)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_matches_unchanged_diffusers_at_the_real_width(path, converter, dtype):
    config = dict(empty({"num_layers": 1, "num_single_layers": 1, "guidance_embeds": True}).config)
    compare_with_diffusers({key: config[key] for key in SMALL_FLUX}, path, "Q4_K", dtype, converter)


@pytest.mark.parametrize(
    ("format", "options", "changes"),
    [
        ("Q4_K", {}, {}),
        ("Q6_K", {"prefix": "model.diffusion_model."}, {"attention_head_dim": 24, "axes_dims_rope": (8, 8, 8)}),
        ("Q5_0", {"reshape": False, "architecture": None}, {"num_layers": 11, "num_single_layers": 0}),
    ],
    ids=["reshaped", "prefixed, with rows of 48", "no metadata, and deep"],
)
@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_every_matrix_stays_packed(path, converter, format, options, changes, device):
    config = SMALL_FLUX | changes
    # diffusers' converter needs a single block, which is then left out.
    spare = flux_weights(config | {"num_single_layers": 1}) if not config["num_single_layers"] else {}
    state = converter(config)(spare | write(path, flux_weights(config), format, **options))
    with torch.device(device):
        model = Flux(**config)
    assert tg.load_into(model, path) is model
    assert_holds(model, state)
    assert all(type(layer) is tg.QuantLinear for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    assert sum(p.nbytes for p in model.parameters()) == sum(t.nbytes for t in tg.GGUFFile(path).tensors.values())
    assert relative_error(run(model), run(dense(config, {name: state[name] for name in model.state_dict()}))) < 1e-5


def test_a_file_with_the_names_of_diffusers(path):
    state = write(path, Flux(**SMALL_FLUX).state_dict())
    assert_holds(tg.load_into(empty(SMALL_FLUX), path), state)


def test_a_copy_of_the_class_with_a_weight_of_its_own(path, converter):
    model, values = torch.nn.Module(), write(path, flux_weights(SMALL_FLUX) | {"extra.weight": torch.randn(4, 32)})
    model._modules.update(empty(SMALL_FLUX)._modules, extra=torch.nn.Linear(32, 4, bias=False))
    assert_holds(tg.load_into(model, path), values | converter(SMALL_FLUX)(dict(values)))


def test_a_whole_checkpoint_with_comfyuis_names_for_norms(path, converter):
    weights = flux_weights(SMALL_FLUX)
    renamed = {f"model.diffusion_model.{name.replace('.scale', '.weight')}": each for name, each in weights.items()}
    values = write(path, renamed | {"vae.decoder.conv_in.bias": torch.ones(4)})
    state = converter(SMALL_FLUX)({name: values[stored] for name, stored in zip(weights, renamed, strict=True)})
    assert_holds(tg.load_into(empty(SMALL_FLUX), path), state)


@pytest.mark.parametrize(("stored", "wanted"), [("scale", "scale"), ("scale", "weight"), ("weight", "scale")])
def test_a_module_with_the_original_names(path, stored, wanted):
    model = torch.nn.Module()
    for name, weight in flux_weights(SMALL_FLUX).items():
        *layers, attribute = name.replace("scale", wanted).split(".")
        layer = model
        for child in layers:
            layer = layer._modules.setdefault(child, torch.nn.Module())
        layer.register_parameter(attribute, torch.nn.Parameter(weight.to("meta")))
    values = write(path, {name.replace("scale", stored): weight for name, weight in flux_weights(SMALL_FLUX).items()})
    renamed = {name.replace(f"_norm.{stored}", f"_norm.{wanted}"): weight for name, weight in values.items()}
    assert_holds(tg.load_into(model, path), renamed)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"guidance_embeds": False}, "unused: 'guidance_in.in_layer.weight'"),
        ({"num_single_layers": 3}, r"missing: 'single_transformer_blocks\.2\."),
        ({"in_channels": 64}, r"'img_in.weight' has the shape \(64, 32\), but the model needs \(64, 64\)"),
    ],
)
def test_another_variant_is_refused(path, changes, cause):
    write(path, flux_weights(SMALL_FLUX))
    model = empty(SMALL_FLUX | changes)
    with pytest.raises(tg.GGUFError, match=f"flux.gguf: .*{cause}"):
        tg.load_into(model, path)
    assert all(weight.is_meta for weight in model.parameters())


@pytest.mark.exhaustive
@pytest.mark.parametrize("reshape", [False, True])
def test_a_lora_trains_as_over_the_dense_model(path, converter, reshape):
    peft = pytest.importorskip("peft")
    state = converter(SMALL_FLUX)(write(path, flux_weights(SMALL_FLUX), reshape=reshape))
    gradients = []
    for model in (tg.load_into(empty(SMALL_FLUX), path), dense(SMALL_FLUX, state)):
        torch.manual_seed(0)
        model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "proj_mlp"], init_lora_weights=False))
        model.enable_gradient_checkpointing()
        run(model).square().mean().backward()
        gradients.append(torch.cat([p.grad.flatten() for name, p in model.named_parameters() if "lora" in name]))
    assert relative_error(*gradients) < 1e-4


@pytest.mark.exhaustive
def test_the_package_does_not_import_diffusers():
    check = "import sys, torch_gguf; sys.exit('diffusers' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
