import pytest
import torch
from helpers.support import random_blocks, relative_error
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from torch_gguf import ops
from torch_gguf.backends import decoders, reference
from torch_gguf.formats import FORMATS

SAMPLE = ("Q4_0", "Q4_K", "Q6_K", "IQ2_XS")
formats = [name if name in SAMPLE else pytest.param(name, marks=pytest.mark.exhaustive) for name in FORMATS]


@pytest.fixture(autouse=True)
def compiled_backend(monkeypatch):
    monkeypatch.setenv("TORCH_GGUF_BACKEND", "compiled")


def check_product(name, tokens, rows, columns):
    blocks, x, bias = random_blocks(name, rows, columns), torch.randn(tokens, columns), torch.randn(rows)
    expected = x @ reference.dequantize(blocks, FORMATS[name], torch.float32).T + bias
    assert relative_error(ops.linear(x, blocks, bias, name, False), expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", formats)
def test_new_shapes_do_not_recompile(name):
    check_product(name, 1, 4, 1024), check_product(name, 9, 4, 1024)
    graphs = counters["stats"]["unique_graphs"]
    for shape in [(1, 7, 512), (2, 144, 768), (3, 2, 512), (5, 33, 256), (40, 300, 8192), (1, 5000, 2048)]:
        check_product(name, *shape)
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.slow
@pytest.mark.parametrize("name", formats)
def test_few_rows_never_store_the_decoded_matrix(name):
    blocks, x = random_blocks(name, 256, 2048), torch.randn(1, 2048)
    ops.linear(x, blocks, None, name, False)
    with torch.profiler.profile(profile_memory=True) as profile:
        ops.linear(x, blocks, None, name, False)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 0 < allocated < 256 * 2048 * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", [n if n == "Q4_K" else pytest.param(n, marks=pytest.mark.exhaustive) for n in FORMATS])
def test_experts_of_any_shape_share_their_graphs(name):
    graphs = []
    for count, rows, columns, tokens, slots in [
        (4, 6, 768, 1, 2),
        (3, 5, 512, 40, 2),
        (7, 9, 1024, 3, 3),
        (2, 4, 512, 9, 2),
    ]:
        blocks, x = random_blocks(name, count, rows, columns), torch.randn(tokens, 1, columns)
        ids = torch.randint(count, (tokens, slots))
        expected = reference.experts(x, blocks, ids, FORMATS[name], False)
        assert relative_error(ops.experts(x, blocks, ids, name, False), expected) < 1e-5
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[1] == graphs[-1]


@pytest.mark.parametrize("name", FORMATS)
def test_decoders_use_no_64_bit_types(name):
    """MPS has no float64."""
    seen = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            seen.add(getattr(result, "dtype", torch.uint8))
            return result

    blocks, format = random_blocks(name, 2, FORMATS[name].block_size), FORMATS[name]
    with Record():
        decoders.decode(blocks, format, decoders.table_on(blocks.device, format))
    assert max(dtype.itemsize for dtype in seen) == 4


@pytest.mark.slow
def test_runs_inside_a_compiled_function():
    blocks, x = random_blocks("Q4_0", 6, 64), torch.randn(1, 64)
    outer = torch.compile(lambda x: ops.linear(x, blocks, None, "Q4_0", False), fullgraph=True, backend="aot_eager")
    assert relative_error(outer(x), x @ reference.dequantize(blocks, FORMATS["Q4_0"], torch.float32).T) < 1e-5
