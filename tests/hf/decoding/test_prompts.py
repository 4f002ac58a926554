"""Padded and replayed prompts, as on a GPU. Without one, the graphs are simulated."""

import gc
import weakref

import pytest
import torch
from helpers.families import family_file, require_transformers, rope
from helpers.generating import DEVICE, assert_same, cache_of, each_decoder, generate, load
from helpers.models import random_ids
from helpers.support import relative_error

import torch_gguf as tg
from torch_gguf.hf.decoding import prompts

pytestmark = [
    pytest.mark.usefixtures("simulated_graphs"),
    pytest.mark.filterwarnings("error:this generation is not compiled"),
]


def compiled(folder, family="llama", precision="fast", **changes):
    return tg.compile(load(family_file(folder, family, **changes), precision))


def ids_of(length, batch=1):
    return torch.randint(3, 60, (batch, length))


def kept_prompts(model):
    return [prompt for recordings in model.generate._idle._kept for prompt in recordings._prompts.values()]


def assert_like_eager(model, ids, tokens=3, **options):
    """With `fast`, another width may round an activation the other way, so the tokens are held the same."""
    expected = generate(model, ids, tokens, disable_compile=True, **options)
    options["prefix_allowed_tokens_fn"] = lambda row, so_far: [int(expected.sequences[row, len(so_far)])]
    found = generate(model, ids, tokens, **options)
    assert relative_error(torch.stack(found.logits), torch.stack(expected.logits)) < 0.015
    return found


@pytest.fixture
def same_addresses(monkeypatch):
    """Hands out the same memory for the same sizes, as torch tends to on a GPU, and with other contents."""
    allocate, blocks = prompts._in_one_block, {}

    def again(sizes, device, zeroed):
        parts = blocks.setdefault((tuple(sizes), zeroed), allocate(sizes, device, zeroed))
        return [part.fill_(0 if zeroed else 255)[:] for part in parts]

    monkeypatch.setattr(prompts, "_in_one_block", again)


@pytest.mark.parametrize("family", each_decoder("gpt_oss"))
def test_each_family_reads_prompts_of_one_width_as_it_would_unpadded(tmp_path, same_addresses, family):
    model = compiled(tmp_path, family)
    for length in (19, 40, 64, 17, 33):  # eager, recorded, replayed, captured, and from the graph
        assert_like_eager(model, ids_of(length))


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_moe", "gemma4", "muse_glimmer"])
def test_a_new_length_calls_no_layer_and_captures_nothing(
    tmp_path, same_addresses, simulated_graphs, eager_calls, family
):
    model = compiled(tmp_path, family)
    for length in (3, 9, 16, 2):
        generate(model, ids_of(length), 4)
    eager_calls.clear(), simulated_graphs.clear()
    generate(model, ids_of(11), 4)
    assert not eager_calls and not simulated_graphs


@pytest.mark.parametrize("length", [1, 5, 70])
@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_every_call_gives_the_same_bits(tmp_path, same_addresses, length, precision):
    model, ids = compiled(tmp_path, "gemma3", precision), ids_of(length, batch=2)
    first, *later = (torch.stack(generate(model, ids, 3).logits) for _ in range(5))
    assert all(torch.equal(first, each) for each in later) and len(kept_prompts(model)) == 1


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_the_caches_hold_no_padding_and_outlast_later_prompts(tmp_path, family):
    model = compiled(tmp_path, family, "exact")
    results = [generate(model, ids_of(length), 1) for length in (20, 30, 40, 50)]
    for result in results:
        expected = generate(model, result.sequences[:, :-1], 1, disable_compile=True)
        (ours,), (theirs,) = cache_of(result).values(), cache_of(expected).values()
        assert ours.get_seq_length() == theirs.get_seq_length()
        for layer, other in zip(ours.layers, theirs.layers, strict=True):
            assert layer.keys.shape == other.keys.shape and relative_error(layer.values, other.values) < 1e-4
        later = generate(model, result.sequences, **cache_of(result))
        assert_same(later, generate(model, result.sequences, disable_compile=True))


def test_padding_does_not_reach_the_length_at_which_frequencies_change(tmp_path):
    require_transformers("5.27")
    scaling = rope("longrope", short_factor=[1.0] * 16, long_factor=[4.0] * 16, original_max_position_embeddings=12)
    model = compiled(tmp_path, **scaling)
    for length in (5, 7, 14, 6, 15):
        assert_like_eager(model, ids_of(length), tokens=1)


def test_padding_does_not_pass_the_last_learned_position(tmp_path):
    assert_like_eager(compiled(tmp_path, "gpt2", n_positions=40), ids_of(35))


def test_a_hook_sees_the_prompts_own_length(tmp_path):
    model, lengths = compiled(tmp_path), []
    for _ in range(3):
        generate(model, ids_of(5), 1)
    model.model.norm.register_forward_hook(lambda module, inputs, output: lengths.append(output.shape[1]))
    generate(model, ids_of(5), 1)
    assert lengths == [5]


@pytest.mark.parametrize(
    ("family", "shape", "options"),
    [
        ("llama", (1, 1025), {}),
        ("llama", (5, 200), {}),
        ("llama", (2, 4), {"attention_mask": torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]])}),
        ("llama", (1, 5), {"output_hidden_states": True}),
        ("qwen3_5", (1, 5), {}),
    ],
    ids=["long", "large batch", "left padding", "hidden states", "recurrent"],
)
def test_other_prompts_are_not_padded(tmp_path, family, shape, options):
    model = compiled(tmp_path, family)
    assert_like_eager(model, random_ids(*shape), **options)
    assert not kept_prompts(model)


def test_new_weights_take_effect(tmp_path, same_addresses):
    model, ids = compiled(tmp_path), ids_of(5)
    for _ in range(5):
        generate(model, ids, 3)
    model.model.layers[0].input_layernorm.weight.data.mul_(-2)
    assert_like_eager(model, ids)
    model.model.norm.weight.data = -model.model.norm.weight.data
    assert_like_eager(model, ids)


def test_a_prompt_without_memory_for_a_replay_runs_eagerly(tmp_path, monkeypatch):
    model, ids, allocate = compiled(tmp_path), ids_of(70), prompts._in_one_block

    def scarce(sizes, device, zeroed):
        if not zeroed:
            raise torch.OutOfMemoryError
        return allocate(sizes, device, zeroed)

    monkeypatch.setattr(prompts, "_in_one_block", scarce)
    first, _, third = (generate(model, ids, 3) for _ in range(3))
    assert_same(third, first)


def test_an_idle_model_holds_neither_the_cache_nor_large_temporaries(tmp_path, monkeypatch):
    model, allocate, lent = compiled(tmp_path), prompts._in_one_block, []

    def watched(*arguments, **options):
        parts = allocate(*arguments, **options)
        lent.append(list(map(weakref.ref, parts)))
        return parts

    monkeypatch.setattr(prompts, "_in_one_block", watched)
    for _ in range(3):
        model.generate(ids_of(500).to(DEVICE), max_new_tokens=2)
    gc.collect()
    assert len(lent) == 3 and all(lent) and not [part for parts in lent for part in parts if part() is not None]
