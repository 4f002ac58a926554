import pytest
import torch
import torch._inductor.config
from helpers.support import random_blocks, relative_error

from torch_gguf import ops
from torch_gguf.backends import native, reference
from torch_gguf.formats import FORMATS

STACK = random_blocks("Q4_0", 3, 5, 64)
DENSE = reference.dequantize(STACK.flatten(0, 1), FORMATS["Q4_0"], torch.float32).view(3, 5, 64)
MATRIX = STACK[0]
IDS = torch.tensor([[2, 0], [1, 1], [0, 2], [2, 1]])


def floats(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.fixture(params=["native", "compiled", "reference"])
def backend(request, monkeypatch):
    if request.param == "native" and (reason := native.unavailable_reason()):
        pytest.skip(reason)
    monkeypatch.setenv("TORCH_GGUF_BACKEND", request.param)


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (ops.dequantize, (STACK, "Q4_0", torch.bfloat16)),
        (ops.embedding, (IDS, MATRIX, "Q4_0", torch.float32)),
        (ops.linear, (floats(2, 3, 64), MATRIX, floats(5), "Q4_0", True)),
        (ops.linear, (floats(64, 2).T.detach(), MATRIX, None, "Q4_0", False)),
        (ops.linear_backward, (floats(3, 5), MATRIX, "Q4_0")),
        (ops.experts, (floats(4, 1, 64), STACK, IDS, "Q4_0", False)),
        (ops.experts_backward, (floats(4, 2, 5), STACK, IDS, "Q4_0")),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_opcheck(op, args):
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("slots", [1, 2])
def test_experts_and_their_gradient(slots, backend):
    x, grad = floats(4, slots, 64), torch.randn(4, 2, 5)
    actual, expected = ops.experts(x, STACK, IDS.int(), "Q4_0", False), (DENSE[IDS] @ x[..., None])[..., 0]
    assert relative_error(actual, expected) < 1e-5
    assert relative_error(*(torch.autograd.grad(y, x, grad)[0] for y in (actual, expected))) < 1e-5


def test_strided_arguments_and_autocast_change_nothing(backend):
    x, bias = torch.randn(64, 18).T[::2], torch.randn(6)[::2]
    with torch.autocast("cpu", torch.bfloat16):
        actual = ops.linear(x, MATRIX[::2], bias, "Q4_0", False)
    assert relative_error(actual, x @ DENSE[0, ::2].T + bias) < 1e-5


def test_empty_arguments():
    bias = torch.randn(5)
    assert ops.linear(torch.empty(0, 64), MATRIX, bias, "Q4_0", True).shape == (0, 5)
    assert ops.linear(torch.ones(2, 64), MATRIX[:0], None, "Q4_0", True).shape == (2, 0)
    assert torch.equal(ops.linear(torch.empty(1, 0), MATRIX[:, :0], bias, "Q4_0", True), bias[None])
    assert torch.equal(ops.linear_backward(torch.empty(2, 0), MATRIX[:0], "Q4_0"), torch.zeros(2, 64))
    assert ops.dequantize(MATRIX[:0], "Q4_0", torch.float32).shape == (0, 64)
    assert ops.embedding(IDS[:0], MATRIX, "Q4_0", torch.float32).shape == (0, 2, 64)
    assert ops.experts(torch.empty(0, 1, 64), STACK, IDS[:0], "Q4_0", True).shape == (0, 2, 5)


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        (ops.dequantize, (MATRIX[:, :20], "Q4_0", torch.float32), "multiple of 18 bytes"),
        (ops.dequantize, (MATRIX.int(), "Q4_0", torch.float32), "must be uint8"),
        (ops.dequantize, (MATRIX, "Q3", torch.float32), "unknown block format"),
        (ops.linear, (torch.ones(2, 32), MATRIX, None, "Q4_0", True), "takes 64"),
        (ops.linear, (torch.ones(2, 64).int(), MATRIX, None, "Q4_0", True), "not torch.int32"),
        (ops.linear, (torch.ones(2, 64), STACK, None, "Q4_0", True), "with 2 dimensions"),
        (ops.linear, (torch.ones(2, 64), MATRIX, torch.ones(4), "Q4_0", True), "the bias must be"),
        (ops.linear, (torch.ones(2, 64), MATRIX.to("meta"), None, "Q4_0", True), "on device meta but its input is on"),
        (ops.linear_backward, (torch.ones(2, 64), MATRIX, "Q4_0"), "takes 5"),
        (ops.embedding, (IDS.float(), MATRIX, "Q4_0", torch.float32), "ids must be int64"),
        (ops.embedding, (IDS + 3, MATRIX, "Q4_0", torch.float32), "index 5 is out of range"),
        (ops.experts, (torch.ones(4, 1, 64), STACK, IDS + 1, "Q4_0", True), "index 3 is out of range"),
        (ops.experts, (torch.ones(4, 3, 64), STACK, IDS, "Q4_0", True), "slots or 1"),
        (ops.experts_backward, (torch.ones(4, 2, 5), STACK, IDS - 1, "Q4_0"), "index -1 is out of range"),
    ],
)
def test_bad_arguments_are_named(op, args, message):
    with pytest.raises((TypeError, ValueError, IndexError, RuntimeError), match=message):
        op(*args)


def shrunk(tensor, share):
    whole = torch.stack([tensor, tensor])
    view = whole[1]
    whole.untyped_storage().resize_(int(whole.nbytes * share))
    return view


@pytest.mark.parametrize("share", [0, 0.99])
@pytest.mark.parametrize(
    ("op", "args"),
    [
        (ops.dequantize, (MATRIX, "Q4_0", torch.float32)),
        (ops.embedding, (IDS, MATRIX, "Q4_0", torch.float32)),
        (ops.linear, (torch.ones(2, 64), MATRIX, torch.ones(5), "Q4_0", True)),
        (ops.linear_backward, (torch.ones(2, 5), MATRIX, "Q4_0")),
        (ops.experts, (torch.ones(4, 1, 64), STACK, IDS, "Q4_0", True)),
        (ops.experts_backward, (torch.ones(4, 2, 5), STACK, IDS, "Q4_0")),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_freed_memory_is_never_read(op, args, share):
    for index in [index for index, arg in enumerate(args) if torch.is_tensor(arg)]:
        with pytest.raises(RuntimeError, match="freed"):
            op(*args[:index], shrunk(args[index], share), *args[index + 1 :])
