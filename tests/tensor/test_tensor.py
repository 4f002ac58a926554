import copy
import io
import pickle
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers.support import random_blocks, relative_error

from torch_gguf.nn import QuantLinear
from torch_gguf.tensor import GGUFTensor, fallback

dequantizes = pytest.mark.filterwarnings("ignore:.*dequantizes the whole")


@pytest.fixture(autouse=True)
def stays_packed(request):
    fallback._warned.clear()
    yield
    assert request.node.get_closest_marker("filterwarnings") or not fallback._warned


@pytest.fixture(params=["grad mode", "inference mode", "made before inference mode"])
def w(request):
    earlier = weight()
    with torch.inference_mode(request.param != "grad mode"):
        yield weight() if request.param == "inference mode" else earlier


def weight(*shape, name="Q4_K", seed=0, **options):
    return GGUFTensor.from_blocks(random_blocks(name, *(shape or (12, 512)), seed=seed), name, **options)


def assert_same(actual, expected):
    assert isinstance(actual, GGUFTensor)
    assert (actual.format, actual.dtype, actual.precision) == (expected.format, expected.dtype, expected.precision)
    assert torch.equal(actual.dequantize(), expected.dequantize())


def test_shows_its_logical_shape_and_packed_size():
    w = weight(dtype=torch.bfloat16, precision="fast")
    assert (w.shape, w.dtype, w.format.name, w.precision) == ((12, 512), torch.bfloat16, "Q4_K", "fast")
    assert (w.nbytes, w.data_ptr()) == (12 * 2 * 144, w.blocks.data_ptr())
    assert type(w.dequantize()) is torch.Tensor and w.dequantize().dtype == torch.bfloat16
    assert repr(w) == "GGUFTensor(Q4_K, shape=(12, 512), dtype=torch.bfloat16, device='cpu', precision='fast')"


@pytest.mark.parametrize(
    ("blocks", "options", "message"),
    [
        (torch.zeros(2, 18), {}, "uint8"),
        (torch.zeros(2, 19, dtype=torch.uint8), {}, "multiple of 18 bytes"),
        (torch.zeros((), dtype=torch.uint8), {}, "row_bytes"),
        (torch.zeros(2, 18, dtype=torch.uint8), {"format": "Q4_9"}, "unknown block format 'Q4_9'"),
        (torch.zeros(2, 18, dtype=torch.uint8), {"dtype": torch.int8}, "dtype must be"),
        (torch.zeros(2, 18, dtype=torch.uint8), {"precision": "quick"}, "'exact' or 'fast'"),
    ],
)
def test_refuses_bad_blocks(blocks, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GGUFTensor.from_blocks(blocks, **{"format": "Q4_0", **options})


PRODUCTS = {
    "linear": lambda x, w: F.linear(x, w),
    "linear with bias": lambda x, w: F.linear(x, weight=w, bias=x[0, 0, :12]),
    "linear with broadcast bias": lambda x, w: F.linear(x, w, x[0, :1, :12]),
    "vector": lambda x, w: F.linear(x[0, 0], w),
    "matmul": lambda x, w: x @ w.T,
    "strided matmul": lambda x, w: torch.matmul(x.transpose(0, 1), w.t()),
    "untransposed": lambda x, w: x[..., :12] @ w,
    "on the left": lambda x, w: w @ x.mT,
    "mv": lambda x, w: torch.mv(w, x[0, 0]),
    "mm": lambda x, w: torch.mm(x[0], w.mT),
    "addmm": lambda x, w: torch.addmm(x[1, 0, :12], x[0], w.T),
    "scaled addmm": lambda x, w: torch.addmm(x[1, :, :12], x[0], w.T, beta=3, alpha=2),
    "some rows": lambda x, w: F.linear(x, w[1::2]),
}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_products_and_their_gradients_match_dense(product):
    w, x = weight(), torch.randn(2, 3, 512, requires_grad=True)
    actual, expected = product(x, w), product(x, w.dequantize())
    assert type(actual) is torch.Tensor and relative_error(actual, expected) < 1e-5
    grad = torch.randn_like(expected)
    assert relative_error(*(torch.autograd.grad(y, x, grad)[0] for y in (actual, expected))) < 1e-5
    with torch.inference_mode():
        assert torch.equal(product(x, w), actual)


@pytest.mark.parametrize(("precision", "bound"), [("exact", 1e-5), ("fast", 0.02)])
def test_backward_keeps_only_packed_bytes(precision, bound):
    w, x, saved = weight(precision=precision), torch.randn(3, 512, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = F.linear(x, w)
    assert [t.data_ptr() for t in saved] == [w.blocks.data_ptr()]
    y.backward(grad := torch.randn(3, 12))
    assert relative_error(x.grad, grad @ w.dequantize()) < bound


def test_second_derivatives(monkeypatch):
    monkeypatch.delenv("TORCH_GGUF_BACKEND", raising=False)
    w, x = weight(3, 32, name="Q8_0").double(), torch.randn(2, 32, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: F.linear(x, w) ** 2, x)


def test_embedding(w):
    w, ids = w.half(), torch.tensor([[3, 0], [11, 3]])
    assert torch.equal(F.embedding(ids, w, padding_idx=0), w.dequantize()[ids])
    for bad in (12, -1):
        with pytest.raises(IndexError, match=f"index {bad} is out of range"):
            F.embedding(torch.tensor([0, bad]), w)


@pytest.mark.parametrize("product", [F.linear, lambda x, w: x @ w.T, lambda x, w: torch.mm(x, w.T)])
def test_autocast(product):
    w, x = weight(), torch.randn(3, 512, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = product(x, w)
    assert y.dtype == torch.bfloat16 and relative_error(y, x @ w.dequantize().T) < 1e-2
    y.sum().backward()
    assert relative_error(x.grad, w.dequantize().sum(0).expand(3, -1)) < 1e-2


ROW_OPERATIONS = {
    "row": lambda w: w[3],
    "slice": lambda w: w[2:9:3],
    "slice with all columns": lambda w: w[2:9, :],
    "list": lambda w: w[[5, -1, 5]],
    "mask": lambda w: w[torch.arange(12) % 3 == 0],
    "index_select": lambda w: w.index_select(0, torch.tensor([4, 1])),
    "narrow": lambda w: w.narrow(0, 1, 4),
    "chunk": lambda w: w.chunk(3)[1],
    "split": lambda w: w.split([2, 10])[1],
    "cat": lambda w: torch.cat([w[6:], w[:2]]),
    "stack": lambda w: torch.stack([w[6:], w[:6]]),
    "unbind": lambda w: w.view(3, 4, -1).unbind(1)[2],
    "head permutation": lambda w: w.reshape(2, 3, 2, 512).swapaxes(1, 2).reshape(12, 512),
    "squeeze": lambda w: w[None].squeeze(0),
    "expand": lambda w: w.expand(2, -1, -1),
    "transpose": lambda w: w.T,
    "transpose twice": lambda w: w.T.T[1],
    "transposed stack": lambda w: w.view(3, 4, 512).permute(1, 2, 0),
    "contiguous": lambda w: w[::2].contiguous(),
    "cast": lambda w: w.to(torch.bfloat16),
    "half": lambda w: w.T.half(),
    "data": lambda w: w.data,
}


@pytest.mark.parametrize("operation", ROW_OPERATIONS.values(), ids=ROW_OPERATIONS)
def test_row_operations_stay_packed(operation, w):
    actual, expected = operation(w), operation(w.dequantize())
    assert isinstance(actual, GGUFTensor) and (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(actual.dequantize(), expected)


READS = {
    "sum": lambda w: w.sum(1),
    "arithmetic": lambda w: 2 * w + w,
    "norm": lambda w: torch.linalg.norm(w, dim=1),
    "columns": lambda w: w[:, 3:40],
    "element": lambda w: w[2, 7],
    "elements": lambda w: w[[1, 2], [3, 4]],
    "flatten": lambda w: w.flatten(),
    "transposed copy": lambda w: w.T.contiguous(),
    "row of transpose": lambda w: w.T[5],
    "integers": lambda w: w.to(torch.int32),
    "two formats": lambda w: torch.cat([w, weight(name="Q6_K")]),
    "both packed": lambda w: w @ w.T,
    "view times packed": lambda w: torch.mm(w[:, :12], w),
    "copy out": lambda w: torch.empty(12, 512).copy_(w),
    "list": lambda w: torch.tensor(w.tolist()),
    "array": lambda w: torch.tensor(w.numpy()),
    "array of a view": lambda w: torch.tensor(w[:, :2].numpy()),
}


@dequantizes
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_other_reads_see_the_values(read, w):
    torch.testing.assert_close(read(w), read(w.dequantize()), rtol=1e-4, atol=1e-4)


@dequantizes
def test_a_dequantizing_read_warns_once():
    w = weight()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        w.sum(), w.sum(), weight(seed=1).sum()
    assert [str(warning.message).split()[0] for warning in caught] == ["aten.sum"]


WRITES = {
    "add_": lambda w: w.add_(1),
    "merge": lambda w: w.data.__iadd__(torch.ones(12, 512)),
    "zero_": lambda w: w.zero_(),
    "copy_ of dense": lambda w: w.copy_(torch.ones(12, 512)),
    "copy_ of another format": lambda w: w.copy_(weight(name="Q4_0")),
    "out": lambda w: torch.add(torch.ones(12, 512), 1, out=w),
    "row": lambda w: w.__setitem__(0, 1.0),
    "rows": lambda w: w.__setitem__([0, 1], 1.0),
    "column": lambda w: w.__setitem__((slice(None), 0), 1.0),
    "flat view": lambda w: w.view(-1).zero_(),
    "view of a view": lambda w: w[:, :8][0].mul_(2),
    "split columns": lambda w: w.split(8, 1)[0].zero_(),
    "transpose": lambda w: w.T.fill_(1),
    "foreach": lambda w: torch._foreach_add_([w], 1.0),
    "init": lambda w: torch.nn.init.normal_(w),
    "dense data": lambda w: setattr(w, "data", torch.ones(12, 512)),
    "max_norm": lambda w: F.embedding(torch.tensor([0]), w, max_norm=1.0),
    "array": lambda w: w.numpy().fill(0),
}


@dequantizes
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_raise_and_change_nothing(write, w):
    with pytest.raises((RuntimeError, ValueError), match=r"GGUFTensor|read-only"):
        write(w)
    assert_same(w, weight())


def test_packed_writes_really_write():
    w, other = weight(), weight(seed=1)
    w[2:4] = other[:2]
    assert_same(w, torch.cat([weight()[:2], other[:2], weight()[4:]]))
    assert_same(w.copy_(other), other)
    w.data = other = weight(3, 64, name="Q8_0", dtype=torch.float16)
    assert w.shape == (3, 64)
    assert_same(w, other)


@pytest.mark.parametrize("duplicate", [torch.clone, copy.deepcopy, lambda w: w.to("cpu", copy=True)])
def test_copies_own_their_bytes(duplicate):
    w = weight(precision="fast")
    twin = duplicate(w)
    w.copy_(weight(seed=1))
    assert_same(twin, weight(precision="fast"))


def test_a_cast_copies_no_bytes_and_loses_nothing():
    w = weight()
    assert w.half().data_ptr() == w.data_ptr()
    assert_same(w.half().float(), w)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("round_trip", [saved_and_loaded, lambda w: pickle.loads(pickle.dumps(w)), copy.deepcopy])
def test_round_trips(round_trip):
    w = weight(dtype=torch.bfloat16, precision="fast")
    for original in (w, w.T, w[3:7], torch.nn.Parameter(w, requires_grad=False)):
        assert_same(restored := round_trip(original), original)
        assert isinstance(restored, torch.nn.Parameter) == isinstance(original, torch.nn.Parameter)


def test_opens_the_first_pickled_form():
    sample = torch.load(Path(__file__).parents[1] / "data" / "pickle_v1.pt", weights_only=True)
    w = sample["weight"]
    assert (w.format.name, w.shape, w.dtype, w.precision) == ("Q4_0", (2, 32), torch.bfloat16, "fast")
    assert isinstance(w, torch.nn.Parameter) and torch.equal(w.dequantize(), sample["values"])
    assert torch.equal(sample["transposed"].dequantize(), sample["values"].T)


def test_refuses_a_later_pickled_form():
    rebuild, (version, *state) = weight().__reduce_ex__(2)
    with pytest.raises(ValueError, match="upgrade torch_gguf"):
        rebuild(version + 1, *state)


def test_layer_matches_dense_and_trains_its_bias():
    w, x = weight(), torch.randn(5, 512)
    layer = QuantLinear.from_weight(w, bias := torch.randn(12))
    assert isinstance(layer, torch.nn.Linear) and (layer.in_features, layer.out_features) == (512, 12)
    assert not layer.weight.requires_grad and "format=Q4_K" in repr(layer)
    assert relative_error(layer(x), F.linear(x, w.dequantize(), bias)) < 1e-5
    layer(x).sum().backward()
    assert torch.equal(layer.bias.grad, torch.full((12,), 5.0))
    with pytest.raises(ValueError, match="bias of"):
        QuantLinear.from_weight(w, bias[:3])
    with pytest.raises(TypeError, match="must be a GGUFTensor"):
        QuantLinear.from_weight(w.dequantize())


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict(assign):
    source, target = (QuantLinear.from_weight(weight(seed=seed), torch.randn(12)) for seed in (0, 1))
    target.load_state_dict(saved_and_loaded(source.state_dict()), assign=assign)
    assert_same(target.weight, source.weight)
    with pytest.raises(RuntimeError, match="would write to a GGUFTensor"):
        target.load_state_dict(torch.nn.Linear(512, 12).state_dict())


def tied_model():
    head = QuantLinear.from_weight(weight(), torch.randn(12))
    embedding = torch.nn.Embedding(12, 512)
    embedding.weight = head.weight
    return torch.nn.Sequential(embedding, head)


def test_moving_a_model_keeps_it_packed_and_tied():
    model = copy.deepcopy(tied_model()).to(torch.bfloat16).share_memory()
    assert model[0].weight is model[1].weight and model[0].weight.is_shared()
    assert_same(model[0].weight, weight(dtype=torch.bfloat16))
    assert model(torch.tensor([1])).dtype == torch.bfloat16
    assert model.to("meta")(torch.tensor([1], device="meta")).shape == (1, 12)


def test_accelerate_can_move_a_parameter():
    from accelerate.utils import set_module_tensor_to_device

    layer = QuantLinear.from_weight(weight())
    set_module_tensor_to_device(layer, "weight", "meta")
    assert layer.weight.blocks.is_meta
    set_module_tensor_to_device(layer, "weight", "cpu", weight(seed=1))
    assert isinstance(layer.weight, torch.nn.Parameter)
    assert_same(layer.weight, weight(seed=1))


def test_a_model_compiles_whole_and_can_then_be_cast():
    model, ids = tied_model(), torch.tensor([[1, 5, 2]])
    compiled = torch.compile(model, fullgraph=True)
    assert torch.equal(compiled(ids), model(ids))
    model.to(torch.bfloat16)
    assert_same(model[0].weight, weight(dtype=torch.bfloat16))
    assert torch.equal(compiled(ids), model(ids))


@pytest.mark.parametrize("dynamic", [False, True])
def test_products_compile_with_gradients(dynamic):
    def products(x, w):
        return torch.cat([product(x, w).flatten() for product in PRODUCTS.values()])

    torch.compiler.reset()
    w, x = weight(), torch.randn(2, 3, 512, requires_grad=True)
    actual = torch.compile(products, fullgraph=True, dynamic=dynamic, backend="aot_eager")(x, w)
    expected = products(x, w.dequantize())
    assert relative_error(actual, expected) < 1e-5
    assert relative_error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (actual, expected))) < 1e-5
