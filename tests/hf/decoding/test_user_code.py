"""A patch, a hook or a wrapper acts in a default model as it does in the dense one, and costs only its own layer."""

import functools
import gc
import itertools
import types
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers.families import family_file
from helpers.generating import DEVICE, cache_of, generate, load
from helpers.models import random_ids
from helpers.support import relative_error
from transformers.activations import SiLUActivation
from transformers.cache_utils import DynamicLayer
from transformers.models.llama import modeling_llama as llama

import torch_gguf as tg
from torch_gguf.hf.decoding.survey import Survey
from torch_gguf.hf.fused.stock import Code

pytestmark = pytest.mark.filterwarnings("error:this generation is not compiled")

PROMPT, TOKENS = random_ids(1, 7), 12
FOLLOWED = random_ids(1, 7 + TOKENS + 1)[0].tolist()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return family_file(tmp_path_factory.mktemp("model"), "llama", initializer_range=0.1)


def logits_of(model, at_length=None, change=None, **options):
    """Along the same tokens for every model. `change` is called once the text has this length."""

    def follow(row, so_far):
        if len(so_far) == at_length:
            change(model)
        return [FOLLOWED[len(so_far)] % model.config.vocab_size]

    return torch.stack(generate(model, PROMPT, TOKENS, prefix_allowed_tokens_fn=follow, **options).logits)


def assert_like_dense(found, expected, unchanged):
    error, effect = (relative_error(each[-3:], expected[-3:]) for each in (found, unchanged))
    assert error < 0.05 and effect > 3 * error, (error, effect)


def scaled(function, factor=-1.0):
    return functools.wraps(function)(lambda *args, **kwargs: factor * function(*args, **kwargs))


PATCHES = {
    "mlp": (llama.LlamaMLP, "forward", scaled),
    "norm": (llama.LlamaRMSNorm, "forward", scaled),
    "layer": (llama.LlamaDecoderLayer, "forward", lambda stock: lambda *a, **k: stock(*a, **k).roll(1, -1)),
    "activation": (SiLUActivation, "forward", scaled),
    "torch's activation": (F, "silu", scaled),
    "torch's attention": (F, "scaled_dot_product_attention", scaled),
    "helper": (llama, "rotate_half", scaled),
    "every call": (torch.nn.Module, "__call__", lambda stock: lambda self, *a, **k: _negated_norm(stock, self, a, k)),
    "cache": (DynamicLayer, "update", lambda stock: lambda self, keys, values, *a, **k: stock(self, keys, -values)),
}


def _negated_norm(stock, module, args, kwargs):
    return -stock(module, *args, **kwargs) if "Norm" in type(module).__name__ else stock(module, *args, **kwargs)


@pytest.mark.parametrize("when", ["before loading", "after a call", "between tokens"])
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_takes_effect(path, name, when):
    owner, attribute, wrap = PATCHES[name]
    results, unchanged = [], logits_of(load(path, dequantize=True))
    for options in ({}, {"dequantize": True}):
        with pytest.MonkeyPatch.context() as patching:

            def patch(model=None, patching=patching):
                patching.setattr(owner, attribute, wrap(getattr(owner, attribute)))

            when == "before loading" and patch()
            model = load(path, "fast", **options)
            when == "after a call" and (logits_of(model), patch())
            results.append(logits_of(model, 12 if when == "between tokens" else None, patch))
    assert_like_dense(*results, unchanged)


def test_a_patch_that_is_neutral_at_first_is_not_taken_for_stock(path, monkeypatch):
    stock = llama.LlamaMLP.forward
    patch = functools.wraps(stock)(lambda self, x: stock(self, x) * getattr(self, "strength", 1))
    monkeypatch.setattr(llama.LlamaMLP, "forward", patch)
    mlp = load(path, "fast").model.layers[0].mlp
    mlp.strength = 0
    assert not mlp(torch.ones(1, 2, mlp.hidden_size, device=DEVICE)).any()


class Steered(torch.nn.Module):
    """Has its state in Python, and steers from its fifth call on."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.state = layer, types.SimpleNamespace(seen=[])

    def forward(self, x, *args, **options):
        self.state.seen.append(x)
        return self.layer(x, *args, **options) + 3.0 * (len(self.state.seen) > 4)


def overwrite_input(module, inputs):
    inputs[0].mul_(-2)


def hook_output(module):
    module.register_forward_hook(lambda module, inputs, output: -2 * output)


def replace_forward(module):
    module.forward = scaled(module.forward, -2)


CHANGES = {
    "wrapper": lambda model: model.model.layers.__setitem__(0, Steered(model.model.layers[0])),
    "hook on a layer": lambda model: hook_output(model.model.layers[1]),
    "hook on a projection": lambda model: hook_output(model.model.layers[0].self_attn.v_proj),
    "hook on an activation": lambda model: hook_output(model.model.layers[0].mlp.act_fn),
    "hook on the embedding": lambda model: hook_output(model.model.embed_tokens),
    "hook on the head": lambda model: hook_output(model.lm_head),
    "hook that works in place": lambda model: model.model.layers[1].input_layernorm.register_forward_pre_hook(
        overwrite_input
    ),
    "forward of an instance": lambda model: replace_forward(model.model.layers[0].mlp),
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 5.0),
    "data": lambda model: setattr(model.model.norm.weight, "data", -model.model.norm.weight.data),
    "fewer layers": lambda model: setattr(model.config, "num_hidden_layers", 1),
}


@pytest.mark.parametrize("at_length", [7, 10], ids=["after the prompt", "between tokens"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_the_next_token(path, eager_calls, name, at_length):
    model, dense = tg.compile(load(path, "fast")), load(path, dequantize=True)
    unchanged = logits_of(model)
    eager_calls.clear()
    found, expected = (logits_of(each, at_length, CHANGES[name]) for each in (model, dense))
    assert_like_dense(found, expected, unchanged)
    assert max(map(relative_error, found, expected)) < 0.1
    assert sum(eager_calls.count(layer.mlp.down_proj) < 4 for layer in model.model.layers if hasattr(layer, "mlp"))


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5", "qwen3_moe", "gpt_oss", "mamba2", "granite_hybrid"])
@pytest.mark.parametrize("index", [0, -1])
def test_a_hook_sees_what_it_would_in_an_eager_step(tmp_path, family, index):
    model, seen = tg.compile(load(family_file(tmp_path, family))), []

    def look(module, args, options, output):
        cache = next(each for each in (*args, *options.values()) if isinstance(each, transformers.Cache))
        seen.append((args[0], output, [getattr(layer, "keys", None) for layer in cache.layers]))

    model.base_model.layers[index].register_forward_hook(look, with_kwargs=True)
    for disabled in (False, True):
        generate(
            model,
            random_ids(2, 20),
            disable_compile=disabled,
            attention_mask=torch.ones(2, 20, dtype=torch.int64).triu(),
        )
    torch.testing.assert_close(seen[:8], seen[8:], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["streamer", "criterion"])
def test_a_callback_may_change_the_model(path, kind):
    def tokens(**options):
        model, calls = load(path, "fast"), itertools.count()

        def callback(*arguments):
            next(calls) == 5 and CHANGES["data"](model)
            return torch.zeros(1, dtype=torch.bool, device=DEVICE)

        streamer = types.SimpleNamespace(put=callback, end=lambda: None)
        options |= {"streamer": streamer} if kind == "streamer" else {"stopping_criteria": [callback]}
        return model.generate(PROMPT.to(DEVICE), max_new_tokens=9, **options)

    assert torch.equal(tokens(), tokens(disable_compile=True))


def test_a_model_that_changes_at_every_token_runs_eagerly(path):
    def turn_up(ids, scores):
        model.model.layers[0].self_attn.scaling = ids.shape[1] / 10
        return scores

    model = tg.compile(load(path, "fast"))
    with pytest.warns(match="keeps changing"):
        generate(model, PROMPT, 20, logits_processor=[turn_up])


def test_a_hook_on_the_activation_of_experts(tmp_path):
    file, results = family_file(tmp_path, "qwen3_moe", initializer_range=0.1), []
    for model in (load(file, "fast"), dense := load(file, dequantize=True)):
        unchanged = logits_of(dense)
        for layer in model.model.layers:
            hook_output(layer.mlp.experts.act_fn)
        results.append(logits_of(model))
    assert_like_dense(*results, unchanged)


def test_a_global_hook_sees_the_activation(path):
    model, seen = load(path, "fast"), []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        generate(model, PROMPT, 3)
    assert seen.count(model.model.layers[0].mlp.act_fn) == 3


def test_the_hooks_that_transformers_leaves_behind_cost_nothing(path):
    model = load(path, "fast")
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model(PROMPT.to(DEVICE), output_hidden_states=True)
    assert (
        model.model.embed_tokens._forward_hooks and model.model.layers[0]._forward_hooks and not Survey(model).foreign
    )


@pytest.mark.parametrize("disabled", [False, True])
@pytest.mark.parametrize("place", ["", "model", "model.layers.0", "model.norm", "lm_head"])
def test_a_forward_that_is_set_on_any_module_runs_for_each_token(path, place, disabled):
    model, calls = load(path, "fast"), []
    settings = {"max_new_tokens": 8, "disable_compile": disabled}
    expected, part = model.generate(PROMPT.to(DEVICE), **settings), model.get_submodule(place)
    stock = part.forward
    part.forward = functools.wraps(stock)(lambda *args, **kwargs: calls.append(1) or stock(*args, **kwargs))
    assert torch.equal(model.generate(PROMPT.to(DEVICE), **settings), expected) and len(calls) == 8


def test_a_default_model_falls_back_in_silence(path):
    model = load(path, "fast", attn_implementation="eager")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(generate(model, PROMPT, output_attentions=True).attentions) == 8
    with pytest.warns(match="it returns attentions"):
        generate(tg.compile(model), PROMPT, output_attentions=True)


@torch.no_grad()
@pytest.mark.parametrize("change", ["crop", "reorder"])
def test_keys_taken_from_a_cache_keep_their_values(path, change):
    model, ids = load(path, "fast"), random_ids(2, 9).to(DEVICE)
    argument = cache_of(model(ids))
    (cache,) = argument.values()
    before = (taken := cache.layers[0].keys).clone()
    cache.crop(-3) if change == "crop" else cache.reorder_cache(torch.tensor([1, 0]))
    model(ids[:, :3], **argument)
    assert torch.equal(taken, before) and not torch.equal(cache.layers[0].keys[:, :, :9], before)


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU raises instead")
@pytest.mark.parametrize("at_length", [None, 12], ids=["in the prompt", "while decoding"])
def test_values_past_float16_stay_numbers(tmp_path, at_length):
    def enlarge(model):
        model.model.layers[0].self_attn.v_proj.bias.data.fill_(1e6)

    file, results = family_file(tmp_path, "llama", attention_bias=True), []
    for model in (load(file, "fast"), load(file, dequantize=True)):
        at_length or enlarge(model)
        results.append(logits_of(model, at_length, enlarge))
    assert relative_error(*results) < 0.05


def test_recordings_keep_no_weight_alive(path):
    model = load(path, "fast")
    generate(model, PROMPT)
    held = (
        weakref.ref(model.model.layers[1]),
        weakref.ref(model.model.layers[1].input_layernorm.weight.untyped_storage()),
    )
    del model.model.layers[1]
    gc.collect()
    assert [each() for each in held] == [None, None]


def test_a_changed_registry_or_helper_is_seen(monkeypatch):
    code = Code(owner=llama.LlamaAttention, methods=("forward",))
    assert code.is_stock and code.is_unchanged()
    registry = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(registry, "sdpa", scaled(registry["sdpa"]))
    assert not code.is_unchanged() and not Code(owner=llama.LlamaAttention, methods=("forward",)).is_stock
