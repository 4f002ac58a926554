"""The back ends without kernels, as they behave on a GPU. The meta device stands in: it has no values to wait for."""

import pytest
import torch
from helpers.support import random_blocks, relative_error
from torch.utils._python_dispatch import TorchDispatchMode

from torch_gguf import ops
from torch_gguf.backends import panels, reference
from torch_gguf.formats import FORMATS
from torch_gguf.ops import matmul


def on_device(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def packed(name, *shape):
    return on_device(*shape[:-1], FORMATS[name].row_bytes(shape[-1]), dtype=torch.uint8)


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("tokens", [1, 300])
def test_embeddings_and_experts_never_wait_for_the_ids(monkeypatch, tokens):
    monkeypatch.setenv("TORCH_GGUF_BACKEND", "reference")
    ids, stack = on_device(tokens, 2, dtype=torch.int64), packed("Q4_K", 8, 512, 256)
    assert matmul._embedding(ids, stack[0], "Q4_K", torch.float16).shape == (tokens, 2, 256)
    assert matmul._experts(on_device(tokens, 1, 256), stack, ids, "Q4_K", True).shape == (tokens, 2, 512)
    assert matmul._experts_backward(on_device(tokens, 2, 512), stack, ids, "Q4_K").shape == (tokens, 2, 256)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q6_K"])
def test_the_largest_matrix_of_a_7b_layer_is_one_panel(name):
    counts = []
    for rows in (8, 14336):
        with Launches() as launches:
            reference.linear(on_device(512, 4096), packed(name, rows, 4096), None, FORMATS[name], True)
        counts.append(launches.count)
    assert counts[0] == counts[1] < 40


@pytest.mark.parametrize(
    "ids",
    [
        torch.full((9, 2), 4),
        torch.arange(30).view(10, 3) % 5,
        torch.tensor([[3, 0]]),
        torch.arange(22).view(11, 2) // 7,
    ],
    ids=["all to one", "even", "few", "uneven"],
)
def test_any_routing_fits_the_batches(monkeypatch, ids):
    monkeypatch.setattr(panels, "CPU_PANEL_WEIGHTS", 2 * 6 * 32)
    blocks, x, grad = random_blocks("Q4_0", 5, 6, 32), torch.randn(len(ids), 1, 32), torch.randn(*ids.shape, 6)
    values, format = ops.dequantize(blocks, "Q4_0", torch.float32)[ids], FORMATS["Q4_0"]
    assert relative_error(reference.experts(x, blocks, ids, format, True), (values @ x[..., None])[..., 0]) < 1e-5
    back = reference.experts_backward(grad, blocks, ids, format, True)
    assert relative_error(back, (grad[..., None, :] @ values)[..., 0, :]) < 1e-5
