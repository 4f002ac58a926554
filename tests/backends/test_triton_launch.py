"""Planned launches, which skip most of Triton's Python, up to the point where the driver would take over."""

import contextlib
from unittest import mock

import pytest
import torch
from helpers.families import family_file
from helpers.generating import load
from helpers.models import random_ids
from torch.utils._pytree import tree_map_only

from torch_gguf.backends import selection
from torch_gguf.formats import FORMATS
from torch_gguf.hf.decoding import sampler

pytest.importorskip("triton")

from helpers import offline
from triton import knobs
from triton.runtime import JITFunction

from torch_gguf.backends import triton as backend
from torch_gguf.backends.triton import launch, layers

if backend.INTERPRETED:
    pytest.skip("the interpreter has no launcher", allow_module_level=True)

pytestmark = pytest.mark.slow

gemv_and_split_gemm = pytest.mark.parametrize("tokens", [1, 16])


def multiply(tokens):
    x, bias, blocks = torch.empty(tokens, 4096), torch.empty(64), torch.empty(64, 2304, dtype=torch.uint8)
    return backend.linear(x, blocks, bias, FORMATS["Q4_0"], True)


@gemv_and_split_gemm
@pytest.mark.parametrize("card", ["sm_90", "gfx942"])
def test_a_planned_launch_passes_what_tritons_own_does(card, tokens):
    with offline.compiling_for(card) as launches:
        for _ in range(2):
            layers.rms_norm(multiply(tokens), None, 0.1, 1.0)
    shown = tree_map_only(torch.Tensor, lambda each: (each.shape, each.dtype), launches)
    assert len(shown) == (4 if tokens == 1 else 6) and shown[: len(shown) // 2] == shown[len(shown) // 2 :]


def test_each_launch_goes_to_the_stream_that_is_current_then():
    streams = {"sm_90": 0}
    with offline.compiling_for("sm_90", streams.__getitem__) as launches:
        for streams["sm_90"] in (5, 6, 7):
            multiply(1)
    assert [each.stream for each in launches] == [5, 6, 7]


@pytest.mark.parametrize("when", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize("is_chained", [True, False])
def test_a_profiler_that_starts_late_hears_of_every_launch(when, is_chained, monkeypatch):
    heard, chain = [], knobs.HookChain()
    chain.add(heard.append)
    with offline.compiling_for("sm_90"):
        multiply(16), multiply(16)
        monkeypatch.setattr(knobs.runtime, when, chain if is_chained else heard.append)
        multiply(16)
    assert [details.get()["name"] for details in heard] == ["gemm_kernel", "sum_splits_kernel"]


@gemv_and_split_gemm
def test_each_call_gives_an_ordinary_tensor_of_its_own(tokens):
    with offline.compiling_for("sm_90"):
        with torch.inference_mode():
            first = multiply(tokens)
        second = multiply(tokens)
    assert first.is_inference() and not second.is_inference() and first.data_ptr() != second.data_ptr()
    assert (second.shape, second.stride(), second.dtype) == ((tokens, 64), (64, 1), torch.float32)


@pytest.mark.parametrize("current", [0, 1])
def test_a_plan_runs_on_its_own_device(current, monkeypatch):
    selected = [current]

    @contextlib.contextmanager
    def select(device):
        selected.append(device)
        yield
        selected.pop()

    monkeypatch.setattr(launch, "plans", {})
    with mock.patch.multiple(torch.cuda, device_count=lambda: 2, current_device=lambda: selected[-1], device=select):
        plan = launch.keep("key", torch.device("cuda:1"), lambda argument: (argument, selected[-1]))
        assert plan("x") == launch.plans["key"]("x") == ("x", 1)
    assert selected == [current]


def test_no_length_or_batch_needs_a_kernel_of_its_own(tmp_path, monkeypatch):
    model, kernels = load(family_file(tmp_path, "llama"), "fast", torch.bfloat16), set()
    monkeypatch.setenv("TORCH_GGUF_BACKEND", "triton")
    monkeypatch.setattr(selection, "_why_triton_unsupported", lambda device: None)
    monkeypatch.setattr(selection, "_runs", lambda name, device: True)
    monkeypatch.setattr(selection, "_backend", selection._backend.__wrapped__)
    monkeypatch.setattr(JITFunction, "_do_compile", lambda self, key, *_: kernels.add((self.fn.__name__, key)))
    monkeypatch.setattr(sampler, "FAILED", None)  # Nothing is compiled or run, so the logits are whatever memory held.

    def count_after(*shapes):
        for shape in shapes:
            model.generate(random_ids(*shape), max_new_tokens=3)
        return len(kernels)

    with offline.compiling_for("sm_89"):
        usual = count_after((1, 21), (1, 300), (6, 1))
        every = count_after((12, 1))
        assert count_after(*((1, n) for n in (1, 2, 3, 4, 16, 32, 40, 64, 128, 255)), (2, 21), (3, 1), (8, 21)) == every
    assert 8 < usual <= 28 and every - usual <= 5  # `warp_mma`'s second width, for five kinds of matmul
