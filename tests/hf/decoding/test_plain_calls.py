"""A hand-written loop over `forward` is replayed, and nobody can tell but by its speed."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from helpers.families import family_file, require_transformers
from helpers.generating import DEVICE, cache_of, each_decoder, load
from helpers.models import random_ids, tiny_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama import modeling_llama

from torch_gguf.hf.decoding.generation import without_loop_replay
from torch_gguf.hf.decoding.step import Step

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU replays plain calls")

IDS = random_ids(2, 14)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("model"))


@pytest.fixture
def model(path):
    return load(path, "fast")


@torch.no_grad()
def loop(model, ids=IDS, mask=None, before_step=lambda position, cache: None, **options):
    """Each step's logits, which must keep their values while the loop goes on."""
    logits, cache = [], {}
    for start, end in [(0, 4), *((end - 1, end) for end in range(5, ids.shape[1] + 1))]:
        before_step(start, next(iter(cache.values()), None))
        given = {} if mask is None else {"attention_mask": mask[:, :end]}
        output = model(ids[:, start:end], use_cache=True, **cache, **given, **options)
        logits.append(output.logits)
        cache = cache_of(output)
    return torch.cat(logits, 1)


def eager_loop(*arguments, **options):
    with without_loop_replay():
        return loop(*arguments, **options)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


# Their attention is not fused or not plain, or in Llama 4 the base model cannot be told from the whole.
NOT_REPLAYED = {"inkling2", "inkling2_loop", "deepseek_v32", "deepseek_v4", "glm_dsa", "glm5_next", "qwen4_exp"}
NOT_REPLAYED |= {"llama4", "minimax_m3"}


@pytest.mark.parametrize("family", each_decoder("gpt_oss", "gpt_neox", "granite_hybrid", "deepseek_v3", "bloom"))
def test_a_loop_is_replayed_to_the_same_bits(tmp_path, monkeypatch, family):
    if family == "gemma3n":
        require_transformers("5.27")
    model, replays, replay = load(family_file(tmp_path, family), "fast"), [], Step.replay
    monkeypatch.setattr(Step, "replay", lambda *arguments: replays.append(1) or replay(*arguments))
    ids = IDS % model.config.get_text_config().vocab_size
    padded = torch.tensor([[1] * 14, [0] * 2 + [1] * 12])
    for mask in (None, None if "mamba" in family else padded):  # Mamba takes no mask of earlier tokens.
        assert_same_bits(loop(model, ids, mask), eager_loop(model, ids, mask))
    assert (len(replays) >= 10) == (family not in NOT_REPLAYED)
    options = {"attention_mask": padded, "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    expected = without_loop_replay()(model.generate)(ids, disable_compile=True, **options).logits
    assert_same_bits(model.generate(ids, disable_compile=True, **options).logits, expected)


def test_a_recording_serves_later_loops_but_not_short_ones(model, monkeypatch):
    recorded, record = [], Step.record
    monkeypatch.setattr(Step, "record", lambda *arguments: recorded.append(1) or record(*arguments))
    loop(model, IDS[:, :7])
    assert not recorded
    assert_same_bits(loop(model), loop(model))
    assert len(recorded) == 1


@pytest.mark.parametrize("has_adapter", [False, True])
def test_disable_compile_gives_the_bits_of_eager_calls(model, eager_calls, has_adapter):
    """TRL's trainers pass it for every rollout."""
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    mask = torch.tensor([[1] * 14, [0] * 2 + [1] * 12])
    options = {"max_new_tokens": 24, "disable_compile": True, "output_logits": True, "return_dict_in_generate": True}
    with without_loop_replay():
        expected, in_eager = model.generate(IDS, attention_mask=mask, **options), len(eager_calls)
    assert_same_bits(model.generate(IDS, attention_mask=mask, **options).logits, expected.logits)
    assert len(eager_calls) - in_eager < in_eager / 2


def test_guidance_and_its_own_calls_are_replayed(model, eager_calls):
    options = {"max_new_tokens": 40, "min_new_tokens": 40, "guidance_scale": 2.0, "disable_compile": True}
    expected, in_eager = without_loop_replay()(model.generate)(IDS, **options), len(eager_calls)
    assert torch.equal(model.generate(IDS, **options), expected)
    assert len(eager_calls) - in_eager < in_eager / 2


def test_a_loop_inside_a_processor_is_replayed(model, path, monkeypatch):
    other, replays, replay, found = load(path, "fast"), [], Step.replay, []

    def processor(ids, scores):
        replays.clear()
        found.append((loop(other), len(replays)))
        return scores

    monkeypatch.setattr(Step, "replay", lambda *arguments: replays.append(1) or replay(*arguments))
    model.generate(IDS, max_new_tokens=3, logits_processor=[processor])
    for logits, count in found:
        assert_same_bits(logits, eager_loop(other))
        assert count >= 5


class Counting(TorchDispatchMode):
    matmuls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.matmuls += "linear" in str(func)
        return func(*args, **(kwargs or {}))


def test_a_mode_sees_every_step_with_disable_compile(model):
    def matmuls():
        with Counting() as counter:
            model.generate(IDS, max_new_tokens=12, disable_compile=True)
        return counter.matmuls

    assert matmuls() == without_loop_replay()(matmuls)() > 12


CHANGES = {
    "hook": lambda model, cache, patch: model.model.layers[0].register_forward_hook(lambda *args: args[2] * 1.5),
    "patch": lambda model, cache, patch: patch.setattr(modeling_llama, "rotate_half", torch.neg),
    "weight": lambda model, cache, patch: model.model.norm.weight.mul_(2),
    "crop": lambda model, cache, patch: cache.crop(-3),
    "reorder": lambda model, cache, patch: cache.reorder_cache(torch.tensor([1, 0])),
    "keys": lambda model, cache, patch: cache.layers[0].keys.mul_(2),
    "other_call": lambda model, cache, patch: model(IDS[:, :3], past_key_values=cache),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_takes_effect_at_the_next_step(path, monkeypatch, change):
    def changed(run):
        model = load(path, "fast")
        with monkeypatch.context() as patch:
            return run(model, before_step=lambda position, cache: position == 10 and change(model, cache, patch))

    expected = changed(eager_loop)
    assert not torch.equal(expected, eager_loop(load(path, "fast")))
    assert_same_bits(changed(loop), expected)


def test_other_kinds_of_calls_run_as_they_are(model):
    def at_the_end(run, call):
        results = []
        run(model, before_step=lambda position, cache: position == 13 and results.append(call(past_key_values=cache)))
        return results[0]

    def counted(**cache):
        with Counting() as counter:
            model(IDS[:, :1], **cache)
        assert counter.matmuls > 1
        return torch.tensor(counter.matmuls)

    for call in (
        counted,
        lambda **cache: model.model(IDS[:, :1], return_dict=False, **cache)[0],
        lambda **cache: model(IDS[:, :1], output_hidden_states=True, **cache).hidden_states,
        lambda **cache: model(IDS[:, :1], attention_mask=torch.ones_like(IDS[:, :5]), **cache).logits,
    ):
        assert_same_bits(at_the_end(loop, call), at_the_end(eager_loop, call))


def test_neither_the_model_nor_the_cache_keeps_the_other_alive(path):
    model, held = load(path, "fast"), []
    loop(model, before_step=lambda position, cache: position == 13 and held.append(cache))
    memory = weakref.ref(held.pop().layers[0].buffers[0].memory.untyped_storage())
    assert memory() is None
    loop(model, before_step=lambda position, cache: position == 13 and held.append(cache))
    base = weakref.ref(model.model)
    del model
    gc.collect()
    assert base() is None and held[0].get_seq_length() == 14


def test_threads_run_more_loops_than_are_followed(model):
    texts = [IDS.roll(shift, 1) for shift in range(6)]
    with ThreadPoolExecutor(6) as pool:
        for ids, logits in zip(texts, pool.map(lambda ids: loop(model, ids), texts), strict=True):
            assert_same_bits(logits, eager_loop(model, ids))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_replays_its_own_weights(model, eager_calls, copied):
    expected, twin = loop(model), copied(model)
    model.model.norm.weight.data.zero_()
    eager_calls.clear()
    assert_same_bits(loop(twin), expected)
    assert eager_calls.count(twin.model.layers[0].mlp.down_proj) == 5
