"""Decoding with latent attention never expands the cache, and gives what the stock model does."""

import pytest
import torch
import transformers
from helpers.families import family_file, family_model
from helpers.models import random_ids
from helpers.support import relative_error

import torch_gguf as tg
from torch_gguf.hf.fused import fuse
from torch_gguf.hf.fused.latent import Latents, Unexpanded
from torch_gguf.nn import QuantLinear

IDS = random_ids(2, 12)
PADDING = torch.tensor([[1] * 12, [0] * 3 + [1] * 9])


@pytest.fixture
def absorbed(monkeypatch):
    calls, absorb = [], Latents.absorb
    monkeypatch.setattr(Latents, "absorb", lambda *arguments: calls.append(1) or absorb(*arguments))
    return calls


def in_steps(model):
    """The logits after a prompt: of one token, and then of three at once."""
    cache = transformers.DynamicCache(config=model.config)
    steps = [
        model(IDS[:, start:end], attention_mask=PADDING[:, :end], past_key_values=cache).logits
        for start, end in ((0, 8), (8, 9), (9, 12))
    ]
    return torch.cat(steps[1:], 1)


def attentions(model):
    return [module for module in model.modules() if hasattr(module, "kv_b_proj")]


def load(path, in_one_tensor):
    """Converters of 2024 kept `kv_b_proj` as one tensor."""
    model = tg.from_pretrained(path, precision="exact", dtype=torch.float32)
    for attention in attentions(model) if in_one_tensor else ():
        values = attention.kv_b_proj._dequantize()
        attention.kv_b_proj = QuantLinear(*values.shape[::-1], bias=False, device="meta")
        attention.kv_b_proj.weight = torch.nn.Parameter(tg.quantize(values, "Q8_0"), False)
    return model


@pytest.mark.parametrize("in_one_tensor", [False, True])
@pytest.mark.parametrize(
    "family",
    ["deepseek_v3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("deepseek_v2", "glm_dsa", "glm5_next"))],
)
def test_packed_weights(tmp_path, absorbed, family, in_one_tensor):
    """With `exact` matmuls, only the cache's rounding to float16 separates the two."""
    # Every expert is used, since any rounding may tip a router's near tie.
    path = family_file(tmp_path, family, num_experts_per_tok=8, n_group=1, topk_group=1)
    stock, fused = (load(path, in_one_tensor) for _ in range(2))
    fuse(fused)
    with torch.no_grad():
        assert relative_error(logits := in_steps(fused), in_steps(stock)) < 2e-3
    assert len(absorbed) == 2 * len(attentions(fused))
    if family.startswith("deepseek"):
        assert torch.equal(in_steps(fused), logits)


def test_dense_weights_and_their_gradients(absorbed):
    gradients = []
    for is_fused in (True, False):
        model = family_model("deepseek_v3").requires_grad_()
        model.set_attn_implementation("sdpa")
        if is_fused:
            fuse(model)
        in_steps(model).square().sum().backward()
        gradients.append(attentions(model)[0].kv_b_proj.weight.grad)
    assert absorbed and relative_error(*gradients) < 5e-3


def test_a_hook_on_the_projection_sees_every_token(tmp_path, absorbed):
    model, lengths = tg.from_pretrained(family_file(tmp_path, "deepseek_v3")), []
    attentions(model)[0].kv_b_proj.register_forward_hook(lambda module, inputs, out: lengths.append(out.shape[2]))
    in_steps(model)
    assert lengths == [8, 9, 12] and len(absorbed) == 2


def test_code_that_reads_the_keys_gets_them_expanded():
    attention, latent, shared = (
        attentions(family_model("deepseek_v3"))[0],
        torch.randn(2, 1, 5, 32),
        torch.randn(2, 1, 5, 16),
    )
    latents = Latents(attention, latent, shared, *attention.kv_b_proj.weight.view(4, -1, 32).split([64, 24], 1))
    for index, expected in enumerate(attention.expand_kv(latent, shared)):
        given = Unexpanded(latents, index)
        assert given.shape == expected.shape
        assert all(torch.equal(each, expected) for each in (given[:], given.contiguous(), torch.cat([given])))
