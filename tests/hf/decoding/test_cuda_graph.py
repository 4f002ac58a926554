"""Compiled generation through CUDA graphs. Without a GPU, they are simulated."""

import contextlib
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from helpers.families import family_file, require_transformers, rope
from helpers.generating import (
    DEVICE,
    GENERATING,
    KINDS,
    LOOPING_EXPERTS,
    assert_matches_eager,
    assert_replays_like_eager,
    assert_same,
    cache_of,
    generate,
    load,
)
from helpers.models import random_ids

import torch_gguf as tg
from torch_gguf.hf.decoding import cuda_graph
from torch_gguf.hf.decoding.generation import without_loop_replay
from torch_gguf.hf.decoding.step import Step

pytestmark = [
    pytest.mark.usefixtures("simulated_graphs"),
    pytest.mark.filterwarnings("error:this generation is not compiled"),
]


def compiled(folder, family="llama", **changes):
    return tg.compile(load(family_file(folder, family, **changes), "fast"))


@pytest.mark.parametrize(
    "family", [name if name in KINDS else pytest.param(name, marks=pytest.mark.slow) for name in GENERATING]
)
def test_each_family_is_captured_once_in_a_generation(tmp_path, eager_calls, simulated_graphs, family):
    assert_replays_like_eager(compiled(tmp_path, family), eager_calls, "fast")
    # The helper generates twice, and the second cache may get the addresses of the first, and so its graph.
    # T5 branches on its encoder's mask, which the host reads between two graphs.
    assert len(simulated_graphs) in ((2, 4) if "t5" in family else (1, 2))


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_graphs_share_a_pool_and_leave_earlier_caches_alone(tmp_path, simulated_graphs, family):
    model = compiled(tmp_path, family)
    results = [generate(model, random_ids(1, length)) for length in (5, 9, 7)]
    for result, length in zip(results, (5, 9, 7), strict=True):
        continued = generate(model, result.sequences, **cache_of(result))
        expected = generate(model, random_ids(1, length), 16, disable_compile=True)
        assert torch.equal(continued.sequences, expected.sequences)
    assert 3 <= len(simulated_graphs) <= 6 and len({graph.pool() for graph in simulated_graphs}) == 1


@pytest.mark.parametrize("failures", [1, 2])
def test_a_capture_without_memory_is_tried_again_and_then_left_out(tmp_path, monkeypatch, failures):
    capture, tries = cuda_graph._capture, []

    @contextlib.contextmanager
    def failing(*arguments):
        with capture(*arguments):
            yield
            tries.append(arguments[0])
            if len(tries) <= failures:
                raise torch.OutOfMemoryError

    monkeypatch.setattr(cuda_graph, "_capture", failing)
    assert_matches_eager(compiled(tmp_path), random_ids(1, 5))
    assert len(tries) == 2


def test_a_hook_splits_the_step_into_two_graphs(tmp_path, simulated_graphs):
    model = compiled(tmp_path)
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: output * 1.5)
    assert_matches_eager(model, random_ids(1, 5))
    assert len(simulated_graphs) == 2


def test_beams_and_a_cache_that_grows(tmp_path):
    assert_matches_eager(compiled(tmp_path, "qwen3_5"), random_ids(1, 250), tokens=12, num_beams=2)


@pytest.mark.parametrize(("family", "steps_ahead"), [("llama", 1), ("gemma3", 1), ("qwen3_5", 0)])
def test_the_step_that_ran_ahead_of_the_last_token_leaves_no_trace(tmp_path, monkeypatch, family, steps_ahead):
    model, ids, steps, replay = compiled(tmp_path, family), random_ids(1, 9).to(DEVICE), [], Step.replay_next
    monkeypatch.setattr(Step, "replay_next", lambda *args: steps.append(1) or replay(*args))
    options = {"max_new_tokens": 12, "do_sample": True, "repetition_penalty": 5.0, "return_dict_in_generate": True}

    def sampled(**more):
        torch.manual_seed(0)
        with without_loop_replay() if "disable_compile" in more else contextlib.nullcontext():
            return model.generate(ids, **options, **more)

    end = int(sampled(disable_compile=True).sequences[0, -3])
    result, expected = sampled(eos_token_id=end), sampled(eos_token_id=end, disable_compile=True)
    assert torch.equal(result.sequences, expected.sequences)
    assert len(steps) == result.sequences.shape[1] - 9 - 2 + steps_ahead  # besides the prompt and the recording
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
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", cuda.clear, raising=False)
    graph.capture_end.side_effect = RuntimeError("the capture was invalidated")
    with contextlib.suppress(RuntimeError), cuda_graph._capture(graph, device, None):
        raise KeyError
    cuda.assert_has_calls([mock.call.device(device), mock.call.Stream(device, priority=-1)], any_order=True)
    assert [
        name for name, *_ in cuda.mock_calls if name.endswith(("__enter__", "set_state", "begin", "end", "clear"))
    ] == [
        "device().__enter__",
        "stream().__enter__",
        "generator.graphsafe_set_state",
        "graph.capture_begin",
        "generator.graphsafe_set_state",
        "graph.capture_end",
        "clear",
    ]
    generator.graphsafe_set_state.assert_called_with(generator.graphsafe_get_state())


def test_a_step_that_waits_for_the_gpu_runs_eagerly(tmp_path):
    with pytest.warns(match="a tensor's value"), torch.inference_mode():
        assert_matches_eager(tg.compile(load(family_file(tmp_path, "qwen3_moe"), **LOOPING_EXPERTS)), random_ids(1, 5))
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
    assert held_bytes(cache) < 1.3 * needed
    memory = weakref.ref(cache.layers[-1].buffers[0].memory)
    del cache
    assert memory() is None
