"""Eager products skip the dispatcher, but never when something there is watching."""

import pytest
import torch
from helpers.support import random_blocks, relative_error
from torch.fx.experimental.proxy_tensor import make_fx

import torch_gguf as tg
from torch_gguf import ops

WEIGHT = tg.GGUFTensor.from_blocks(random_blocks("Q4_0", 5, 64), "Q4_0")
LAYER = tg.QuantLinear.from_weight(WEIGHT)
X, OTHER = torch.randn(2, 3, 64)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_plain_call_goes_straight_to_the_kernel(monkeypatch, mode):
    expected = ops.linear(X, WEIGHT.blocks, None, "Q4_0", False)
    monkeypatch.delattr(ops, "linear")
    with mode():
        assert torch.equal(LAYER(X.clone()), expected)


def test_the_profiler_sees_the_operator():
    with torch.profiler.profile() as profile:
        LAYER(X)
    assert "torch_gguf::linear" in {event.name for event in profile.events()}


def test_a_trace_holds_the_operator():
    assert torch.equal(make_fx(LAYER)(X)(OTHER), LAYER(OTHER))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap():
    assert relative_error(torch.vmap(LAYER)(X), LAYER(X)) < 1e-6


def test_a_lazily_negated_input():
    assert torch.equal(LAYER(torch._neg_view(X)), LAYER(-X))


def test_a_bias_alone_gets_its_gradient():
    layer = tg.QuantLinear.from_weight(WEIGHT, torch.zeros(5))
    layer(X).sum().backward()
    assert layer.bias.grad.tolist() == [len(X)] * 5


def test_the_meta_device():
    assert tg.QuantLinear.from_weight(WEIGHT.to("meta"))(X.to("meta")).shape == (3, 5)
