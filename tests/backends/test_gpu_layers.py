"""The fused operators of Triton or Metal against their references in float64, on a GPU or under an emulator."""

import pytest
import torch
from helpers import gpu
from helpers.gpu import DEVICE
from helpers.half_precision import PAIRS, check_half_precision
from helpers.layer_cases import attention_by_definition, delta_inputs, masks, samples, scan_inputs
from helpers.support import relative_error

from torch_gguf.backends import reference_layers, selection
from torch_gguf.ops import layers

gpu.skip_without_gpu()

kernels = selection.layer_kernels(gpu.BACKEND)

pytestmark = gpu.marks

ERROR = {torch.float32: 3e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}
each_dtype = pytest.mark.parametrize("dtype", ERROR, ids=str)
# The interpreter is slow, and float16 takes the same code as bfloat16.
each_width = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.exhaustive)], ids=str
)


def moved(value):
    """On the device, with the same strides and offset."""
    if not torch.is_tensor(value) or DEVICE == "cpu":
        return value
    whole = value.new_empty(0).set_(value.untyped_storage())
    return whole.to(DEVICE).as_strided(value.shape, value.stride(), value.storage_offset())


def run(name, *arguments):
    return getattr(kernels, name)(*map(moved, arguments))


def widened(value):
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


def check(name, *arguments, gradients=0):
    """The kernel, and its backward pass for the first `gradients` inputs."""
    dtype, wide = arguments[0].dtype, list(map(widened, arguments))
    leaves = [each.requires_grad_() for each in wide[:gradients]]
    actual, expected = run(name, *arguments), getattr(reference_layers, name)(*wide)
    assert relative_error(actual, expected) < ERROR[actual.dtype]
    if gradients and gpu.BACKEND == "triton":  # Metal leaves them to autograd.
        grad = torch.randn(actual.shape).to(actual.dtype)
        found = run(f"{name}_backward", grad, *arguments)
        assert {each.dtype for each in found} == {dtype}
        assert max(map(relative_error, found, torch.autograd.grad(expected, leaves, grad.double()))) < ERROR[dtype]
    return actual


@each_dtype
@pytest.mark.parametrize("shape", [(5,), (3, 64), (2, 9, 3, 77), (2, 5120)], ids=str)
def test_rms_norm(dtype, shape):
    x, weight = torch.randn(shape, dtype=dtype), torch.randn(shape[-1], dtype=dtype)
    for gain, offset in [(weight, 0.0), (weight, 1.0), (None, 0.0)]:
        assert check("rms_norm", x.transpose(0, max(len(shape) - 2, 0)), gain, 0.3, offset, gradients=1).dtype == dtype


@each_dtype
@pytest.mark.parametrize("shape", [(30, 202), (2, 1, 2200)], ids=str)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated(dtype, shape, activation):
    check("gated", *(4 * torch.randn(shape, dtype=dtype)).chunk(2, -1), activation, gradients=2)


@gpu.needs_triton
@each_dtype
@pytest.mark.parametrize("shape", [(1, 8, 2048), (5, 3, 700)], ids=str)
def test_mix(dtype, shape):
    check("mix", torch.randn(shape).to(dtype), torch.rand(shape[1::-1]).T)


@gpu.needs_triton
@pytest.mark.parametrize(("slots", "experts"), [(1, 1), (70, 9), (5000, 3)])
def test_slots_are_sorted_by_their_experts(slots, experts):
    from torch_gguf.backends.triton.slots import sorted_slots

    ids = torch.randint(experts, (slots,)).bitwise_and(-2).to(DEVICE)  # so that some experts have none
    order, bounds = sorted_slots(ids, experts)
    assert torch.equal(order, ids.argsort(stable=True))
    assert bounds.tolist() == [int((ids < expert).sum()) for expert in range(experts + 1)]


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_a_gate_at_the_extremes(activation):
    gate = torch.tensor([-1e30, -200, 0, 200, 1e30, torch.inf, torch.nan])
    expected = torch.tensor([0, 0, 0, 200, 1e30, torch.inf, torch.nan])
    torch.testing.assert_close(run("gated", gate, torch.ones(7), activation).cpu(), expected, equal_nan=True)


@each_dtype
@pytest.mark.parametrize(("size", "half"), [(128, 64), (40, 10)])
@pytest.mark.parametrize("angles_per_pair", [1, 2])
def test_rotate(dtype, size, half, angles_per_pair):
    query, key = (torch.randn(2, 5, heads, size, dtype=dtype).transpose(1, 2) for heads in (6, 1))
    cos, sin = torch.randn(2, 2, 1, 5, half * angles_per_pair, dtype=dtype)
    alone = [check("rotate", x, cos, sin, half, False, gradients=1) for x in (query, key)]
    assert all(map(torch.equal, layers.rotate_each([moved(query), moved(key)], moved(cos), moved(sin), half), alone))


@each_width
@pytest.mark.parametrize(("block", "width"), [(32, 96), (64, 1600), (2048, 4096)])
def test_hadamard(dtype, block, width):
    x, signs = torch.randn(2, 3, width).to(dtype).transpose(0, 1), torch.randn(width).sign()
    for arguments in [(signs, block, False), (signs, block, True), (None, block, False)]:
        check("hadamard", x, *arguments)


@pytest.mark.parametrize(
    ("dtype", "cached"), [(torch.float32, torch.float16), (torch.bfloat16, torch.bfloat16)], ids=str
)
@pytest.mark.parametrize("slots", [None, [7], [4, 9, 2]], ids=str)
def test_store(dtype, cached, slots):
    places = torch.tensor(slots or [5, 6])
    states = [torch.randn(2, len(places), 3, size, dtype=dtype).transpose(1, 2) for size in (40, 24)]
    caches = [torch.randn(2, 3, 10, size, dtype=cached) for size in (40, 24)]
    expected = [cache.index_copy(2, places, new.to(cached)) for cache, new in zip(caches, states, strict=True)]
    caches = [moved(cache) for cache in caches]
    targets = caches if slots else [cache[:, :, 5:7] for cache in caches]
    kernels.store(targets, list(map(moved, states)), slots and moved(places))
    assert all(torch.equal(cache.cpu(), values) for cache, values in zip(caches, expected, strict=True))


def check_attention(dtype, heads, key_heads, queries, keys, key_size, value_size):
    query = torch.randn(2, queries, heads, key_size, dtype=dtype).transpose(1, 2)
    key, value = (torch.randn(2, key_heads, keys + 3, size, dtype=dtype)[:, :, 3:] for size in (key_size, value_size))
    for turn, mask in enumerate(masks(2, heads, queries, keys, dtype)):
        for extras in [(None, 0.2, 0.0, mask is None), (torch.randn(heads, dtype=dtype), 0.2, 2.0 * (turn % 2), False)]:
            actual = run("attention", query, key, value, mask, *extras)
            assert actual.dtype == dtype
            assert relative_error(actual, attention_by_definition(query, key, value, mask, *extras)) < ERROR[dtype]


@each_width
@pytest.mark.parametrize(
    "shape",
    [
        (4, 2, 1, 300, 64, 64),
        (7, 1, 2, 390, 80, 24),
        (2, 2, 1, 5, 6, 3),
        (1, 1, 33, 130, 40, 72),
        (2, 1, 70, 70, 16, 16),
    ],
    ids=["split", "split with queries", "small", "prompt after a cache", "prompt"],
)
def test_attention(dtype, shape):
    check_attention(dtype, *shape)


@gpu.needs_metal
@pytest.mark.parametrize("shape", [(1, 1, 1, 4200, 4, 4), (2, 1, 1, 70, 192, 260)], ids=["long splits", "wide heads"])
def test_attention_in_several_passes(shape):
    check_attention(torch.float32, *shape)


def test_attention_without_tensor_cores(other_card):
    check_attention(torch.float32, 3, 1, 2, 300, 24, 16)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("which", range(3))
def test_nan_reaches_the_output_of_attention(queries, which):
    inputs = [torch.randn(1, 2, length, 16) for length in (queries, 300, 300)]
    inputs[which][0, 1, -1, 3] = torch.nan
    out = run("attention", *inputs, None, None, 1.0, 0.0, False)
    assert out[0, -1, 1].isnan().any() and out[:, :, 0].isfinite().all()


@each_dtype
@pytest.mark.parametrize("classes", [3, 64, 9003])
def test_cross_entropy(dtype, classes):
    logits = (3 * torch.randn(6, classes + 1) + torch.tensor([0, 0, -200, 200, 0, 0])[:, None]).to(dtype)[:, 1:]
    logits[1, : classes // 2] = -torch.inf
    labels = torch.tensor([0, classes - 1, classes - 1, 1, -100, 2])
    assert check("cross_entropy", logits, labels, -100, gradients=1).dtype == torch.float32
    logits[0, 1] = torch.nan
    assert run("cross_entropy", logits, labels, -100).isnan().tolist() == [True] + [False] * 5


@each_width
@pytest.mark.parametrize(("channels", "tokens", "taps"), [(300, 21, 4), (37, 1, 4), (20, 2, 3)])
def test_causal_conv(dtype, channels, tokens, taps):
    weight, bias = torch.randn(channels, taps, dtype=dtype), torch.randn(channels, dtype=dtype)
    check("causal_conv", torch.randn(2, channels, tokens, dtype=dtype), weight, None, False, gradients=1)
    whole = torch.randn(2, taps + tokens, channels, dtype=dtype).mT
    expected = check("causal_conv", whole, weight, bias, True, gradients=1)[..., taps:]
    for history in (whole[..., :taps].contiguous(), whole[..., :taps].clone()):
        actual = kernels.causal_conv(*map(moved, (whole[..., taps:], weight, bias)), True, history := moved(history))
        assert torch.equal(actual, expected) and torch.equal(history.cpu(), whole[..., -taps:])


@each_width
@pytest.mark.parametrize(("tokens", "key_size", "value_size"), [(1, 128, 32), (9, 12, 70)])
def test_delta_rule(dtype, tokens, key_size, value_size):
    *inputs, state = delta_inputs(tokens, key_size, value_size, dtype)
    for initial in (None, state):
        out, last = run("delta_rule", *inputs, initial)
        expected = reference_layers.delta_rule(*map(widened, (*inputs, initial)))
        assert relative_error(out, expected[0]) < ERROR[dtype] and relative_error(last, expected[1]) < 3e-6
    state = moved(state)
    assert torch.equal(kernels.delta_rule(*map(moved, inputs), state, True)[0], out)  # in place
    assert torch.equal(state, last)


def check_recurrence_gradients(name, inputs, dtype):
    wide = [each if each is None else each.double().requires_grad_() for each in inputs]
    results = getattr(reference_layers, name)(*wide)
    grads = torch.randn(results[0].shape).to(dtype), torch.randn(results[1].shape)
    expected = torch.autograd.grad(results, [each for each in wide if each is not None], grads)
    found = [each for each in run(f"{name}_backward", *grads, *inputs) if each is not None]
    assert [each.shape for each in found] == [each.shape for each in expected]
    assert max(map(relative_error, found, expected)) < 1e-5


@gpu.needs_triton
@pytest.mark.parametrize(
    ("dtype", "tokens", "key_size", "value_size", "has_state"),
    [
        (torch.bfloat16, 3, 40, 20, True),
        (torch.float32, 5, 8, 6, False),
        pytest.param(torch.float32, 1, 128, 128, True, marks=pytest.mark.exhaustive),
        pytest.param(torch.float16, 70, 16, 16, True, marks=pytest.mark.exhaustive),
    ],
)
def test_delta_rule_backward(dtype, tokens, key_size, value_size, has_state):
    *inputs, state = delta_inputs(tokens, key_size, value_size, dtype)
    check_recurrence_gradients("delta_rule", [*inputs, state if has_state else None], dtype)


@gpu.needs_triton
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.bfloat16, (4, 6, 23, 2, 19, 1)),
        (torch.float32, (3, 70, 1, 1, 12, 12)),  # the first Mamba's
        pytest.param(torch.float16, (1, 2, 64, 1, 128, 1), marks=pytest.mark.exhaustive),
        pytest.param(torch.float32, (70, 2, 3, 1, 5, 1), marks=pytest.mark.exhaustive),
    ],
)
def test_scan(dtype, sizes):
    *inputs, state = scan_inputs(*sizes, dtype)
    expected = reference_layers.scan(*map(widened, (*inputs, state)))
    out = kernels.selective_scan(*map(moved, inputs), last := moved(state.clone()))
    assert max(map(relative_error, (out, last), expected)) < 3e-6
    check_recurrence_gradients("scan", [*inputs, state], torch.float32)
    with pytest.raises(ValueError, match="do not fit"):
        run("scan", *inputs, state[..., 1:])


@gpu.needs_triton
def test_a_head_that_forgets_at_once_has_exact_gradients():
    """Its rate would magnify the rounding in the gradient of the steps."""
    x, steps, _, *rest = scan_inputs(4, 2, 2, 1, 4, 1)
    check_recurrence_gradients("scan", [x, steps + 0.01, torch.tensor([[-1.0], [-3e4]]), *rest], torch.float32)


each_sample = pytest.mark.parametrize("index", range(len(samples())), ids=[sample[0] for sample in samples()])


@each_sample
@pytest.mark.parametrize("trained", [1, 6])
def test_the_operators_have_the_references_gradients(index, trained):
    name, *inputs = map(moved, samples()[index])
    leaves = [each.requires_grad_() for each in inputs[:trained] if torch.is_tensor(each) and each.is_floating_point()]
    found = []
    for backend in (layers, reference_layers):
        out = getattr(backend, name)(*inputs)
        out = out[0] if isinstance(out, tuple) else out
        found.append(
            (out, *torch.autograd.grad(out, leaves, torch.arange(out.numel()).sin().view(out.shape).to(DEVICE)))
        )
    assert max(map(relative_error, *found)) < 1e-5


@each_sample
def test_tensors_that_do_not_fit_together_are_refused(index):
    name, first, second, *rest = map(moved, samples()[index])
    if getattr(kernels, name) is getattr(reference_layers, name):
        pytest.skip("torch's own operators run")
    with pytest.raises(ValueError, match="do not fit"):
        getattr(layers, name)(first, second[:-1] if name == "causal_conv" else second[..., :-1], *rest)


@pytest.mark.parametrize(("name", "dtype"), PAIRS, ids=str)
def test_half_linear(name, dtype):
    check_half_precision(name, dtype, 3, 600, gpu.DEVICE)
