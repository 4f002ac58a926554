"""A checkpointed layer that runs in pieces gives the outputs and the gradients of the whole one."""

import gc
import weakref

import pytest
import torch
import transformers
from helpers.families import FAMILIES, family_file, output, sampled
from helpers.models import random_ids
from helpers.support import relative_error
from helpers.tuning import tuned

import torch_gguf as tg
from torch_gguf.backends import native
from torch_gguf.hf.fused import fuse, layer_pieces, past

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.skipif(bool(native.unavailable_reason()), reason="only the CPU kernels run in pieces"),
]

IDS = random_ids(2, 60)
PADDED = torch.tensor([[0] * 7 + [1] * 53, [1] * 35 + [0] * 25])


def is_listed(name):
    model_class = getattr(transformers, FAMILIES[name][0], None)
    is_causal = FAMILIES[name][0].endswith("ForCausalLM")
    return model_class and is_causal and model_class.__module__.split(".")[2] in layer_pieces.FAMILIES


@pytest.fixture
def pieces(monkeypatch):
    """Sets the tokens in a piece. The list that it returns gets the count of pieces of each sequence that runs."""
    counts, outputs = [], layer_pieces._Sequence.outputs

    def counted(sequence):
        found = outputs(sequence)
        counts.append(len(found))
        return found

    def cut(tokens=20):
        monkeypatch.setattr(layer_pieces, "TOKENS", tokens)
        return counts

    monkeypatch.setattr(layer_pieces._Sequence, "outputs", counted)
    return cut


def checkpointed(path, reentrant=False, **settings):
    """Fused, but dense. Rounded activations would hide a small fault."""
    fuse(model := tg.from_pretrained(path, dequantize=True))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return tuned(model, **settings).train()


def step(model, ids=IDS, **inputs):
    torch.manual_seed(0)
    model.zero_grad()
    result = model(input_ids=ids, labels=ids, use_cache=False, **inputs)
    result.loss.backward()
    return result, torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def assert_alike(found, expected):
    assert relative_error(found[0].logits, expected[0].logits) < 1e-3
    assert relative_error(found[1], expected[1]) < 2e-3


@pytest.mark.parametrize("family", sampled(list(filter(is_listed, FAMILIES))))
def test_each_family(tmp_path, pieces, family):
    model = checkpointed(family_file(tmp_path, family))
    for module in model.modules():  # Seed-OSS has them by default.
        vars(module).update(dict.fromkeys(vars(module).keys() & {"attention_dropout", "residual_dropout"}, 0.0))
    expected, counts = [step(model), step(model, attention_mask=PADDED)], pieces()
    assert_alike(step(model), expected[0])
    assert_alike(step(model, attention_mask=PADDED), expected[1])
    assert counts == [3] * (2 * len(IDS) * model.config.num_hidden_layers)


def test_every_listed_family_is_tested():
    classes = [getattr(transformers, FAMILIES[name][0]) for name in filter(is_listed, FAMILIES)]
    assert {each.__module__.split(".")[2] for each in classes} == layer_pieces.FAMILIES


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize(("shape", "tokens", "count"), [((7, 12), 30, 1), ((1, 9), 1, 9), ((3, 41), 20, 3)])
def test_short_rows_stay_whole_and_pieces_may_be_uneven(tmp_path, pieces, family, shape, tokens, count):
    model, ids = checkpointed(family_file(tmp_path, family)), random_ids(*shape)
    expected, counts = step(model, ids), pieces(tokens)
    assert_alike(step(model, ids), expected)
    assert set(counts) == {count}


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_packed_model_keeps_the_bits_of_inference(tmp_path, pieces, family):
    (model := tg.from_pretrained(family_file(tmp_path, family))).gradient_checkpointing_enable()
    model, ids = tuned(model), random_ids(1, 384)
    expected, counts = output(model, ids), pieces(128)
    assert torch.equal(step(model.train(), ids)[0].logits, expected) and counts


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_every_pass_drops_the_same_values(tmp_path, pieces, monkeypatch, family, reentrant):
    model, counts = checkpointed(family_file(tmp_path, family), reentrant, lora_dropout=0.4), pieces()
    found, after = step(model), torch.rand(3)
    monkeypatch.setattr(layer_pieces, "checkpoint", lambda run, index, use_reentrant: run(index))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_alike(found, step(model))
    assert counts and torch.equal(after, torch.rand(3))


def test_routers_are_seen_whole_by_their_loss(tmp_path, pieces):
    model = checkpointed(family_file(tmp_path, "qwen3_moe"))
    model.get_base_model().router_aux_loss_coef = 1.0
    expected, counts = step(model, output_router_logits=True, output_hidden_states=True), pieces()
    found = step(model, output_router_logits=True, output_hidden_states=True)
    assert_alike(found, expected)
    for name in ("router_logits", "hidden_states", "aux_loss"):
        torch.testing.assert_close(found[0][name], expected[0][name], atol=1e-2, rtol=1e-3)
    assert counts


@pytest.mark.parametrize(
    "inputs",
    [
        {"is_causal": False},
        {"attention_mask": torch.ones(1, 1, 60, 60, dtype=torch.bool).tril(1)},
        {"attention_mask": torch.full((1, 1, 60, 60), -torch.inf).triu(2)},
        {"cu_seq_lens_q": torch.tensor([0, 60, 120])},
        {"output_attentions": True},
    ],
    ids=["bidirectional", "flags", "biases", "unknown", "weights"],
)
def test_calls_that_cannot_be_cut_run_whole(tmp_path, pieces, inputs):
    model = checkpointed(family_file(tmp_path, "gemma2" if "output_attentions" in inputs else "llama"))
    if "output_attentions" in inputs:
        model.set_attn_implementation("eager")
    expected, counts = step(model, **inputs), pieces()
    assert torch.equal(step(model, **inputs)[1], expected[1]) and not counts


def test_a_hook_and_a_mixer_that_is_not_fused_see_whole_calls(tmp_path, pieces):
    model, seen = checkpointed(family_file(tmp_path, "llama")), []
    first, second = model.get_base_model().model.layers
    first.mlp.register_forward_hook(lambda module, args, out: seen.append(out.shape[:2]))
    second.self_attn.__class__ = type(second.self_attn).__base__
    expected, counts = step(model), pieces()
    assert torch.equal(step(model)[1], expected[1]) and not counts and set(seen) == {IDS.shape}


def test_a_graph_can_be_used_twice_and_is_freed_without_the_collector(tmp_path, pieces, monkeypatch):
    model, counts, alive = checkpointed(family_file(tmp_path, "qwen3_5")), pieces(), weakref.WeakSet()
    monkeypatch.setattr(layer_pieces, "Past", lambda *a, **k: alive.add(made := past.Past(*a, **k)) or made)
    weights = [each for each in model.parameters() if each.requires_grad]
    gc.disable()
    try:
        loss = model(input_ids=IDS, labels=IDS, use_cache=False).loss
        assert counts and not alive
        first, second = (torch.autograd.grad(loss, weights, retain_graph=True) for _ in range(2))
        assert not alive
    finally:
        gc.enable()
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_an_input_that_was_overwritten_is_an_error(tmp_path, pieces):
    model, _ = checkpointed(family_file(tmp_path, "llama")), pieces()
    result = model(input_ids=IDS, labels=IDS, use_cache=False, output_hidden_states=True)
    with torch.no_grad():
        result.hidden_states[1].add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        result.loss.backward()
