"""Compiled generation must give what eager generation gives. Models of one shape share their compiled code."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from helpers.families import FAMILIES, family_file, family_model
from helpers.models import random_ids, tiny_file
from helpers.support import relative_error
from helpers.tuning import tuned

import torch_gguf as tg
from torch_gguf.hf.generation import program

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:this generation is not compiled")]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(path, dtype=torch.float32):
    return tg.from_pretrained(path, precision="exact", device_map=DEVICE, dtype=dtype)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("model"), attention_bias=True)


@pytest.fixture
def model(path):
    return tg.compile(load(path))


def generate(model, ids, tokens=8, **options):
    torch.manual_seed(0)
    options = {"attention_mask": torch.ones_like(ids), "input_ids": ids} | options
    options = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in options.items()}
    return model.generate(max_new_tokens=tokens, return_dict_in_generate=True, output_logits=True, **options)


def assert_same(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4


def assert_matches_eager(model, ids, **options):
    assert_same(generate(model, ids, **options), generate(model, ids, disable_compile=True, **options))


def test_only_the_prompt_goes_through_the_modules(model, monkeypatch):
    generate(model, random_ids(2, 5))
    calls, forward = [], tg.QuantLinear.forward
    monkeypatch.setattr(tg.QuantLinear, "forward", lambda self, x: calls.append(self) or forward(self, x))
    generate(model, random_ids(2, 5))
    assert len(calls) == len(set(calls)) == 15


def test_new_lengths_do_not_recompile(model, monkeypatch):
    generate(model, random_ids(2, 5))
    monkeypatch.delattr(program, "compile_module")
    for length in (1, 124, 508, 9):  # across the end of a span, and of the buffers
        assert_matches_eager(model, random_ids(2, length))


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
    name, cache = next(item for item in first.items() if isinstance(item[1], transformers.Cache))
    generate(model, random_ids(2, 30))
    continued = generate(model, first.sequences, **{name: cache})
    assert torch.equal(continued.sequences, generate(model, ids, 16, disable_compile=True).sequences)


def test_changes_to_the_weights_are_seen(model):
    generate(model, random_ids(2, 5))
    model.model.norm.weight.data.neg_()
    assert_matches_eager(model, random_ids(2, 5))
    first, second = (layer.mlp for layer in model.model.layers)
    first.up_proj, second.up_proj = second.up_proj, first.up_proj
    assert_matches_eager(model, random_ids(2, 5))


def test_hooks_and_hidden_states_make_a_generation_eager(model):
    calls = []
    with model.model.norm.register_forward_hook(lambda *_: calls.append(1)), pytest.warns(match="hooks"):
        generate(model, random_ids(2, 5))
    with pytest.warns(match="hidden states"):
        result = generate(model, random_ids(2, 5), output_hidden_states=True)
    assert len(calls) == len(result.hidden_states) == 8
    assert_matches_eager(model, random_ids(2, 5))


def test_beam_search_and_inference_mode(model, path):
    options = {"input_ids": random_ids(1, 5).to(DEVICE), "num_beams": 2, "max_new_tokens": 5}
    assert torch.equal(model.generate(**options), load(path).generate(**options))
    with torch.inference_mode():
        assert_matches_eager(model, random_ids(2, 5))
    assert_matches_eager(model, random_ids(2, 5))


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


QUICK = {"qwen3_moe", "gpt2"}  # one that is compiled in stages, and one that is compiled whole


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.exhaustive)
        for name, (model_class, _) in FAMILIES.items()
        if not model_class.endswith(("MambaForCausalLM", "EncoderModel", "BertModel"))
    ],
)
def test_each_family(tmp_path, family):
    torch._dynamo.reset()
    model = tg.compile(load(family_file(tmp_path, family)))
    assert_matches_eager(model, random_ids(1, 5))
    with torch._dynamo.config.patch(error_on_recompile=family in QUICK):
        assert_matches_eager(model, random_ids(1, 13))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_threads_may_start_before_anything_is_compiled(tmp_path, monkeypatch, family):
    torch._dynamo.reset()
    monkeypatch.setattr(program, "_functions", {})
    model = tg.compile(load(family_file(tmp_path, family)))
    prompts = [random_ids(batch, length) for length in (3, 9, 20) for batch in (1, 2)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda ids: generate(model, ids), prompts))
    for actual, ids in zip(results, prompts, strict=True):
        assert_same(actual, generate(model, ids, disable_compile=True))


@pytest.mark.exhaustive
def test_an_adapter_on_experts(tmp_path):
    model = tuned(load(family_file(tmp_path, "qwen3_moe")), target_modules=["gate_proj", "up_proj", "down_proj"])
    assert_matches_eager(tg.compile(model), random_ids(1, 5))


def test_guesses_are_checked_eagerly_by_a_model_that_is_compiled_whole(tmp_path):
    warnings.filterwarnings("ignore", "this generation is not compiled")
    model, ids = load(family_file(tmp_path, "gpt2")), random_ids(1, 4).repeat(1, 2).to(DEVICE)
    expected = model.generate(ids, max_new_tokens=6)
    assert torch.equal(tg.compile(model).generate(ids, max_new_tokens=6, prompt_lookup_num_tokens=2), expected)


@pytest.mark.exhaustive
def test_bfloat16(path):
    model = tg.compile(load(path, torch.bfloat16))
    result = generate(model, random_ids(1, 5))
    assert relative_error(torch.stack(result.logits, 1), model(result.sequences[:, :-1]).logits[:, 4:]) < 0.05


def test_what_cannot_be_compiled_is_refused():
    with pytest.raises(TypeError, match="Linear"):
        tg.compile(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="MambaForCausalLM does not support it"):
        tg.compile(family_model("mamba"))
