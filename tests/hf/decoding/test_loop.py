"""Our decoding loop against transformers' own, which an `exact` model keeps until it is compiled."""

import itertools
import weakref

import pytest
import torch
import transformers as hf
from helpers.families import family_file, require_transformers
from helpers.generating import COMPRESSED, DEVICE, each_decoder, load
from helpers.models import random_ids
from torch.utils._python_dispatch import TorchDispatchMode

import torch_gguf as tg
from torch_gguf.backends import extension
from torch_gguf.hf.decoding import sampler
from torch_gguf.hf.decoding.recorder import Recorder
from torch_gguf.hf.fused.kv_cache import find_cache

pytestmark = pytest.mark.filterwarnings("error:this generation is not compiled")

SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.05}
IDS, MASK = random_ids(2, 6).to(DEVICE), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]], device=DEVICE)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return family_file(tmp_path_factory.mktemp("model"), "llama", initializer_range=0.1)


@pytest.fixture(scope="module")
def models(path):
    return tg.compile(load(path)), load(path)


def generate(model, tokens=12, seed=0, **options):
    torch.manual_seed(seed)
    return model.generate(IDS, attention_mask=MASK, max_new_tokens=tokens, **options)


class Streamer(list):
    put = list.append

    def end(self):
        self.append(torch.tensor(-1))


def stop_the_first_row(ids, scores):
    return torch.tensor([ids.shape[1] == 9, False], device=ids.device)


OPTIONS = {
    "plain": lambda plain: {},
    "penalty": lambda plain: {"repetition_penalty": 1.3},
    "one row ends": lambda plain: {"eos_token_id": int(plain[0, 8]), "pad_token_id": 2},
    "both rows end": lambda plain: {"eos_token_id": [int(plain[0, 8]), int(plain[1, 11])]},
    "least new tokens": lambda plain: {"eos_token_id": plain[:, 7:9].flatten().tolist(), "min_new_tokens": 2},
    "least length": lambda plain: {"eos_token_id": plain[:, 7:9].flatten().tolist(), "min_length": 8},
    "suppressed": lambda plain: {"suppress_tokens": plain[0, 6:9].tolist(), "repetition_penalty": 1.2},
    "in Python": lambda plain: {"no_repeat_ngram_size": 1, "logits_processor": [lambda ids, s: s.roll(len(ids[0]), 1)]},
    "criterion": lambda plain: {"stopping_criteria": hf.StoppingCriteriaList([stop_the_first_row]), "eos_token_id": 1},
    "criterion, no end": lambda plain: {"stopping_criteria": hf.StoppingCriteriaList([stop_the_first_row])},
    "guidance": lambda plain: {"guidance_scale": 2.0, "negative_prompt_ids": plain[:, 3:8]},
    "one token to draw": lambda plain: SAMPLED | {"top_k": 1},
}


@pytest.mark.parametrize("graphs", [False, True], ids=["tape", "graph"])
@pytest.mark.parametrize("name", OPTIONS)
def test_tokens_and_stream_are_transformers_own(request, path, models, name, graphs):
    graphs and request.getfixturevalue("simulated_graphs")
    ours, stock = tg.compile(load(path)), models[1]
    options, streams = OPTIONS[name](generate(stock)), (Streamer(), Streamer())
    expected = generate(stock, streamer=streams[0], **options)
    assert torch.equal(generate(ours, **options), expected)
    assert torch.equal(generate(ours, streamer=streams[1], **options), expected)
    assert [each.tolist() for each in streams[0]] == [each.tolist() for each in streams[1]]


@pytest.mark.parametrize("graphs", [False, True], ids=["tape", "graph"])
def test_an_encoder_decoders_tokens_and_scores_are_transformers_own(request, tmp_path, graphs):
    graphs and request.getfixturevalue("simulated_graphs")
    stock = load(path := family_file(tmp_path, "t5"))
    ours, options = tg.compile(load(path)), {"repetition_penalty": 3.0}
    plain = generate(stock, **options)
    prefix = {"decoder_input_ids": IDS[:, :3], "decoder_attention_mask": MASK[:, :3]}
    for others in ({}, prefix, {"eos_token_id": int(plain[0, 4])}):
        assert torch.equal(generate(ours, **options, **others), generate(stock, **options, **others))
    found, expected = (generate(each, return_dict_in_generate=True, output_scores=True) for each in (ours, stock))
    assert type(found) is type(expected) and found.keys() == expected.keys()
    torch.testing.assert_close(found.scores, expected.scores, rtol=1e-3, atol=1e-3)


def test_scores_and_logits_are_transformers_own(models):
    options = SAMPLED | {"top_k": 1, "return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    found, expected = (generate(model, **options) for model in models)
    assert type(found) is type(expected) and found.keys() == expected.keys()
    torch.testing.assert_close((found.scores, found.logits), (expected.scores, expected.logits), rtol=1e-3, atol=1e-3)


def test_a_seed_repeats_on_every_path(models):
    expected = generate(models[0], **SAMPLED)
    for options in ({}, {"disable_compile": True}, {"logits_processor": [lambda ids, scores: scores]}):
        assert torch.equal(generate(models[0], **SAMPLED, **options), expected)
    assert torch.equal(generate(models[0], **SAMPLED, return_dict_in_generate=True, output_scores=True)[0], expected)
    assert not torch.equal(generate(models[0], seed=1, **SAMPLED), expected)


def test_draws_are_fresh_while_the_buffers_grow(models, monkeypatch):
    monkeypatch.setattr(sampler, "_GROWTH", 5)
    monkeypatch.setattr(sampler, "_DRAWN_AT_ONCE", 4)
    options = {"do_sample": True, "temperature": 1e6, "top_k": 0}  # The draws alone then choose the tokens.
    tokens = generate(models[0], 40, **options)[:, 6:]
    assert len(set(tokens.flatten().tolist())) > 60 and tokens.min() >= 0
    assert torch.equal(generate(models[0], 40, repetition_penalty=2.0), generate(models[1], 40, repetition_penalty=2.0))


def test_only_processors_in_transformers_order_become_rules():
    known = [hf.RepetitionPenaltyLogitsProcessor(1.1), hf.TemperatureLogitsWarper(0.5), hf.TopKLogitsWarper(3)]
    assert sampler.split_processors(known) == ([], {"penalty": 1.1, "temperature": 0.5, "top_k": 3})
    assert sampler.split_processors(known[::-1]) == (known[:0:-1], {"penalty": 1.1})
    for last in (
        hf.TopPLogitsWarper(0.5, min_tokens_to_keep=2),
        hf.TopKLogitsWarper(2, -1.0),
        hf.TypicalLogitsWarper(),
    ):
        assert sampler.split_processors([*known, last]) == ([*known, last], {})


def test_a_callback_may_adjust_a_processor(models):
    results = []
    for model in models:
        penalty = hf.RepetitionPenaltyLogitsProcessor(1.0)

        def turn_down(ids, scores, penalty=penalty):
            penalty.penalty = 0.1 if ids.shape[1] > 9 else 1.0
            return torch.zeros(2, dtype=torch.bool, device=ids.device)

        results.append(generate(model, logits_processor=[penalty], stopping_criteria=[turn_down]))
    assert torch.equal(*results) and not torch.equal(results[0], generate(models[1]))


@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_nan_is_an_error_and_no_token(path, options):
    model = load(path, "fast")
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        generate(model, **options)


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU's step is a graph")
@pytest.mark.parametrize(
    "family", each_decoder("gpt_oss", "nemotron_h_moe", "deepseek_v2", "glm5_next", "inkling2_loop")
)
def test_a_token_of_a_default_model_is_one_call_and_none_of_torch(tmp_path, monkeypatch, family):
    if family == "gemma3n":
        require_transformers("5.27")
    if family in ("phi3", "minicpm3"):
        pytest.skip("its class looks at the text's length for each token")
    model, calls = load(family_file(tmp_path, family), "fast"), []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append("torch")
            return func(*args, **(kwargs or {}))

    generate(model, **SAMPLED)
    replay = extension.kernels.replay
    monkeypatch.setattr(extension.kernels, "replay", lambda kept: calls.append("replay") or replay(kept))
    growing = family in COMPRESSED  # Their first step brings the cache's states to their fixed size.
    with Counting():
        generate(model, 30, **SAMPLED)
    assert max(len(list(run)) for name, run in itertools.groupby(calls) if name == "replay") == 28 - growing


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU's step is a graph")
def test_a_step_of_t5_attends_on_our_kernels(tmp_path):
    model, calls = load(family_file(tmp_path, "t5"), "fast"), []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(str(func))
            return func(*args, **(kwargs or {}))

    def torch_attentions(tokens):
        calls.clear()
        with Counting():
            generate(model, tokens, **SAMPLED)
        return sum("attention" in name for name in calls)

    generate(model, **SAMPLED)
    assert torch_attentions(30) == torch_attentions(1) > 0  # Only the prompts are left to torch.
    assert not any("sort" in name or "multinomial" in name for name in calls)


def test_a_recording_does_not_keep_the_steps_temporaries():
    x, recorder = torch.ones(4, device=DEVICE), Recorder(torch.device(DEVICE), [], same_bits=False)
    with recorder.recording():
        doubled = x * 2
        memory, view = weakref.ref(doubled.untyped_storage()), doubled[2:]
        del doubled
        result = view + 1  # The view alone keeps the memory known as a temporary.
        del view
    assert memory() is None and len(recorder.temporaries) == 2 and result.tolist() == [3, 3]


@pytest.mark.parametrize("name", ["static", "hybrid"])
@pytest.mark.parametrize("place", ["keyword", "config", "model"])
def test_asking_for_a_static_cache_does_not_cost_the_replay(path, models, eager_calls, name, place):
    model, options = tg.compile(load(path)), {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    expected = models[1].generate(IDS, attention_mask=MASK, cache_implementation=name, **options)
    config = hf.GenerationConfig(cache_implementation=name, **options)
    model.generation_config.cache_implementation = name if place == "model" else None
    given = {"keyword": options | {"cache_implementation": name}, "config": {"generation_config": config}}
    eager_calls.clear()
    assert torch.equal(model.generate(IDS, attention_mask=MASK, **given.get(place, options)), expected)
    assert eager_calls.count(model.lm_head) <= 4 and config.cache_implementation == name


@pytest.mark.parametrize("way", ["result", "hook on the model", "hook on a layer"])
def test_a_static_cache_that_the_caller_can_see_is_one(path, way):
    model, seen = tg.compile(load(path)), []
    if way != "result":
        hooked = model.model.layers[0] if "layer" in way else model
        hooked.register_forward_pre_hook(lambda *call: seen.append(find_cache(call[2])), with_kwargs=True)
    with pytest.warns(UserWarning, match="default cache"):
        out = model.generate(
            IDS, max_new_tokens=3, cache_implementation="static", return_dict_in_generate=way == "result"
        )
    assert {type(cache) for cache in seen or [find_cache(out)]} == {hf.StaticCache}
