"""Each answer is what transformers gives for its prompt alone, whatever else the engine does."""

import functools
from dataclasses import replace

import pytest
import torch
from helpers.engines import answer, engine_for, request, some_ids, stock_ids
from helpers.families import family_file
from helpers.generating import each_decoder, load
from helpers.models import tiny_file

from torch_gguf.chat.prefix_cache import PrefixCache
from torch_gguf.errors import NotFiniteError
from torch_gguf.hf.decoding.batch import Batch
from torch_gguf.hf.decoding.drafting import Drafter, Drafting
from torch_gguf.hf.loading.drafts import runner_with_drafts

# A hybrid has both keys and states, so the other kinds add little.
DECODERS = [
    each
    if each.marks or each.values[0] in ("gemma3", "qwen3_5")
    else pytest.param(*each.values, marks=pytest.mark.slow)
    for each in each_decoder()
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    file = functools.cache(lambda family: family_file(tmp_path_factory.mktemp("model"), family))
    return functools.lru_cache(8)(lambda family, precision="exact": load(file(family), precision))


def run_staggered(engine, requests):
    """One more joins at every second step."""
    jobs, pieces = [], [[] for _ in requests]
    for each, own in zip(requests, pieces, strict=True):
        jobs.append(engine.prepare(each, own.append))
        engine.submit(jobs[-1])
        engine.step()
        engine.step()
    while not engine.is_idle:
        engine.step()
    return jobs, pieces


@pytest.mark.parametrize("family", DECODERS)
def test_answers_join_and_leave_a_batch(models, family):
    model, sizes = models(family), [(5, 9), (21, 4), (2, 7)]
    jobs, _ = run_staggered(engine_for(model, parallel=3), [request(some_ids(length), n) for length, n in sizes])
    assert [job.error for job in jobs] == [None] * 3
    assert [job.ids for job in jobs] == [stock_ids(model, some_ids(length), n) for length, n in sizes]


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU kernels promise the same bits")
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_batch_shares_steps_and_changes_no_bit(models, family, monkeypatch):
    engine, widths, step = engine_for(models(family, "fast"), parallel=3), [], Batch.step
    requests = [request(some_ids(n), 8, temperature=1.5, seed=n, top_logprobs=2) for n in (30, 3, 11, 7)]
    alone = [run_staggered(engine, [each])[1][0] for each in requests]
    monkeypatch.setattr(Batch, "step", lambda batch, ids: widths.append(len(ids)) or step(batch, ids))
    assert run_staggered(engine, requests)[1] == alone
    assert max(widths) == 3 and sum(widths) == 4 * 7


@pytest.mark.parametrize("family", DECODERS)
def test_a_known_prefix_is_not_read_again(models, family):
    engine, first = engine_for(model := models(family), prefixes=PrefixCache(1 << 30)), some_ids(24)
    longer = answer(engine, first, 4, turn_ends=[20]).ids + some_ids(3)
    for ids, least in [(longer, 27), (first[:21] + some_ids(3), 20), (some_ids(6), 0)]:
        job = answer(engine, ids, 3)
        assert job.ids == stock_ids(model, ids, 3) and least <= job.cached <= least + 1


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_the_same_prompt_gets_the_same_bits_again(models, family):
    engine = engine_for(models(family, "fast"), prefixes=PrefixCache(1 << 30))
    runs = [run_staggered(engine, [request(some_ids(50), 3, top_logprobs=2)]) for _ in range(2)]
    assert runs[0][1] == runs[1][1] and runs[1][0][0].cached == 50


def test_a_recurrent_model_saves_a_state_where_two_prompts_part(models):
    engine = engine_for(model := models("qwen3_5"), prefixes=PrefixCache(1 << 30))
    jobs = [answer(engine, [*some_ids(15), own, own], 2) for own in (4, 5, 6)]
    assert [job.cached for job in jobs] == [0, 0, 15] and jobs[2].ids == stock_ids(model, jobs[2].ids[:17], 2)


def test_the_prefix_cache_keeps_its_bound_and_the_latest(models):
    engine = engine_for(models("llama"), replays=False, prefixes=(prefixes := PrefixCache(1 << 30)))
    answer(engine, some_ids(20), 1)
    prefixes.most_bytes = prefixes.size * 5 // 2
    cached = [answer(engine, some_ids(20, seed), 1).cached for seed in (1, 0, 2, 0, 1)]
    assert cached == [0, 20, 0, 20, 0] and prefixes.size <= prefixes.most_bytes
    assert answer(engine, some_ids(90), 1).ids and answer(engine, some_ids(20, 1), 1).cached == 20


class Knowing(Drafter):
    """Knows the answer, but for every fifth token."""

    def __init__(self, ids):
        self.ids = [token + (index % 5 == 0) for index, token in enumerate(ids)]

    def forecast(self, ids):
        return len(ids), 0.95, None

    def draft(self, ids, count, batch):
        return self.ids[len(ids) : len(ids) + count]


@pytest.mark.parametrize("family", DECODERS)
def test_refused_drafts_leave_no_trace(models, family):
    model, prompt = models(family), some_ids(13)
    if engine_for(model).runner.needs_single_tokens:
        with pytest.raises(ValueError, match="cannot check a draft"):
            runner_with_drafts(model, "", "ngram", "exact", replays=True)
        return
    expected = stock_ids(model, prompt, 20)
    engine = engine_for(model, prefixes=PrefixCache(1 << 30), drafting=lambda: Drafting(Knowing(expected), 3))
    job = answer(engine, prompt, 16)
    assert job.ids == expected[:-4] and 0 < job.accepted < job.drafted
    assert (job := answer(engine, job.ids, 4)).ids == expected and job.cached == 28


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU kernels promise the same bits")
@pytest.mark.parametrize(
    "family", [*(pytest.param(each, marks=pytest.mark.slow) for each in ("llama", "qwen3_moe")), "gemma3", "qwen3_5"]
)
def test_drafts_change_no_bit(models, family):
    model, asked = models(family, "fast"), request(some_ids(13), 30, top_logprobs=2)
    (job,), expected = run_staggered(engine_for(model), [asked])
    (job,), pieces = run_staggered(engine_for(model, drafting=lambda: Drafting(Knowing(job.ids))), [asked])
    assert pieces == expected and job.accepted


def test_a_drafting_answer_can_be_joined(models):
    model, prompts = models("qwen3_5"), [some_ids(13), some_ids(4)]
    expected = [stock_ids(model, prompts[0], 24), stock_ids(model, prompts[1], 3)]
    engine = engine_for(model, parallel=2, drafting=lambda: Drafting(Knowing(expected[0]), 3))
    assert [job.ids for job in run_staggered(engine, [request(prompts[0], 24), request(prompts[1], 3)])[0]] == expected


def test_a_text_is_read_again_where_longrope_switches(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 16}
    settings = {"rope_parameters": {"rope_type": "longrope", **factors}, "original_max_position_embeddings": 16}
    model = load(tiny_file(tmp_path, "Phi3", head_dim=16, pad_token_id=0, eos_token_id=0, **settings))
    engine = engine_for(model, prefixes=PrefixCache(1 << 30))
    for ids in some_ids(20)[:12], some_ids(20), some_ids(20)[:9]:
        job = answer(engine, ids, 7)
        uncached = [
            int(model(torch.tensor([job.ids[:n]]).to(model.device)).logits[0, -1].argmax())
            for n in range(len(ids), len(job.ids))
        ]
        assert job.ids[len(ids) :] == uncached


def test_a_model_with_an_encoder_answers(models):
    assert answer(engine_for(models("t5")), some_ids(9)).ids == stock_ids(models("t5"), some_ids(9))


def test_a_cancelled_or_failing_answer_leaves_the_others_alone(models):
    class Broken:
        def applied(self, logits):
            return logits * torch.nan

    engine, ids = engine_for(model := models("llama"), parallel=2), some_ids(6)
    requests = [request(ids, 500), request(ids), replace(request(ids), constraint=Broken()), request(ids, 500)]
    running, sound, broken, waiting = jobs = [engine.prepare(each, len) for each in requests]
    for job in jobs:
        engine.submit(job)
    engine.step()
    running.cancel(), waiting.cancel()
    while not engine.is_idle:
        engine.step()
    assert (running.generated, waiting.generated) == (2, 0) and isinstance(broken.error, NotFiniteError)
    assert sound.ids == stock_ids(model, ids)


def test_the_penalties_are_openais(models):
    model, ids, bias = models("llama"), some_ids(5), {7: 6.0, 8: 5.5}
    job = answer(engine_for(model), ids, 12, logit_bias=bias, frequency_penalty=0.7, presence_penalty=1.1)
    logits = model(torch.tensor([job.ids], device=model.device)).logits[0, 4:-1].detach().cpu()
    for index, scores in enumerate(logits):
        counts = torch.bincount(torch.tensor(job.ids[5 : 5 + index], dtype=torch.int64), minlength=len(scores))
        scores[list(bias)] += torch.tensor(list(bias.values()))
        assert job.ids[5 + index] == (scores - 0.7 * counts - 1.1 * (counts > 0)).argmax()
    assert 2 < len(set(job.ids[5:])) < 12


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_batches_and_drafts_run_as_cuda_graphs(models, family, simulated_graphs):
    model, prompts = models(family, "fast"), [some_ids(13), some_ids(4)]
    expected = [answer(engine_for(model, replays=False), ids, n).ids for ids, n in zip(prompts, (30, 5), strict=True)]
    engine = engine_for(model, parallel=2, drafting=lambda: Drafting(Knowing(expected[0]), 3))
    jobs = run_staggered(engine, [request(prompts[0], 30), request(prompts[1], 5)])[0]
    assert [job.ids for job in jobs] == expected and jobs[0].accepted and len(simulated_graphs) >= 2
