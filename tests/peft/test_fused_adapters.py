"""LoRA takes our kernels, in every way of calling the model."""

import contextlib
import functools
import weakref

import pytest
import torch
from helpers.families import family_file, output
from helpers.models import exact, random_ids
from helpers.support import relative_error
from helpers.tuning import tuned
from trl.trainer.utils import add_fused_lm_head

import torch_gguf as tg
from torch_gguf.backends import low_rank, native
from torch_gguf.hf.decoding import generation
from torch_gguf.hf.decoding.generation import without_loop_replay
from torch_gguf.hf.decoding.loop import Loop

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.skipif(bool(native.unavailable_reason()), reason="the kernel is the CPU's"),
]

IDS = random_ids(2, 9)


@pytest.fixture
def updates(monkeypatch):
    """Python's calls of the kernel, of which a replay makes none."""
    calls, add = [], low_rank.expand
    monkeypatch.setattr(low_rank, "expand", lambda *args: calls.append(args) or add(*args))
    return calls


def gradients(model):
    result = model(input_ids=IDS, labels=IDS)
    grads = torch.autograd.grad(result.loss, [weight for weight in model.parameters() if weight.requires_grad])
    return result.logits, torch.cat([each.flatten() for each in grads])


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", "bfloat16"), *((name, "float32") for name in ("phi3", "qwen3_5", "qwen3_moe"))]
)
def test_both_grad_modes_give_the_same_bits_and_the_dense_gradients(tmp_path, updates, family, dtype):
    path = family_file(tmp_path, family)
    loaded = tg.from_pretrained(path, dtype=dtype), exact(path, dequantize=True)
    model, dense = (tuned(each, r=6, lora_alpha=9) for each in loaded)
    expected, count = output(model, IDS), len(updates)
    logits, grads = gradients(model)
    assert 0 < 2 * count <= len(updates) and torch.equal(logits, expected)

    updates.clear()
    for module in model.modules():
        if isinstance(module, tg.QuantLinear) or type(module).__name__.endswith("Router"):
            module.register_forward_hook(lambda *args: None)
    for found, of_peft, exactly in zip((logits, grads), gradients(model), gradients(dense), strict=True):
        assert relative_error(found, exactly) < relative_error(of_peft, exactly) + 0.01
    assert not updates


@pytest.mark.parametrize("settings", [{}, {"disable_compile": True}])
@pytest.mark.parametrize(("family", "has_trls_head"), [("llama", False), ("qwen3_moe", True)])
def test_steps_are_replayed_and_follow_the_optimizer(tmp_path, updates, settings, family, has_trls_head):
    model = tg.from_pretrained(family_file(tmp_path, family))
    if has_trls_head:  # which replaces `forward`
        add_fused_lm_head(model)
    model = tuned(model)
    for _ in range(2):
        output(model, IDS)
        per_call = len(updates)
        result = model.generate(IDS, max_new_tokens=20, output_logits=True, return_dict_in_generate=True, **settings)
        assert per_call < len(updates) <= 6 * per_call
        assert relative_error(torch.stack(result.logits, 1), output(model, result.sequences)[:, 8:-1]) < 0.05
        updates.clear()
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.neg_()


@pytest.fixture
def with_expert_lora(tmp_path):
    return tuned(tg.from_pretrained(family_file(tmp_path, "qwen3_moe")))


def long_logits(model, ids=IDS, **settings):
    settings |= {"max_new_tokens": 60, "min_new_tokens": 60, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(ids, disable_compile=True, **settings).logits)


def negate_factors(model, through_data=True):
    for name, weight in model.named_parameters():
        if "experts" in name and "lora_B" in name:
            (weight.data if through_data else weight.detach()).neg_()


def test_a_long_generation_copies_the_experts_factors_for_its_own_length(with_expert_lora, monkeypatch):
    model, copies, on_a_copy = with_expert_lora, [], low_rank.on_a_copy

    def noted(*arguments):
        call = on_a_copy(*arguments)
        copies.append(weakref.ref(low_rank.strided_stack(call).untyped_storage()))
        return call

    monkeypatch.setattr(low_rank, "on_a_copy", noted)
    add_fused_lm_head(model.get_base_model())
    for _ in range(2):
        assert torch.equal(long_logits(model), without_loop_replay()(long_logits)(model))
        assert len(copies) == 2 * model.config.num_hidden_layers and not any(each() is not None for each in copies)
        copies.clear()
        negate_factors(model)


def test_the_copies_outlast_a_cache_that_grows(with_expert_lora, monkeypatch):
    kept, on_a_copy, ids = [], low_rank.on_a_copy, random_ids(2, 230)
    monkeypatch.setattr(low_rank, "on_a_copy", lambda call, copies: kept.append(copies) or on_a_copy(call, copies))
    expected = without_loop_replay()(long_logits)(with_expert_lora, ids)
    assert torch.equal(long_logits(with_expert_lora, ids), expected)
    assert len(kept) == 2 * len(kept[0]) and kept[0] is kept[-1]


@pytest.mark.parametrize("writer", ["callback", "thread"])
def test_a_write_to_the_experts_factors_is_seen_late_in_a_generation(with_expert_lora, monkeypatch, writer):
    model, has_ended = with_expert_lora, Loop._has_ended

    def write(length):
        if length == 50:
            negate_factors(model, through_data=writer == "callback")
        return torch.zeros(len(IDS), dtype=torch.bool)

    settings = {"stopping_criteria": [lambda ids, scores: write(ids.shape[1])]} if writer == "callback" else {}
    before = long_logits(model)
    if writer == "thread":  # which the loop knows nothing of
        monkeypatch.setattr(generation, "_CHECK_SECONDS", -1)
        monkeypatch.setattr(Loop, "_has_ended", lambda *args: [write(args[2]), has_ended(*args)][1])
    expected = without_loop_replay()(long_logits)(model, **settings)
    negate_factors(model)
    assert torch.equal(long_logits(model, **settings), expected) and not torch.equal(expected, before)


def test_a_forward_under_trls_head_is_still_called(tmp_path):
    model, calls = tg.from_pretrained(family_file(tmp_path, "llama")), []
    stock = model.forward
    model.forward = functools.wraps(stock)(lambda **inputs: calls.append(1) or stock(**inputs))
    add_fused_lm_head(model)
    long_logits(model)
    assert len(calls) == 60


def test_a_replay_draws_the_dropout_of_eager_calls(tmp_path, updates):
    model, found = tuned(tg.from_pretrained(family_file(tmp_path, "llama")), lora_dropout=0.5).train(), []
    settings = {"max_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    for context in (without_loop_replay, contextlib.nullcontext):
        torch.manual_seed(0)
        updates.clear()
        with context():
            found.append((torch.stack(model.generate(IDS, **settings).logits), len(updates)))
    assert torch.equal(found[0][0], found[1][0]) and found[1][1] < found[0][1] / 3


@pytest.mark.parametrize(("family", "name"), [("qwen3_moe", "gate"), ("deepseek_v3", "gate"), ("gpt_oss", "router")])
def test_a_router_has_pefts_values_and_gradients(tmp_path, updates, family, name):
    model = tuned(
        tg.from_pretrained(family_file(tmp_path, family), dtype="float32"),
        target_modules=[],
        target_parameters=[f"{name}.weight"],
    )
    expected = output(model, IDS), *gradients(model)
    assert updates and torch.equal(*expected[:2])
    for path, module in model.named_modules():
        if path.endswith(f"{name}.base_layer"):
            module.register_forward_hook(lambda *args: None)
    torch.testing.assert_close((output(model, IDS), *gradients(model)), expected, rtol=1e-4, atol=1e-5)


def test_transforms_take_pefts_way(tmp_path, updates):
    mlp = tuned(tg.from_pretrained(family_file(tmp_path, "llama"))).get_base_model().model.layers[0].mlp
    x = torch.randn(3, mlp.hidden_size, requires_grad=True)
    found = torch.func.grad(lambda x: mlp(x).sum())(x)
    assert not updates and relative_error(found, torch.autograd.grad(mlp(x).sum(), x)[0]) < 0.02 and updates


def test_dropout_and_second_derivatives_are_pefts(tmp_path, updates):
    model = tuned(tg.from_pretrained(family_file(tmp_path, "llama")), lora_dropout=0.3, lora_alpha=6).train()
    mlp, found = model.get_base_model().model.layers[0].mlp, []
    inputs = torch.randn(5, mlp.hidden_size, requires_grad=True), *(w for w in mlp.parameters() if w.requires_grad)
    for _ in range(2):
        torch.manual_seed(0)
        loss = (out := mlp(inputs[0])).square().sum()
        first, again = (torch.autograd.grad(loss, inputs, None, True, is_twice) for is_twice in (False, True))
        found.append((out, *first, *torch.autograd.grad(sum(each.square().sum() for each in again), inputs)))
        assert bool(updates) == (len(found) == 1)
        updates.clear()
        mlp.up_proj.register_forward_hook(lambda *args: None)
    assert max(map(relative_error, *found)) < 0.02
