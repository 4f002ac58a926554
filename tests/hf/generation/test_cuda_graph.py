"""Compiled generation through CUDA graphs. Without a GPU, they are simulated."""

import contextlib
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from helpers import simulated_cuda
from helpers.families import family_file, require_transformers, rope
from helpers.generating import (
    GENERATING,
    KINDS,
    assert_matches_eager,
    assert_replays_like_eager,
    assert_same,
    cache_of,
    generate,
    load,
    with_forward,
)
from helpers.models import random_ids, tiny_file

import torch_gguf as tg
from torch_gguf.hf.generation import cuda_graph

pytestmark = [
    pytest.mark.usefixtures("simulated_graphs"),
    pytest.mark.filterwarnings("error:this generation is not compiled"),
]


def compiled(folder, family="llama", **changes):
    return tg.compile(load(family_file(folder, family, **changes), "fast"))


@pytest.mark.parametrize(
    "family", [name if name in KINDS else pytest.param(name, marks=pytest.mark.slow) for name in GENERATING]
)
def test_each_family_is_captured_once(tmp_path, eager_calls, simulated_graphs, family):
    assert_replays_like_eager(compiled(tmp_path, family), eager_calls, "fast")
    assert len(simulated_graphs) == 1


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_caches_that_took_turns_in_one_memory_stay_apart(tmp_path, simulated_graphs, family):
    model = compiled(tmp_path, family)
    results = [generate(model, random_ids(1, length)) for length in (5, 9, 7)]
    for result, length in zip(results, (5, 9, 7), strict=True):
        continued = generate(model, result.sequences, **cache_of(result))
        expected = generate(model, random_ids(1, length), 16, disable_compile=True)
        assert torch.equal(continued.sequences, expected.sequences)
    assert len(simulated_graphs) == 1


def test_only_small_caches_are_kept(tmp_path):
    model = compiled(tmp_path)
    for length in (5, 300, 600, 5, 2500):
        assert_matches_eager(model, random_ids(2, length))
        (recordings,) = model.generate._idle
        assert 0 < sum(map(sum, recordings.memory._kept)) <= simulated_cuda.BUDGET


def test_beams_and_a_cache_that_grows(tmp_path):
    assert_matches_eager(compiled(tmp_path, "qwen3_5"), random_ids(1, 250), tokens=12, num_beams=2)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_the_step_that_ran_ahead_of_the_last_token_is_undone(tmp_path, family):
    require_transformers("5.27")
    model, ids, lengths = compiled(tmp_path, family), random_ids(1, 9), []
    end = int(generate(model, ids, disable_compile=True).sequences[0, -3])
    result = generate(model, ids, eos_token_id=end, logits_processor=[lambda i, s: lengths.append(i.shape[1]) or s])
    expected = generate(model, ids, eos_token_id=end, disable_compile=True)
    assert_same(result, expected)
    assert lengths[-1] == result.sequences.shape[1]  # The host did not wait to see the end token.
    assert_same(
        generate(model, result.sequences, **cache_of(result)),
        generate(model, expected.sequences, disable_compile=True, **cache_of(expected)),
    )


def test_threads_capture_in_turn(tmp_path, simulated_graphs):
    model, start = compiled(tmp_path), threading.Barrier(4)
    prompts = [random_ids(batch, 5) for batch in (1, 2, 3, 4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda ids: (start.wait(), generate(model, ids))[1], prompts))
    for result, ids in zip(results, prompts, strict=True):
        assert_same(result, generate(model, ids, disable_compile=True))
    assert len(simulated_graphs) == 4


def test_a_capture_is_on_the_models_device_and_leaves_its_generator_alone(monkeypatch):
    cuda, graph, device = mock.MagicMock(), mock.Mock(), torch.device("cuda:1")
    cuda.attach_mock(graph, "graph")
    cuda.default_generators, cuda.current_device.return_value = [None, generator := cuda.generator], 1
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(cuda_graph, "_capture_stream", cuda_graph._capture_stream.__wrapped__)
    with contextlib.suppress(KeyError), cuda_graph._capture(graph, device):
        raise KeyError
    cuda.assert_has_calls([mock.call.device(device), mock.call.Stream(device, priority=-1)], any_order=True)
    assert [name for name, *_ in cuda.mock_calls if name.endswith(("__enter__", "set_state", "begin", "end"))] == [
        "device().__enter__",
        "stream().__enter__",
        "generator.graphsafe_set_state",
        "graph.capture_begin",
        "generator.graphsafe_set_state",
        "graph.capture_end",
    ]
    generator.graphsafe_set_state.assert_called_with(generator.graphsafe_get_state())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda logits, positions: logits.roll(int(positions.max()), -1), "reads a tensor's value"),
        (lambda logits, positions: logits * logits[logits > 0].mean(), "depends on a tensor's values"),
    ],
)
def test_a_step_that_waits_for_the_gpu_runs_eagerly(tmp_path, change, reason):
    with pytest.warns(match=reason), torch.inference_mode():
        assert_matches_eager(with_forward(tiny_file(tmp_path), change), random_ids(1, 5))
    assert_matches_eager(compiled(tmp_path), random_ids(1, 5))  # and the next capture works


def test_frequencies_that_change_with_the_length(tmp_path):
    require_transformers("5.27")  # The oldest branches in Python, and so runs eagerly.
    scaling = rope("longrope", short_factor=[1.0] * 16, long_factor=[4.0] * 16, original_max_position_embeddings=12)
    assert_matches_eager(compiled(tmp_path, **scaling), random_ids(1, 5), tokens=14)


def held_bytes(cache):
    return sum(each.untyped_storage().nbytes() for layer in cache.layers for each in (layer.keys, layer.values))


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_long_prompt_holds_little_more_than_its_cache_and_keeps_none(tmp_path, family):
    model = compiled(tmp_path, family)
    (cache,) = cache_of(generate(model, random_ids(1, 16384), tokens=4)).values()
    needed = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert needed > simulated_cuda.BUDGET and held_bytes(cache) < 1.3 * needed
    memory = weakref.ref(cache.layers[-1].buffers[0].memory)
    del cache
    assert memory() is None and not any(recordings.memory._kept for recordings in model.generate._idle)
