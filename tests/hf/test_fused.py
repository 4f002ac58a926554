"""Fused modules against the stock ones. The weights are dense, so that only the KV cache's rounding separates them."""

import copy
import io
import pickle
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from helpers.families import FAMILIES, family_file, family_model, output, sampled
from helpers.models import exact, random_ids
from helpers.support import relative_error
from transformers.models.llama import modeling_llama

import torch_gguf as tg
from torch_gguf.hf.fused import fuse
from torch_gguf.hf.fused.kv_cache import buffered

ROUNDING = 2e-3  # float16 keys and values are each off by up to 2^-11
IDS = random_ids(2, 21)
PADDING = torch.tensor([[1] * 21, [0] * 4 + [1] * 17])
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def twins(family):
    stock = family_model(family)
    if stock._supports_sdpa and family != "gemma2":
        stock.set_attn_implementation("sdpa")
    fuse(fused := copy.deepcopy(stock))
    return fused, stock


def generated(model, **options):
    options |= {"max_new_tokens": 9, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(IDS, attention_mask=PADDING, **options)


def cache_of(result):
    return next(value for value in result.values() if isinstance(value, transformers.Cache))


def operators(model):
    with torch.profiler.profile() as profile:
        output(model, IDS)
    return {event.name.removeprefix("torch_gguf::") for event in profile.events() if "torch_gguf::" in event.name}


@pytest.mark.parametrize("family", sampled(FAMILIES))
def test_each_family_computes_what_the_stock_model_does(family):
    fused, stock = twins(family)
    assert fused.state_dict().keys() == stock.state_dict().keys()
    assert relative_error(output(fused, IDS), output(stock, IDS)) < ROUNDING
    if stock.can_generate():
        expected = generated(stock)
        tokens = expected.sequences  # forced, so that a near tie does not part the two
        actual = generated(fused, prefix_allowed_tokens_fn=lambda row, so_far: [int(tokens[row, len(so_far)])])
        assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < ROUNDING


USUAL = {"rms_norm", "rotate", "attention", "gated"}


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        *((family, USUAL) for family in ("llama", "qwen3", "gemma2", "gemma3", "gemma4", "phi3")),
        ("qwen3_5", {*USUAL, "causal_conv", "delta_rule"}),
        ("qwen4_exp", {*USUAL, "causal_conv", "delta_rule"}),
        ("gpt_oss", USUAL - {"gated"}),
        ("bloom", {"attention"}),
        ("lfm2", USUAL - {"gated"} | {"causal_conv"}),
    ],
)
def test_the_default_model_runs_the_fused_operators_and_an_exact_one_none(tmp_path, family, expected):
    """This fails when a release of transformers changes a class so that it is no longer recognized."""
    path, matmuls = family_file(tmp_path, family), {"linear", "embedding", "experts", "dequantize"}
    assert operators(tg.from_pretrained(path)) - matmuls == expected
    assert operators(exact(path)) <= matmuls


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "qwen3_5"])
def test_gradients_are_the_stock_models(family):
    found = []
    for model in twins(family):
        model.requires_grad_()(IDS, attention_mask=PADDING).logits[:, 4:].sin().sum().backward()
        found.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    assert relative_error(*found) < 5 * ROUNDING


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_neither_grad_mode_nor_the_cache_changes_a_bit(tmp_path, family, dtype):
    model = tg.from_pretrained(family_file(tmp_path, family), dtype=dtype)
    expected = output(model, IDS, use_cache=False)
    assert torch.equal(model(IDS).logits, expected) and torch.equal(output(model, IDS), expected)


def test_q_k_and_v_are_one_call_and_so_are_gate_and_up(tmp_path, monkeypatch):
    from torch_gguf.backends import native

    model, counts, linears = tg.from_pretrained(family_file(tmp_path, "llama")), [], native.linears
    monkeypatch.setattr(
        native, "linears", lambda x, layers, fast: counts.append(len(layers)) or linears(x, layers, fast)
    )
    expected = output(model, IDS)
    assert counts == [3, 1, 2, 1] * 2 + [1]
    with model.model.layers[0].self_attn.k_proj.register_forward_pre_hook(lambda _, inputs: inputs[0] * 0):
        assert not torch.equal(output(model, IDS), expected)


@pytest.mark.parametrize(
    "target", ["apply_rotary_pos_emb", "LlamaAttention.forward", "LlamaMLP.forward", "LlamaRMSNorm.forward"]
)
def test_a_patch_to_transformers_takes_effect(monkeypatch, target):
    fused, stock = twins("llama")
    before = output(stock, IDS)
    patches = {
        "apply_rotary_pos_emb": lambda q, k, *_: (q, k),
        "LlamaAttention.forward": lambda self, hidden_states, **_: (hidden_states, None),
    }
    monkeypatch.setattr(f"{modeling_llama.__name__}.{target}", patches.get(target, lambda self, x: x))
    assert (
        relative_error(output(fused, IDS), output(stock, IDS)) < ROUNDING < relative_error(output(stock, IDS), before)
    )


def test_eager_attention_still_gives_its_weights():
    fused, stock = twins("gemma2")
    found = [torch.stack(model(IDS, output_attentions=True).attentions) for model in (fused, stock)]
    assert relative_error(*found) < 1e-5


def test_a_copy_stays_fused():
    fused, _ = twins("qwen3_5")
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert operators(twin) == operators(fused) and torch.equal(output(twin, IDS), output(fused, IDS))


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "qwen3_5"])
def test_torch_compile_takes_the_fused_operators(tmp_path, family):
    model, graphs = tg.from_pretrained(family_file(tmp_path, family)), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert relative_error(output(compiled, IDS, use_cache=False), output(model, IDS)) < 1e-6
    assert all(f"torch_gguf.{name}" in graphs[0].code for name in USUAL)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_cache_has_16_bits_and_serves_a_stock_model(family):
    fused, stock = twins(family)
    ours, theirs = cache_of(generated(fused)), cache_of(generated(stock))
    assert ours.layers[0].keys.dtype == torch.float16 and ours.layers[0].keys.shape == theirs.layers[0].keys.shape
    torch.save(ours, file := io.BytesIO())
    assert b"torch_gguf" not in file.getvalue()
    expected = output(stock, IDS[:, :2], past_key_values=theirs)
    for cache in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False), ours):
        assert relative_error(output(stock, IDS[:, :2], past_key_values=cache), expected) < ROUNDING


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_cache_grows_crops_and_reorders_as_the_stock_one(family):
    found = []
    for model in twins(family):
        cache, steps = transformers.DynamicCache(config=model.config), []
        cache.activate_past_recording()
        for turn, length in enumerate([250, 5, 3, 300, 1, 4]):
            steps.append(output(model, random_ids(2, length), past_key_values=cache)[:, -1])
            cache.crop(-(length // 2) if length < 6 else 0)
            cache.reorder_cache(torch.tensor([1, turn % 2]))
            if turn == 4:
                cache.batch_select_indices(torch.tensor([1, 0]))
        found.append(torch.stack(steps))
    assert relative_error(*found) < ROUNDING


@pytest.mark.skipif(not HUGE_PAGES.exists() or "[always]" in HUGE_PAGES.read_text(), reason="needs Linux's small pages")
@torch.no_grad()
def test_a_caches_spare_room_takes_no_memory():
    keys, layer = torch.ones(4, 8, 1, 2048), buffered(transformers.DynamicCache(), 0)
    before = psutil.Process().memory_info().rss
    layer.update(keys, keys)
    assert psutil.Process().memory_info().rss - before < layer.keys.untyped_storage().nbytes() / 4


def test_a_shallow_copy_of_a_cache_does_not_share_its_new_tokens():
    fused, _ = twins("llama")
    first = cache_of(generated(fused))
    second = transformers.DynamicCache()
    second.layers = [copy.copy(layer) for layer in first.layers]
    output(fused, IDS[:, :1], past_key_values=first)
    expected = first.layers[0].keys.clone()
    output(fused, IDS[:, 1:2], past_key_values=second)
    assert torch.equal(first.layers[0].keys, expected)


@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": torch.tensor(50)}, {"shift_labels": IDS.flip(1)}])
def test_the_fused_loss_is_the_stock_one(options):
    fused, stock = twins("llama")
    labels, found = IDS.masked_fill(PADDING == 0, -100), []
    for model in (pickle.loads(pickle.dumps(fused)), stock):
        model.requires_grad_()
        with torch.profiler.profile() as profile:
            loss = model(IDS, attention_mask=PADDING, labels=labels, **options).loss
        assert any("torch_gguf::cross_entropy" in event.name for event in profile.events()) == (model is not stock)
        found.append((loss, *torch.autograd.grad(loss, model.model.layers[0].self_attn.k_proj.weight)))
    assert max(map(relative_error, *found)) < ROUNDING


@pytest.mark.parametrize("family", ["mamba", "falcon_mamba", "mamba2", "granite_hybrid", "nemotron_h"])
def test_mambas_scan_runs_on_the_kernel_for_the_prompt_and_each_token(isa, monkeypatch, family):
    from torch_gguf.backends import native_layers

    (fused, stock), lengths, scan = twins(family), [], native_layers.selective_scan
    monkeypatch.setattr(native_layers, "selective_scan", lambda x, *rest: lengths.append(x.shape[1]) or scan(x, *rest))
    actual, expected = (torch.stack(generated(model).logits) for model in (fused, stock))
    assert set(lengths) == {IDS.shape[1], 1} and relative_error(actual, expected) < ROUNDING
