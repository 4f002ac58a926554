"""A Llama layer's kernels at real widths, compiled for real cards and run as PTX, against float64."""

import pytest
import torch
from helpers.layer_cases import attention_by_definition
from helpers.support import random_blocks, relative_error

from torch_gguf.backends import reference, reference_layers
from torch_gguf.formats import FORMATS

pytest.importorskip("triton")

from helpers import ptx

from torch_gguf.backends import triton as backend
from torch_gguf.backends.triton import layers

if backend.INTERPRETED or torch.cuda.is_available():
    pytest.skip("CPU tensors stand in for a GPU's", allow_module_level=True)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*much slower")]

DTYPES = {"sm_75": torch.float16, "sm_89": torch.bfloat16, "sm_90": torch.bfloat16}  # a model's default on each


def layer(name, *shape):
    """As a back end takes it, and its values."""
    blocks = random_blocks(name, *shape)
    values = reference.dequantize(blocks.flatten(0, -2), FORMATS[name], torch.float64).view(shape)
    return (blocks, None, FORMATS[name]), values


def linear(new, name, tokens, rows, columns):
    (weight, values), x = layer(name, rows, columns), new(tokens, columns)
    return lambda: backend.linear(x, *weight, True), x.double() @ values.T


def backward(new, name, tokens, rows, columns):
    ((blocks, _, format), values), grad = layer(name, rows, columns), new(tokens, rows)
    return lambda: backend.linear_backward(grad, blocks, format, True), grad.double() @ values


def gate_and_up(new):
    (gate, gates), (up, ups), x = layer("Q4_K", 9, 4096), layer("Q4_0", 9, 4096), new(1, 4096) / 64
    expected = reference_layers.gated(*((x.double() @ each.T).to(x.dtype).double() for each in (gates, ups)), "silu")
    return lambda: backend.gated_linear(x, gate, up, "silu"), expected


def expert_past_2_gib(new):
    """Nearly all of the stack's memory stays untouched."""
    ((last, _, format), values), x = layer("Q8_0", 8, 2048), new(1, 1, 2048)
    stack = torch.empty(2**31 // last.numel() + 2, *last.shape, dtype=torch.uint8)
    stack[-1], ids = last, torch.tensor([[len(stack) - 1]])
    return lambda: backend.experts(x, stack, ids, format, True), x.double() @ values.T


def attention(new, queries, keys):
    query, (key, value) = new(1, queries, 4, 128).transpose(1, 2), new(2, 1, 1, keys, 128)
    mask = (torch.arange(keys) < 300)[None, None, None] if queries == 1 else None
    arguments = query, key, value, mask, None, 0.09, 0.0, queries > 1
    return lambda: layers.attention(*arguments), attention_by_definition(*arguments)


def norm(new):
    x, weight = new(3, 4096), new(4096)
    return lambda: layers.rms_norm(x, weight, 1e-5, 0.0), reference_layers.rms_norm(x.double(), weight, 1e-5, 0.0)


def rotation(new):
    x, (cos, sin) = new(1, 3, 5, 128).transpose(1, 2), new(2, 1, 1, 3, 128)
    return lambda: layers.rotate(x, cos, sin, 64, False), reference_layers.rotate(x.double(), cos, sin, 64, False)


# Each piece of work, and the cards on which it runs outside the exhaustive tests.
WORK = [
    ((linear, "Q4_K", 1, 13, 4096), "sm_90"),
    ((linear, "Q6_K", 1, 5, 14336), "sm_89"),
    ((linear, "Q8_0", 6, 9, 5120), "sm_75"),  # Its last tiles of rows and of tokens repeat some.
    ((linear, "Q4_0", 21, 70, 1024), "sm_89 sm_90"),
    ((linear, "Q4_K", 130, 7, 4096), "sm_75"),
    ((linear, "Q6_K", 100, 130, 1280), ""),
    ((linear, "Q6_K", 5, 9, 512), "sm_89"),
    ((backward, "Q4_K", 40, 200, 512), ""),
    ((gate_and_up,), "sm_89"),
    ((linear, "Q5_K", 11, 37, 2816), "sm_89"),
    ((expert_past_2_gib,), "sm_90"),
    ((attention, 1, 400), "sm_75 sm_90"),
    ((attention, 21, 21), "sm_89"),
    ((norm,), "sm_90"),
    ((rotation,), "sm_75"),
]


@pytest.mark.parametrize(
    ("card", "work"),
    [
        pytest.param(
            card,
            work,
            marks=() if card in sampled else pytest.mark.exhaustive,
            id="-".join([card, work[0].__name__, *map(str, work[1:])]),
        )
        for work, sampled in WORK
        for card in DTYPES
    ],
)
def test_compiled_code_is_right_and_repeats(card, work):
    """The second call goes straight to the launcher."""
    torch.manual_seed(0)
    run, expected = work[0](lambda *shape: torch.randn(shape).to(DTYPES[card]), *work[1:])
    with ptx.running_as(card):
        first, second = run(), run()
    assert relative_error(first, expected) < torch.finfo(first.dtype).eps / 2 and torch.equal(first, second)


def test_formats_in_one_launch_keep_their_own_code():
    """As Q, K and V in Q4_K_M. This is a test of its own, so that the samples under every Triton have it."""
    (q, k, v), x = (layer("Q4_K", 21, 512), layer("Q4_K", 17, 512), layer("Q6_K", 18, 512)), torch.randn(5, 512)
    for tokens, fast in (1, True), (1, False), (5, True):
        with ptx.running_as("sm_89"):
            found = torch.cat(backend.linears(some := x[:tokens].bfloat16(), [q[0], k[0], v[0]], fast), -1)
        assert relative_error(found, some.double() @ torch.cat([q[1], k[1], v[1]]).T) < 2**-8
