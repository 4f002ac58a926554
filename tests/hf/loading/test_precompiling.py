"""A load onto a GPU compiles the costly kernels of the first generation, on other threads and before it returns."""

import contextlib
import io
import threading
from unittest import mock

import pytest
import torch
from helpers.families import family_file
from helpers.generating import load
from helpers.models import random_ids

from torch_gguf.backends import selection
from torch_gguf.hf.decoding import sampler
from torch_gguf.hf.loading import precompiling

triton = pytest.importorskip("triton")

from helpers import offline  # noqa: E402

from torch_gguf.backends.triton import INTERPRETED  # noqa: E402
from torch_gguf.backends.triton.precompiling import compiling  # noqa: E402

if INTERPRETED or torch.cuda.is_available():
    pytest.skip("CPU tensors stand in for a GPU's", allow_module_level=True)

pytestmark = pytest.mark.slow

COSTLY = {"gemv_kernel", "gemm_kernel", "decode_kernel", "attention_kernel"}


@pytest.fixture
def compiled(monkeypatch, request):
    """Stands in for Triton's compiler and a card. Gives the name of each kernel that it compiles, and the thread."""
    found = []

    def compile(source, **options):
        found.append((source.name, threading.current_thread()))
        return mock.Mock(spec=["run", "function", "packed_metadata", "launch_metadata"])

    monkeypatch.setattr(triton.compiler, "compile", compile)
    monkeypatch.setattr(selection, "_why_triton_unsupported", lambda device: None)
    monkeypatch.setattr(sampler, "FAILED", None)  # Nothing runs, so the logits are whatever memory held.
    # Triton keeps the kernels of each device, and no other test may find these.
    monkeypatch.setitem(offline.CARDS, request.node.nodeid, offline.CARDS["sm_89"])
    with offline.compiling_for(request.node.nodeid), offline.with_flash_attention():
        yield found
    selection._backend.cache_clear(), selection._runs.cache_clear()


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe"])
def test_a_generation_finds_its_costly_kernels_compiled(tmp_path, monkeypatch, compiled, family):
    path = family_file(tmp_path, family)
    monkeypatch.setattr(precompiling, "gpus_in", lambda device_map: ["cuda:0"])
    with mock.patch.object(torch.cuda, "device", contextlib.nullcontext):
        model = load(path, "fast", torch.bfloat16)
    assert COSTLY <= {name for name, _ in compiled}
    assert threading.current_thread() not in {thread for _, thread in compiled}

    compiled.clear()
    monkeypatch.setenv("TORCH_GGUF_BACKEND", "triton")
    model.generate(random_ids(1, 64), max_new_tokens=3)  # to which a GPU pads a short message
    assert compiled and not [name for name, _ in compiled if name in COSTLY]


def test_the_compilers_run_during_the_block_and_their_errors_wait_for_a_launch(tmp_path, monkeypatch, compiled):
    has_started = threading.Event()

    def refuse(source, **options):
        has_started.set()
        raise RuntimeError("no such instruction")

    monkeypatch.setattr(triton.compiler, "compile", refuse)
    x = torch.empty(1, 64, device="meta")
    with compiling([lambda: selection.layer_kernels("triton").rms_norm(x, None, 0.1, 0.0)], gpu=-1):
        assert has_started.wait(600)
    assert not selection.faults


def test_a_kernel_that_compiles_at_its_first_launch_shows_a_line_meanwhile(monkeypatch, compiled):
    is_shown, compile = threading.Event(), triton.compiler.compile

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def flush(self):
            if "Compiling rms_norm_kernel" in self.getvalue():
                is_shown.set()

    def compile_slowly(source, **options):
        assert is_shown.wait(600)
        return compile(source, **options)

    monkeypatch.setattr(triton.compiler, "compile", compile_slowly)
    with contextlib.redirect_stderr(terminal := Terminal()):
        selection.layer_kernels("triton").rms_norm(torch.empty(1, 64), None, 0.1, 0.0)
    assert compiled and terminal.getvalue().endswith(" \r")


def test_a_load_onto_the_cpu_compiles_nothing(tmp_path, compiled):
    load(family_file(tmp_path, "llama"), "fast")
    assert not compiled
