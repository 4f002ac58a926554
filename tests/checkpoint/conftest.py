import pytest
import torch

from torch_gguf.tensor import fallback


@pytest.fixture(autouse=True)
def stays_packed():
    torch.manual_seed(0)
    fallback._warned.clear()
    yield
    assert not fallback._warned
