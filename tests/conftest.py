import gc
import os
from pathlib import Path

import pytest

# There is a worker on every core, so torch's idle threads must sleep rather than spin. It reads this when imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from helpers.gpu import on_triton, other_card, simulated_graphs  # noqa: F401


@pytest.fixture(scope="session")
def reference_data():
    """The folder with ggml's decoded blocks and llama.cpp's conversions of tiny models."""
    folder = os.environ.get("TORCH_GGUF_TEST_DATA")
    if not folder:
        pytest.skip("TORCH_GGUF_TEST_DATA does not name the folder of reference data")
    return Path(folder)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all of torch and transformers again.
    gc.set_threshold(50_000)  # Building a model makes many objects, and little garbage.


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        from torch_gguf.backends import native  # only now, since it imports torch

        metafunc.parametrize("isa", [] if native.unavailable_reason() else native.instruction_sets(), indirect=True)


@pytest.fixture
def isa(request, monkeypatch):
    """Runs a test on each instruction set that this processor has."""
    monkeypatch.setenv("TORCH_GGUF_ISA", request.param)
    return request.param


@pytest.fixture
def eager_calls(monkeypatch):
    """The packed linear layers that Python has called, which a replay does not."""
    import torch_gguf as tg

    calls, first_step = [], tg.nn.shared_result  # A patch of the class would keep the layers from being replayed.
    monkeypatch.setattr(tg.nn, "shared_result", lambda layer, x: calls.append(layer) or first_step(layer, x))
    return calls


@pytest.fixture(autouse=True)
def same_random_numbers():
    """Or a test's inputs would depend on which tests its worker ran before."""
    import torch

    torch.default_generator.manual_seed(0)
