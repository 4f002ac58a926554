"""Stacks of experts in a loaded model, and per-tensor scales."""

import warnings

import pytest
import torch
from helpers.families import family_file, output
from helpers.models import edited, exact, random_ids
from helpers.support import random_blocks, relative_error

import torch_gguf as tg
from torch_gguf.checkpoint.tensors import stored
from torch_gguf.nn.assembled import dense
from torch_gguf.nn.experts import PackedExperts

pytestmark = pytest.mark.filterwarnings("error:.*packed form")

IDS = random_ids(2, 9)
WIDE = {"hidden_size": 256, "moe_intermediate_size": 64, "num_hidden_layers": 1}


def random_like(tensor, format):
    if format == "F16":
        return torch.randn(tensor.shape).half()
    if format == "F8_E4M3":
        return (100 * torch.randn(tensor.shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return tg.GGUFTensor.from_blocks(random_blocks(format, *tensor.shape), format)


def unpacked(path):
    """The model of a float32 file with the same values, which takes none of the paths under test."""
    tensors = tg.load_file(path)
    values = {name: dense(tensor, None, torch.float32) for name, tensor in tensors.items()}
    for name in [name for name in tensors if name.endswith((".scale", ".input_scale"))]:
        if name.endswith(".scale"):
            weight = name.replace(".scale", ".weight")
            values[weight] = (values[weight].transpose(0, -1) * tensors[name]).transpose(0, -1)
        values[name] = None
    return tg.from_pretrained(edited(path, tensors=values, name="unpacked.gguf"))


def with_formats(path, **formats):
    tensors = tg.load_file(path)
    names = {f"blk.0.ffn_{part}_exps.weight": format for part, format in formats.items()}
    return edited(path, tensors={name: random_like(tensors[name], format) for name, format in names.items()})


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    path = family_file(tmp_path_factory.mktemp("model"), "qwen3_moe", **WIDE)
    return with_formats(path, gate="Q4_K", up="IQ3_S", down="Q5_0")


@pytest.mark.parametrize("backend", ["native", "reference", pytest.param("compiled", marks=pytest.mark.slow)])
def test_stacks_of_different_formats(mixed, backend, monkeypatch):
    expected = output(unpacked(mixed), IDS)
    monkeypatch.setenv("TORCH_GGUF_BACKEND", backend)
    assert relative_error(output(exact(mixed), IDS), expected) < 1e-4


def test_stacks_stay_in_the_map(mixed):
    model, infos = exact(mixed), tg.GGUFFile(mixed).tensors
    start = model.model.embed_tokens.weight.data_ptr() - infos["token_embd.weight"].offset
    for part in ("gate", "up", "down"):
        stack, info = (
            model.get_parameter(f"model.layers.0.mlp.experts.{part}_proj"),
            infos[f"blk.0.ffn_{part}_exps.weight"],
        )
        assert (stack.format, stack.data_ptr()) == (info.format, start + info.offset)


def test_only_the_chosen_experts_are_read(mixed):
    experts = next(module for module in exact(mixed).modules() if isinstance(module, PackedExperts))
    x, ids, weights = torch.randn(40, 256), torch.tensor([[3, 1]] * 40), torch.rand(40, 2)
    expected = experts(x, ids, weights)
    for stack in (experts.gate_proj, experts.up_proj, experts.down_proj):
        stack.blocks[[0, 2]] = 255  # scales of NaN
    assert torch.equal(experts(x, ids, weights), expected)


@pytest.mark.parametrize("down", ["Q5_0", "F16"])
@pytest.mark.slow
def test_gradients_and_torch_compile(tmp_path, down):
    path = with_formats(family_file(tmp_path, "qwen3_moe", **WIDE), gate="Q4_K", down=down)

    def run(model):
        x = torch.randn(2, 9, 256, generator=torch.Generator().manual_seed(0)).requires_grad_()
        logits = model(inputs_embeds=x).logits
        return logits, *torch.autograd.grad(logits.square().sum(), x)

    expected = run(unpacked(path))
    for model in (exact(path), torch.compile(exact(path), fullgraph=True, backend="aot_eager")):
        assert all(relative_error(*pair) < 1e-4 for pair in zip(run(model), expected, strict=True))


def with_scales(path, format, *patterns):
    changes = {}
    for name, tensor in tg.load_file(path).items():
        if name.endswith(tuple(f"{pattern}.weight" for pattern in patterns)):
            changes[name] = weight = random_like(tensor, format)
            count = len(tensor) if tensor.dim() == 3 else 1
            scale = (1 + torch.rand(count)) / 16 / dense(weight, None, torch.float32).std()
            changes |= {
                name.replace("weight", "scale"): scale,
                name.replace("weight", "input_scale"): torch.rand(count),
            }
    assert len(changes) >= 3 * len(patterns)
    return edited(path, tensors=changes)


SCALED = {
    "llama": ("attn_q", "ffn_up", "output", "token_embd"),
    "gpt_oss": ("attn_v", "ffn_up_exps", "ffn_gate_exps"),
    "qwen3_next": ("attn_qkv", "attn_gate", "ffn_gate_exps"),
    "qwen3_5": ("attn_qkv", "ssm_alpha"),
    "gpt2": ("attn_qkv",),
    "mamba": ("ssm_dt",),  # whose forward reads the layer's weight
}


@pytest.mark.parametrize("format", ["NVFP4", "F8_E4M3"])
@pytest.mark.parametrize("family", SCALED)
def test_per_tensor_scales(tmp_path, family, format):
    torch.manual_seed(0)
    if family == "mamba":
        warnings.filterwarnings("ignore", "reading the weight of an assembled layer")
    path = with_scales(family_file(tmp_path, family), format, *SCALED[family])
    expected = output(unpacked(path), IDS)
    assert relative_error(output(exact(path), IDS), expected) < 1e-4
    assert relative_error(output(exact(path, dequantize=True), IDS), expected) < 1e-4
    copy, original = tg.load_file(tg.save_model(exact(path), tmp_path / "copy.gguf")), tg.load_file(path)
    assert copy.keys() == original.keys()
    assert all(torch.equal(*(stored(each[name]).view(torch.uint8) for each in (copy, original))) for name in copy)
    assert (
        relative_error(output(exact(tg.save_model(exact(path), tmp_path / "F16.gguf", preset="F16")), IDS), expected)
        < 0.02
    )


def test_a_fused_tensor_shares_its_scale(tmp_path):
    path = family_file(tmp_path, "qwen2", num_hidden_layers=1)
    fused = {"blk.0.attn_qkv.weight": torch.zeros(128, 64)} | {f"blk.0.attn_{part}.weight": None for part in "qkv"}
    path = with_scales(edited(path, tensors=fused, name="fused.gguf"), "NVFP4", "attn_qkv")
    model = exact(path)
    assert relative_error(output(model, IDS), output(unpacked(path), IDS)) < 1e-4
    assert [weight.format.name for weight in model.model.layers[0].self_attn.k_proj.parts.parameters()] == ["NVFP4"]


def test_a_tiny_scale_and_a_huge_product_survive_float16(tmp_path):
    path = family_file(tmp_path, "llama")
    blocks = random_blocks("NVFP4", 96, 64)
    blocks[:, :4] = 0x7E  # the largest scale of a block
    weight = tg.GGUFTensor.from_blocks(blocks, "NVFP4")
    tensors = {"blk.0.ffn_up.weight": weight, "blk.0.ffn_up.scale": torch.tensor([1e-7])}
    layer, x = exact(edited(path, tensors=tensors)).model.layers[0].mlp.up_proj.half(), 100 * torch.randn(3, 64).half()
    assert relative_error(layer(x), x.float() @ weight.dequantize().T * 1e-7) < 1e-3
