"""Triton's sampler against the definition in torch, which `test_sampling.py` compares with transformers."""

import pytest
import torch
from helpers import gpu
from helpers.gpu import DEVICE

from torch_gguf.backends import sampling
from torch_gguf.backends.sampling import DRAW_BITS, Rules, State

gpu.skip_without_gpu()
pytestmark = [*gpu.marks, gpu.needs_triton]

BATCH = 3 if gpu.EMULATOR else 64
RULES = {
    "greedy": Rules(penalty=1.3, bans=torch.tensor([[4100, 9999], [7, 1], [999_999, 9999]])),
    "model card": Rules(penalty=1.05, temperature=0.7, top_k=20, top_p=0.8, min_p=0.05),
    "default": Rules(temperature=1.0, top_k=50),
    "more than the groups": Rules(0.5, torch.arange(BATCH) * 30, temperature=2.0, top_k=300, top_p=0.5),
    "one token": Rules(temperature=1.0, top_k=9, top_p=0.0),
}


def some_logits(kind, vocabulary):
    logits = torch.randn(BATCH, vocabulary) * 3 - (20 if kind == "negative" else 0)
    logits[:, 4100 % vocabulary] = logits.max()
    if kind == "sparse":
        logits[:, 12:] = -torch.inf
    return {"tied": logits.round().bfloat16(), "equal": torch.zeros_like(logits).half()}.get(kind, logits)


@pytest.mark.parametrize("vocabulary", [40, 4133, pytest.param(262_144, marks=gpu.needs_gpu)])
@pytest.mark.parametrize("kind", ["peaked", "negative", "sparse", "tied", "equal"])
@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
def test_the_same_draws_give_the_definitions_tokens(rules, kind, vocabulary):
    logits, history = some_logits(kind, vocabulary), 2100  # which is more than a program reads at once
    sequences = torch.cat([torch.randint(vocabulary, (BATCH, history)), torch.full((BATCH, 3), -1)], 1)
    sequences[:, history - 1] = logits.argmax(1)
    zeros, draws = torch.zeros(BATCH, dtype=torch.int64), torch.randint(1 << DRAW_BITS, (7, BATCH))
    expected = State(zeros[:, None].clone(), sequences, torch.tensor([history]), zeros, draws)
    rules = rules._replace(ends=torch.tensor([3, 4100]), padding=5)
    found = State(*(each.to(DEVICE, copy=True) for each in expected))
    there = Rules(*(each.to(DEVICE) if torch.is_tensor(each) else each for each in rules))
    call = sampling.sampling_call(found, there, logits.to(DEVICE))
    assert call.func is not sampling.sample
    for _ in range(2):
        call(), sampling.sample(expected, rules, logits)
    assert all(torch.equal(ours.cpu(), theirs) for ours, theirs in zip(found, expected, strict=True))
