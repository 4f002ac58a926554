"""The backward kernels of recurrent layers on each instruction set, against autograd in float64."""

import pytest
import torch
import torch.nn.functional as F
from helpers.layer_cases import delta_inputs
from helpers.support import relative_error

from torch_gguf.backends import native_layers, reference_layers


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(backward, definition, inputs, bound=1e-5):
    wide = [each if each is None else each.double().requires_grad_() for each in inputs]
    grads = [torch.randn(each.shape) for each in definition(*wide)]
    expected = torch.autograd.grad(definition(*wide), [each for each in wide if each is not None], grads)
    actual = [each for each in backward(*grads, *inputs) if each is not None]
    assert [each.shape for each in actual] == [each.shape for each in expected]
    assert max(map(relative_error, actual, expected)) < bound


def delta_rule_by_definition(query, key, value, log_decay, beta, state):
    query, key = (F.normalize(each, dim=-1).repeat_interleave(2, 2) for each in (query, key))
    state, outputs = value.new_zeros(2, 4, key.shape[3], value.shape[3]) if state is None else state, []
    for q, k, v, decay, rate in zip(*(each.unbind(1) for each in (query, key, value, log_decay, beta)), strict=True):
        state = state * decay.exp()[..., None, None]
        state = state + k[..., None] * (rate[..., None] * (v - (k[..., None] * state).sum(2)))[:, :, None]
        outputs.append((q[..., None] * state).sum(2) * key.shape[3] ** -0.5)
    return torch.stack(outputs, 1), state


@pytest.mark.parametrize(
    ("tokens", "key_size", "value_size", "has_state"), [(1, 8, 6, True), (7, 70, 37, True), (40, 16, 80, False)]
)
def test_delta_rule(isa, tokens, key_size, value_size, has_state):
    *inputs, state = delta_inputs(tokens, key_size, value_size)
    check(native_layers.delta_rule_backward, delta_rule_by_definition, [*inputs, state if has_state else None])


@pytest.mark.parametrize(
    ("tokens", "heads", "channels", "groups", "size", "rates"),
    [(1, 2, 3, 1, 5, 1), (70, 6, 5, 2, 19, 1), (64, 37, 1, 1, 16, 16)],
)
def test_scan(isa, tokens, heads, channels, groups, size, rates):
    x, steps = torch.randn(2, tokens, heads, channels), torch.rand(2, tokens, heads)
    writes, reads = torch.randn(2, 2, tokens, groups, size)
    inputs = x, steps, -3 * torch.rand(heads, rates), writes, reads, torch.randn(2, heads, channels, size)
    check(native_layers.scan_backward, reference_layers.scan, inputs)


@pytest.mark.parametrize(("channels", "tokens", "taps"), [(3, 1, 4), (530, 19, 4), (37, 9, 3)])
@pytest.mark.parametrize("silu", [False, True])
def test_convolution(isa, channels, tokens, taps, silu):
    weight, bias = torch.randn(channels, taps), torch.randn(channels)

    def definition(x):
        out = F.conv1d(F.pad(x, (taps - 1, 0)), weight.double()[:, None], bias.double(), groups=channels)
        return [F.silu(out) if silu else out]

    for x in (torch.randn(2, channels, tokens), torch.randn(2, tokens, channels).mT):
        check(lambda grad, x: native_layers.causal_conv_backward(grad, x, weight, bias, silu), definition, [x])
