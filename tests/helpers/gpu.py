"""Where the tests of the Triton kernels run: on a GPU, or on CPU tensors with TRITON_INTERPRET=1."""

import functools
import os

import pytest
import torch

from torch_gguf.backends import selection

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def skip_without_triton():
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU; test_triton_interpreted.py runs these tests in the interpreter", allow_module_level=True)


def quicken_interpreter(replace=setattr):
    """It patches Triton's language anew on every call of a helper, which is most of its time. Once a launch will do."""
    from triton.runtime import interpreter

    patch, launch = functools.cache(interpreter._patch_lang), interpreter.GridExecutor.__call__
    replace(interpreter, "_patch_lang", patch)
    replace(interpreter.GridExecutor, "__call__", lambda *a, **k: patch.cache_clear() or launch(*a, **k))


def with_large_tiles():
    """The interpreter's time goes by the number of programs, and a card with wide warps takes few."""
    from helpers import offline

    return offline.standing_in_for(offline.Card(90, multiprocessors=1, lanes=1024))


@pytest.fixture
def on_triton(monkeypatch):
    monkeypatch.setenv("TORCH_GGUF_BACKEND", "triton")
    monkeypatch.setattr(selection, "triton_fault", None)
    torch.manual_seed(0)
    if DEVICE == "cpu":
        quicken_interpreter(monkeypatch.setattr)
        from torch_gguf.backends.triton import launch

        launch.launched.clear()  # The interpreter has one kernel for all shapes, and each test is to meet its proof.
    yield
    selection._backend.cache_clear(), selection._runs_triton.cache_clear(), selection._warn_once.cache_clear()


@pytest.fixture(params=["sm_75", "gfx1100"])
def other_card(request):
    """Chooses kernels and tiles as for a card that has fewer uses for `tl.dot`."""
    from helpers import offline

    if DEVICE != "cpu":
        pytest.skip("a GPU is what it is")
    with offline.standing_in_for(offline.CARDS[request.param][0]._replace(multiprocessors=4)):
        yield


@pytest.fixture
def simulated_graphs(monkeypatch):
    """Without a GPU, `compile` takes its CUDA path on the CPU. Gives the graphs that it captures."""
    from helpers import simulated_cuda

    return simulated_cuda.install(monkeypatch)


# NumPy warns in the interpreter, on NaN and infinity.
marks = [pytest.mark.usefixtures("on_triton"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
