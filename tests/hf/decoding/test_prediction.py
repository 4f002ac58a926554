"""Prediction layers and Gemma 4's assistant: their logits are transformers', and their drafts change no answer."""

import copy
import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers.engines import answer, request, some_ids, stock_ids, tokenizer
from helpers.families import family_file, family_model, require_transformers
from helpers.generating import assert_same, generate, load
from helpers.models import edited, peer, random_ids, randomized
from helpers.predicting import save_with_prediction_layer, with_prediction_layer
from helpers.support import relative_error

import torch_gguf as tg
from torch_gguf.chat.engine import Engine
from torch_gguf.chat.prefix_cache import PrefixCache
from torch_gguf.hf.decoding import drafters
from torch_gguf.hf.decoding.drafting import Drafting
from torch_gguf.hf.loading.drafts import runner_with_drafts

QUICK, OTHERS = ["qwen3_5"], ["deepseek_v3", "qwen3_5_moe", "qwen3_next", "glm4_moe", "glm_dsa", "qwen4_exp"]
PREDICTING = [*QUICK, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in OTHERS)]


@pytest.fixture(autouse=True)
def recent_transformers():
    require_transformers("5.27")


@pytest.fixture
def drafts(monkeypatch):
    """Each draft's text so far, and the logits of its tokens."""
    found, step, likeliest = [], Drafting.step, drafters._likeliest

    def noting_step(self, batch, ids, *rest):
        found.append((list(ids), []))
        step(self, batch, ids, *rest)

    def noting_logits(output, *rest):
        found[-1][1].append(output.logits[0, -1].cpu().clone())
        return likeliest(output, *rest)

    monkeypatch.setattr(Drafting, "step", noting_step)
    monkeypatch.setattr(drafters, "_likeliest", noting_logits)
    return found


def hidden_states(model, ids):
    """What a prediction layer takes: the last norm's output, or the streams before they are mixed."""
    seen, mixer = [], getattr(model.model, "hyper_connection_mixer", None)
    with (mixer or model.model.norm).register_forward_hook(lambda _, x, y: seen.append(x[0] if mixer else y)):
        model(ids, use_cache=False)
    return seen[0]


def predicted(predictor, ids, hidden):
    """The logits after each of `ids[1:]`, and the layer's own hidden states."""
    from transformers.cache_utils import MtpCache

    own, mixer = [], getattr(predictor.layers[0], "hyper_connection_mixer", None)
    cache = transformers.DynamicCache if mixer else MtpCache
    with (mixer or predictor.layers[0]).register_forward_hook(lambda _, x, y: own.append(x[0] if mixer else y)):
        positions = torch.arange(1, ids.shape[1])[None]
        states = predictor.forward_layer(0, hidden, positions, cache(config=predictor.config), input_ids=ids[:, 1:])
    return predictor.shared_head(states), own[0]


@pytest.mark.parametrize("family", PREDICTING)
@torch.no_grad()
def test_a_prediction_layer_drafts_as_transformers_own(tmp_path, family, drafts):
    original, predictor = with_prediction_layer(family)
    model, ids = tg.compile(load(save_with_prediction_layer(original, predictor, tmp_path))), random_ids(1, 9)
    assert_same(generate(model, ids, use_mtp=True), generate(model, ids))
    layer = model.generate.drafts.prediction_runner(True).model
    assert isinstance(layer.projection.weight, tg.GGUFTensor) and layer.model.lm_head is model.lm_head
    made = [(text, logits) for text, logits in drafts if logits]
    assert len(made) > 1 and len(made[0][1]) > 1
    for text, logits in made[:3]:
        hidden = hidden_states(original, torch.tensor([text[:-1]]))
        for actual in logits:
            expected, own = predicted(predictor, torch.tensor([text]), hidden)
            assert relative_error(actual, expected[0, -1]) < 1e-4
            text, hidden = [*text, int(actual.argmax())], torch.cat([hidden, own[:, -1:]], 1)


@pytest.mark.slow
def test_a_trained_layers_drafts_are_accepted(tmp_path):
    model, predictor = with_prediction_layer("qwen3_5")
    ids = torch.randperm(300, generator=torch.Generator().manual_seed(0))[None, :48] + 3  # in which no n-gram repeats
    optimizer = torch.optim.Adam({*model.requires_grad_().parameters(), *predictor.requires_grad_().parameters()}, 5e-3)
    for _ in range(60):
        hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state
        second, own = predicted(predictor, ids, hidden)
        logits = model.lm_head(hidden), second[:, :-1], predicted(predictor, ids[:, 1:], own[:, :-1])[0][:, :-1]
        optimizer.zero_grad()
        sum(F.cross_entropy(each[0], ids[0, ahead:]) for ahead, each in enumerate(logits, 1)).backward()
        optimizer.step()
    path = save_with_prediction_layer(model, predictor, tmp_path)
    apart = {name: None for name in tg.load_file(path) if name.startswith("blk.") and "nextn" not in name}
    apart = {name: None for name in apart if not name.startswith(f"blk.{model.config.num_hidden_layers}.")}
    for source, draft in (path, "mtp"), (tmp_path / "trunk.gguf", str(edited(path, {}, apart, "mtp-model.gguf"))):
        runner, drafting = runner_with_drafts(load(source, "fast"), str(source), draft, "fast", replays=True)
        job = answer(Engine(runner, tokenizer(), drafting=drafting), ids[0, :8].tolist(), 40)
        assert job.ids == ids[0].tolist() and job.accepted >= 0.8 * job.drafted and job.accepted >= 24


@pytest.mark.slow
def test_the_layer_loads_at_first_use_for_any_precision_and_for_copies(tmp_path):
    path, ids = save_with_prediction_layer(*with_prediction_layer("qwen3_5"), tmp_path), random_ids(1, 9)
    for model in load(path), copy.deepcopy(load(path, "fast")):
        expected = generate(model, ids).sequences
        assert model.generate.drafts._layer is None
        assert torch.equal(generate(model, ids, use_mtp=True).sequences, expected) and model.generate.drafts._layer
    with pytest.raises(ValueError, match="no prediction layers"):
        generate(load(tmp_path / "trunk.gguf", "fast"), ids, use_mtp=True)
    damaged = edited(path, {}, {f"blk.{model.config.num_hidden_layers}.nextn.enorm.weight": torch.ones(3)})
    with pytest.raises(tg.GGUFError, match=r"enorm\.weight"):
        generate(load(damaged), ids, use_mtp=True)


@pytest.mark.parametrize("place", ["", "model", "TRL's"])
def test_a_model_with_another_forward_goes_without_the_layers_drafts(tmp_path, place):
    model, ids = load(save_with_prediction_layer(*with_prediction_layer("qwen3_5"), tmp_path), "fast"), random_ids(1, 9)
    expected = generate(model, ids)
    if place == "TRL's":
        pytest.importorskip("trl.trainer.utils").add_fused_lm_head(model)
    else:
        part = model.get_submodule(place)
        part.forward = functools.wraps(part.forward)(functools.partial(part.forward))
    assert torch.equal(generate(model, ids, use_mtp=True).sequences, expected.sequences)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_drafts_run_on_the_replayed_step_and_keep_a_seeds_text(tmp_path, family, eager_calls):
    path, ids = family_file(tmp_path, family), random_ids(1, 4).repeat(1, 3)
    model, assistant = load(path, "fast"), load(path, "fast")
    options = {
        "do_sample": True,
        "temperature": 0.3,
        "sequence_bias": [[[token], 2.0] for token in ids[0, :4].tolist()],
    }
    expected = generate(model, ids, 48, **options)
    most = 3 * sum(isinstance(module, tg.QuantLinear) for module in model.modules())  # for the prompts
    for drafting in {"prompt_lookup_num_tokens": 3}, {"assistant_model": assistant}:
        for _ in range(2):
            eager_calls.clear()
            result = generate(model, ids, 48, **options, **drafting)
        assert torch.equal(result.sequences, expected.sequences) and len(eager_calls) <= most
        assert result.cache.get_seq_length() == ids.shape[1] + 47


@pytest.mark.slow
def test_gemma_4s_assistant_as_llama_cpp_converts_it(tmp_path, drafts):
    original = family_model("gemma4")
    text = original.config.to_dict() | {"hidden_size": 32, "num_kv_shared_layers": original.config.num_hidden_layers}
    text |= dict.fromkeys(("hidden_size_per_layer_input", "vocab_size_per_layer_input"), 0)
    text |= {"use_double_wide_mlp": False, "enable_moe_block": False}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=original.config.hidden_size)
    (assistant := randomized(transformers.Gemma4AssistantForCausalLM(config))).save_pretrained(folder := tmp_path / "a")
    vocabulary = {str(token): token for token in range(config.text_config.vocab_size)}  # The converter counts it.
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}, "added_tokens": []}))
    converter = Path(__file__).parents[2] / "helpers/converter.py"
    subprocess.run([sys.executable, converter, peer("llama_cpp_python-*/vendor/llama.cpp"), folder], check=True)
    assert not (folder / "failure").exists(), (folder / "failure").read_text()

    path, ids = family_file(tmp_path, "gemma4"), random_ids(1, 5)
    model = tg.compile(load(path))
    assert_same(generate(model, ids, 12, assistant_model=load(folder / "theirs.gguf")), generate(model, ids, 12))
    made = [(text, logits) for text, logits in drafts if logits]
    for text, logits in made[:2]:
        output = original(torch.tensor([text[:-1]]), output_hidden_states=True, return_shared_kv_states=True)
        hidden, token, position = output.hidden_states[-1][:, -1:], text[-1], torch.tensor([[len(text) - 1]])
        shared, seen = output.shared_kv_states, original.config.sliding_window - 1  # as in llama.cpp
        shared["sliding_attention"] = [each[:, :, -seen:] for each in shared["sliding_attention"]]
        for actual in logits:
            joined = torch.cat([original.get_input_embeddings()(torch.tensor([[token]])), hidden], -1)
            expected = assistant(inputs_embeds=joined, position_ids=position, shared_kv_states=shared)
            assert relative_error(actual, expected.logits[0, 0]) < 1e-4
            hidden, token = expected.last_hidden_state, int(actual.argmax())
    fast = load(path, "fast")
    runner, drafting = runner_with_drafts(fast, str(path), str(folder / "theirs.gguf"), "fast", replays=True)
    job = answer(Engine(runner, tokenizer(), drafting=drafting), some_ids(20))
    assert len(made) > 1 and job.drafted and job.ids == stock_ids(fast, some_ids(20))


@pytest.mark.slow
def test_the_layer_drafts_after_long_prompts_known_prompts_and_company(tmp_path, monkeypatch):
    monkeypatch.setattr(drafters, "_CHUNK", 4)
    path = save_with_prediction_layer(*with_prediction_layer("qwen3_5"), tmp_path)
    runner, drafting = runner_with_drafts(model := load(path), str(path), "mtp", "exact", replays=True)
    engine = Engine(runner, tokenizer(), 2, PrefixCache(1 << 30), drafting)
    engine.submit(engine.prepare(request(some_ids(3), 7), len))
    first, again = (answer(engine, some_ids(12), 12) for _ in range(2))
    assert first.ids == again.ids == stock_ids(model, some_ids(12), 12) and first.drafted and again.drafted
