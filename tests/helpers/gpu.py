"""Where the tests of the GPU kernels run: on a GPU, or on CPU tensors under an emulator.

TRITON_INTERPRET=1 chooses Triton's interpreter. TORCH_GGUF_EMULATE chooses "metal", or the PTX of a card such as
"sm_89". Without either, the tests need CUDA, ROCm or MPS.
"""

import contextlib
import functools
import os

import pytest
import torch

from torch_gguf.backends import proving, selection

EMULATOR = "interpreter" if os.environ.get("TRITON_INTERPRET") == "1" else os.environ.get("TORCH_GGUF_EMULATE")
DEVICE = "cpu" if EMULATOR else "mps" if torch.backends.mps.is_available() else "cuda"
BACKEND = "metal" if EMULATOR == "metal" or DEVICE == "mps" else "triton"
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")
needs_triton = pytest.mark.skipif(BACKEND != "triton", reason="only the Triton back end does this")
needs_metal = pytest.mark.skipif(BACKEND != "metal", reason="only the Metal back end does this")


def skip_without_gpu():
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU; test_gpu_emulated.py runs these tests under emulators", allow_module_level=True)


def quicken_interpreter(replace=setattr):
    """It patches Triton's language anew on every call of a helper, which is most of its time. Once a launch will do."""
    from triton.runtime import interpreter

    patch, launch = functools.cache(interpreter._patch_lang), interpreter.GridExecutor.__call__
    replace(interpreter, "_patch_lang", patch)
    replace(interpreter.GridExecutor, "__call__", lambda *a, **k: patch.cache_clear() or launch(*a, **k))


def with_large_tiles():
    """The interpreter's time goes by the number of programs, and a card with wide warps takes few."""
    if EMULATOR != "interpreter":
        return contextlib.nullcontext()
    from helpers import offline

    return offline.standing_in_for(offline.Card(90, multiprocessors=1, lanes=1024))


def _emulating(monkeypatch):
    if EMULATOR == "interpreter":
        quicken_interpreter(monkeypatch.setattr)
        proving.launched.clear()  # The interpreter has one kernel for all shapes, and each test is to meet its proof.
    elif EMULATOR == "metal":
        from helpers import metal

        monkeypatch.setattr(torch.mps, "compile_shader", metal.compile_shader)
        monkeypatch.setattr(selection, "_why_metal_unsupported", lambda device: None)
    elif EMULATOR:
        from helpers import ptx

        monkeypatch.setattr(selection, "_why_triton_unsupported", lambda device: None)
        return ptx.running_as(EMULATOR)
    return contextlib.nullcontext()


@pytest.fixture
def on_triton(monkeypatch):
    """Runs a test on the GPU's back end, and forgets afterwards whatever fault that had."""
    if EMULATOR:
        monkeypatch.setenv("TORCH_GGUF_BACKEND", BACKEND)
    monkeypatch.setattr(selection, "faults", {})
    torch.manual_seed(0)
    with _emulating(monkeypatch):
        yield
    selection._backend.cache_clear(), selection._runs.cache_clear(), selection._warn_once.cache_clear()


@pytest.fixture(params=["sm_75", "gfx1100"])
def other_card(request):
    """Chooses kernels and tiles as for a card that has fewer uses for `tl.dot`."""
    if EMULATOR != "interpreter":
        pytest.skip("only the interpreter can be any card")
    from helpers import offline

    with offline.standing_in_for(offline.CARDS[request.param][0]._replace(multiprocessors=4)):
        yield


@pytest.fixture
def simulated_graphs(monkeypatch):
    """Without a GPU, `compile` takes its CUDA path on the CPU. Gives the graphs that it captures."""
    from helpers import simulated_cuda

    return simulated_cuda.install(monkeypatch)


# NumPy warns in the interpreter, on NaN and infinity.
marks = [pytest.mark.usefixtures("on_triton"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
marks.append(pytest.mark.filterwarnings("error:.*much slower"))  # or the next back end would pass a kernel's tests
