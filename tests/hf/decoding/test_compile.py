"""Compiled generation must give what eager generation gives."""

import copy
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from helpers.families import family_file, family_model, require_transformers, rope
from helpers.generating import (
    DEVICE,
    GENERATING,
    KINDS,
    LOOPING_EXPERTS,
    WITH_KEYS_AND_STATES,
    assert_matches_eager,
    assert_replays_like_eager,
    assert_same,
    cache_of,
    generate,
    load,
    with_forward,
)
from helpers.models import random_ids, tiny_file
from helpers.support import relative_error
from helpers.tuning import tuned

import torch_gguf as tg
from torch_gguf.hf.decoding.step import Step

pytestmark = pytest.mark.filterwarnings("error:this generation is not compiled")

each_precision = pytest.mark.parametrize("precision", ["exact", "fast"])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("model"), attention_bias=True)


@pytest.fixture(params=["exact", "fast"])
def model(path, request):
    return tg.compile(load(path, request.param))


def test_only_the_prompt_goes_through_the_modules(model, eager_calls):
    generate(model, random_ids(2, 5))
    eager_calls.clear()
    generate(model, random_ids(2, 5))
    assert len(eager_calls) == len(set(eager_calls)) == (15 if model.lm_head.weight.precision == "exact" else 11)


def test_a_recording_serves_every_length_until_the_cache_grows(model, monkeypatch):
    recorded, record = [], Step.record
    monkeypatch.setattr(Step, "record", lambda *arguments: recorded.append(1) or record(*arguments))
    for length in (5, 1, 124, 252, 9, 400):
        assert_matches_eager(model, random_ids(2, length))
    assert len(recorded) == 2


def test_sampling_a_padded_batch_into_a_streamer(model):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    ids, streamer = random_ids(2, 6), Streamer()
    options = {"attention_mask": torch.tensor([[1] * 6, [0, 0, 0, 1, 1, 1]]), "do_sample": True}
    assert_matches_eager(model, ids, **options)
    result = generate(model, ids, streamer=streamer, **options)
    assert torch.equal(torch.stack(streamer[1:-1], 1), result.sequences[:, 6:].cpu())
    assert_matches_eager(model, ids)  # the padding must not linger in the buffers


def test_a_returned_cache_outlives_later_generations(model):
    ids = random_ids(2, 5)
    first = generate(model, ids)
    generate(model, random_ids(2, 30))
    continued = generate(model, first.sequences, **cache_of(first))
    assert torch.equal(continued.sequences, generate(model, ids, 16, disable_compile=True).sequences)


def test_changes_to_the_weights_are_seen(model):
    generate(model, random_ids(2, 5))
    model.model.norm.weight.data.neg_()
    assert_matches_eager(model, random_ids(2, 5))
    first, second = (layer.mlp for layer in model.model.layers)
    first.up_proj, second.up_proj = second.up_proj, first.up_proj
    assert_matches_eager(model, random_ids(2, 5))


def test_a_global_hook_makes_a_generation_eager(model):
    calls = []
    hook = torch.nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module))
    with hook, pytest.warns(match="hook"):
        generate(model, random_ids(2, 5))
    assert calls.count(model.model.norm) == 8
    assert_matches_eager(model, random_ids(2, 5))


def assert_same_hidden_states(model, ids, layers=True):
    results = [generate(model, ids, output_hidden_states=layers, disable_compile=each) for each in (False, True)]
    actual, expected = (result.get("hidden_states") or result.decoder_hidden_states for result in results)
    assert len(actual) == 8
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", KINDS)
def test_hidden_states_are_replayed(tmp_path, monkeypatch, family):
    model, replays, replay = tg.compile(load(family_file(tmp_path, family))), [], Step.replay
    monkeypatch.setattr(Step, "replay", lambda *arguments: replays.append(1) or replay(*arguments))
    assert_same_hidden_states(model, random_ids(2, 5) % model.config.get_text_config().vocab_size)
    assert len(replays) >= 5


def test_a_recording_serves_only_the_same_choice_of_hidden_states(model):
    require_transformers("5.27")
    for layers in (True, 1, [0, -1], [1, 2]):
        assert_same_hidden_states(model, random_ids(2, 5), layers)


def test_hidden_states_of_a_hooked_layer_are_not_replayed(model):
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: output * 2)
    with pytest.warns(match="hidden states"):
        assert_same_hidden_states(model, random_ids(2, 5), True)


def test_inference_mode(model):
    with torch.inference_mode():
        assert_matches_eager(model, random_ids(2, 5))
        first = generate(model, random_ids(2, 5))
    assert_matches_eager(model, random_ids(2, 5))
    assert_same(
        generate(model, first.sequences, **copy.deepcopy(cache_of(first))),
        generate(model, first.sequences, **cache_of(first)),
    )


def test_copies_and_threads_do_not_share_buffers(model, path):
    prompts = [random_ids(2, length) for length in range(3, 9)]
    expected = [generate(model, ids) for ids in prompts]
    with ThreadPoolExecutor(3) as pool:
        for actual, alone in zip(pool.map(lambda ids: generate(model, ids), prompts), expected, strict=True):
            assert_same(actual, alone)
    assert model.state_dict().keys() == load(path).state_dict().keys()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.model.norm.weight.data.neg_()
        assert_matches_eager(twin, prompts[0])


def test_an_adapter_applies_until_it_is_disabled(model):
    peft = pytest.importorskip("peft")
    ids = random_ids(2, 5)
    plain = generate(model, ids)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    tuned = tg.compile(peft.get_peft_model(model, config)).eval()
    assert_matches_eager(tuned, ids)
    assert not torch.equal(generate(tuned, ids).sequences, plain.sequences)
    with tuned.disable_adapter():
        assert_same(generate(tuned, ids), plain)


# An exact model replays torch's own operators, which one family of each kind of layer and cache covers.
EXACT = [
    *KINDS,
    *WITH_KEYS_AND_STATES,
    "gpt2",
    "gpt_oss",
    "deepseek_v3",
    "llama4",
    "gemma3n",
    "gemma4",
    "bloom",
    "lfm2",
]


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        *((family, "fast") for family in GENERATING),
        *(pytest.param(name, "exact", marks=() if name in EXACT else pytest.mark.exhaustive) for name in GENERATING),
    ],
)
def test_each_family(tmp_path, eager_calls, family, precision):
    if family == "gemma3n":
        require_transformers("5.27")  # The oldest reads a value into Python, and so runs eagerly.
    assert_replays_like_eager(tg.compile(load(family_file(tmp_path, family), precision)), eager_calls, precision)


@pytest.mark.parametrize("family", WITH_KEYS_AND_STATES)
@pytest.mark.slow
def test_keys_and_states_while_the_cache_grows_and_afterwards(tmp_path, family):
    model, found = tg.compile(load(family_file(tmp_path, family))), []
    for disabled in (False, True):
        first = generate(model, random_ids(1, 247), 20, disable_compile=disabled)
        ids = torch.cat([first.sequences.cpu(), random_ids(1, 3)], 1)
        found.append([first, generate(model, ids, disable_compile=True, **cache_of(first))])
    for actual, expected in zip(*found, strict=True):
        assert_same(actual, expected)
    assert_matches_eager(model, random_ids(1, 9), tokens=6, num_beams=2)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_layer_whose_keys_are_held_stays_in_line_with_the_others(tmp_path, family):
    model, held = load(family_file(tmp_path, family), "fast"), []

    def hold(module, args, options):
        cache = next(each for each in options.values() if isinstance(each, transformers.Cache))
        if cache.get_seq_length() == 22:
            held.append((cache.layers[0].keys, cache.layers[0].keys.clone()))

    model.register_forward_pre_hook(hold, with_kwargs=True)
    assert_matches_eager(model, random_ids(1, 20), num_beams=2)
    assert len(held) == 2 and all(torch.equal(*pair) for pair in held)


@pytest.mark.parametrize("family", WITH_KEYS_AND_STATES)
def test_a_hook_on_a_layer_with_keys_and_states_runs_eagerly(tmp_path, family):
    model = tg.compile(load(family_file(tmp_path, family)))
    model.get_decoder().layers[-1].register_forward_hook(lambda *_: None)
    with pytest.warns(match="has a hook"):
        assert_matches_eager(model, random_ids(1, 9))


@pytest.mark.slow
@each_precision
def test_each_of_llama_cpps_conversions(reference_data, eager_calls, precision):
    models = (tg.from_pretrained(path) for path in sorted(reference_data.glob("zoo/*/model.gguf")))
    paths = [model.name_or_path for model in models if model.can_generate()]
    assert len(paths) > 50
    for path in paths:
        eager_calls.clear()
        assert_replays_like_eager(tg.compile(load(path, precision)), eager_calls, precision)


@pytest.mark.parametrize("family", KINDS)
def test_beam_search(tmp_path, eager_calls, family):
    model = tg.compile(load(family_file(tmp_path, family), "fast"))
    expected = generate(model, random_ids(1, 5), 16, num_beams=3, disable_compile=True)
    in_eager = len(eager_calls)
    assert_same(generate(model, random_ids(1, 5), 16, num_beams=3), expected)
    assert len(eager_calls) - in_eager < in_eager / 2


@pytest.mark.parametrize(("family", "precision"), [("llama", "fast"), ("gemma3", "fast"), ("qwen3_5", "exact")])
def test_a_conversation_on_one_cache(tmp_path, family, precision):
    """Qwen3.5's gates are torch's in an eager step and ours in a replay, and int8 would magnify their last bits."""
    model, found = tg.compile(load(family_file(tmp_path, family), precision)), []
    for disabled in (False, True):
        result = generate(model, random_ids(1, 7), disable_compile=disabled)
        for length in (3, 3, 225, 600):  # the fourth turn outgrows the memory while it decodes
            ids = torch.cat([result.sequences.cpu(), random_ids(1, length)], 1)
            result = generate(model, ids, disable_compile=disabled, **cache_of(result))
        found.append(result)
    assert_same(*found)


@pytest.mark.parametrize("family", KINDS)
def test_the_call_that_records_gives_the_bits_of_later_ones(tmp_path, family):
    model, ids = load(family_file(tmp_path, family), "fast"), random_ids(2, 5).repeat(1, 2)
    first, later = (
        torch.stack(generate(model, ids, prefill_chunk_size=None if family in ("t5", "mamba") else 3).logits)
        for _ in range(2)
    )
    assert torch.equal(first, later)


def test_a_window_moves_on_while_decoding(tmp_path):
    assert_matches_eager(tg.compile(load(family_file(tmp_path, "gemma3"), "fast")), random_ids(1, 250), tokens=270)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("chunk", [1, 4])
def test_chunked_prefill(tmp_path, family, chunk):
    options = {"prefill_chunk_size": chunk, "attention_mask": torch.tensor([[1] * 21, [0] * 6 + [1] * 15])}
    assert_matches_eager(tg.compile(load(family_file(tmp_path, family))), random_ids(2, 21), **options)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_speculative_decoding(tmp_path, eager_calls, family):
    path, ids = family_file(tmp_path, family), random_ids(1, 4).repeat(1, 3)
    model, draft = tg.compile(load(path)), tg.compile(load(path, "fast"))
    draft.generation_config.update(
        num_assistant_tokens=3, num_assistant_tokens_schedule="constant", assistant_confidence_threshold=0
    )
    expected = generate(model, ids, 40, disable_compile=True)
    assert_same(generate(model, ids, 40, prompt_lookup_num_tokens=3), expected)
    assert_same(generate(model, ids, 40, assistant_model=draft), expected)
    eager_calls.clear()
    generate(model, ids, 40, assistant_model=draft)
    assert eager_calls.count(model.lm_head) < 5


def test_transformers_own_speculation_runs_a_hybrid_eagerly(tmp_path):
    require_transformers("5.27")
    model, ids = tg.compile(load(family_file(tmp_path, "qwen3_5"))), random_ids(1, 4).repeat(1, 3)
    mask = (torch.arange(ids.shape[1]) > 0).long()[None]  # Our loop leaves a padded prompt to it.
    with pytest.warns(match="history of its recurrent states"):
        drafted = generate(model, ids, prompt_lookup_num_tokens=3, attention_mask=mask)
    assert_same(drafted, generate(model, ids, disable_compile=True, attention_mask=mask))


@pytest.mark.skipif(DEVICE == "cuda", reason="a graph cannot branch")
def test_frequencies_that_change_with_the_length(tmp_path):
    scaling = rope("longrope", short_factor=[1.0] * 16, long_factor=[4.0] * 16, original_max_position_embeddings=12)
    assert_matches_eager(tg.compile(load(family_file(tmp_path, "llama", **scaling))), random_ids(1, 5), tokens=14)


def test_changes_to_the_config_and_to_memory_are_seen(tmp_path):
    model, ids = tg.compile(load(family_file(tmp_path, "olmoe"))), random_ids(1, 5)
    before = generate(model, ids)
    model.config.clip_qkv = 0.05
    assert_matches_eager(model, ids)
    assert not torch.equal(torch.stack(generate(model, ids).logits)[3], before.logits[3])

    def move_weights(ids, scores):
        if ids.shape[1] == 9:
            model.share_memory()
        return scores

    assert_matches_eager(model, ids, logits_processor=[move_weights])


@pytest.mark.parametrize(
    "change",
    [
        lambda logits, positions: logits.roll(int(positions.max()), -1),
        lambda logits, positions: logits.roll(positions.tolist()[0][-1], -1),
        lambda logits, positions: logits * logits[logits > 0].mean(),
    ],
)
def test_a_subclass_keeps_its_forward_over_a_replayed_base_model(path, eager_calls, change):
    model = with_forward(path, change)
    assert_matches_eager(model, random_ids(1, 5))
    eager_calls.clear()
    generate(model, random_ids(1, 5))
    assert eager_calls.count(model.lm_head) == 8 and eager_calls.count(model.model.layers[0].mlp.down_proj) == 1


def test_what_cannot_be_recorded_runs_eagerly_with_one_warning(tmp_path):
    model = tg.compile(load(family_file(tmp_path, "qwen3_moe"), **LOOPING_EXPERTS))
    for _ in range(2):
        with pytest.warns(match="a tensor's value") as caught:
            assert_matches_eager(model, random_ids(1, 5))
        assert len(caught) == 1


def test_a_cache_holds_no_other_conversation_and_is_not_kept_alive(model):
    (earlier,) = cache_of(generate(model, random_ids(1, 200))).values()
    secret, memory = (
        earlier.layers[0].keys[0, 0, 100].cpu().numpy().tobytes(),
        weakref.ref(earlier.layers[0].keys.untyped_storage()),
    )
    del earlier
    assert memory() is None
    (cache,) = cache_of(generate(model, random_ids(1, 5))).values()
    torch.save([cache, cache.layers[0].keys], file := io.BytesIO())
    assert secret not in file.getvalue()


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_threads_may_start_before_anything_is_recorded(tmp_path, family):
    model = tg.compile(load(family_file(tmp_path, family), "fast"))
    prompts = [random_ids(batch, length) for length in (3, 9, 20) for batch in (1, 2)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda ids: generate(model, ids), prompts))
    for actual, ids in zip(results, prompts, strict=True):
        assert_same(actual, generate(model, ids, disable_compile=True))


def test_an_adapter_on_experts(tmp_path):
    model = tuned(load(family_file(tmp_path, "qwen3_moe")), target_modules=["gate_proj", "up_proj", "down_proj"])
    assert_matches_eager(tg.compile(model), random_ids(1, 5))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_dense_model(tmp_path, family):
    assert_matches_eager(tg.compile(load(family_file(tmp_path, family), dequantize=True)), random_ids(2, 5))


def test_without_the_native_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_GGUF_BACKEND", "reference")
    assert_matches_eager(tg.compile(load(family_file(tmp_path, "qwen3_moe"), "fast")), random_ids(2, 5))


@each_precision
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_bfloat16(tmp_path, family, precision):
    model = tg.compile(load(family_file(tmp_path, family), precision, torch.bfloat16))
    result = generate(model, random_ids(1, 5))
    assert relative_error(torch.stack(result.logits, 1), model(result.sequences[:, :-1]).logits[:, 4:]) < 0.05


def test_what_cannot_be_compiled_is_refused():
    with pytest.raises(TypeError, match="Linear"):
        tg.compile(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="it is on meta"):
        tg.compile(family_model("llama").to("meta"))
