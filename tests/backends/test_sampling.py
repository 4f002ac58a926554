"""The sampler against transformers' own processors, on the CPU kernel, in Triton and in torch."""

import pytest
import torch
import transformers as hf
from helpers import gpu

from torch_gguf.backends import extension, native, sampling
from torch_gguf.backends.sampling import DRAW_BITS, FAILED, Rules, State

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SEEN = [3, 7, 3, 250]
DRAWS = 4000
HAS_TRITON = gpu.BACKEND == "triton" and (gpu.EMULATOR or DEVICE == "cuda")
KERNELS = [*(() if native.unavailable_reason() else native.instruction_sets()), *(["triton"] if HAS_TRITON else ())]


@pytest.fixture(params=["torch", *KERNELS])
def append(request, monkeypatch):
    """Runs one back end's sampler, on the CPU's tensors."""

    def on_device(state, rules, logits):
        there = [type(group)(*(x.to(DEVICE) if torch.is_tensor(x) else x for x in group)) for group in (state, rules)]
        there.append(logits.to(DEVICE))
        sampling.sample(*there) if request.param == "torch" else sampling.sampling_call(*there)()
        for own, result in zip(state, there[0], strict=True):
            own.copy_(result)

    if request.param == "triton":
        request.getfixturevalue("on_triton")
    if request.param in ("torch", "triton"):
        return on_device
    monkeypatch.setenv("TORCH_GGUF_ISA", request.param)
    return lambda *arguments: extension.run(*sampling.sampling_call(*arguments))


def new_state(batch):
    """The rows' draws are spread evenly, so that the tokens' counts show the distribution with no noise."""
    sequences = torch.tensor([[*SEEN, -1, -1]] * batch)
    draws = ((torch.arange(batch, dtype=torch.float64) + 0.5) / batch * 2**DRAW_BITS).long()[None]
    zeros = torch.zeros(batch, dtype=torch.int64)
    return State(zeros[:, None].clone(), sequences, torch.tensor([len(SEEN)]), zeros, draws)


def stock_scores(rules, logits):
    processors = [
        hf.RepetitionPenaltyLogitsProcessor(
            rules.penalty, None if rules.unpenalized is None else int(rules.unpenalized)
        )
    ]
    processors += [
        hf.MinLengthLogitsProcessor(n, token) for token, n in ([] if rules.bans is None else rules.bans.tolist())
    ]
    processors += [hf.TemperatureLogitsWarper(rules.temperature or 1.0), hf.TopKLogitsWarper(rules.top_k or 1 << 30)]
    processors += [hf.TopPLogitsWarper(rules.top_p), hf.MinPLogitsWarper(rules.min_p)]
    return hf.LogitsProcessorList(processors)(torch.tensor([SEEN]), logits.float())


def some_logits(kind):
    logits = torch.randn(1, 1003, generator=torch.Generator().manual_seed(0)) * (0.05 if kind == "flat" else 3)
    logits[0, SEEN] = logits.max() * torch.tensor([0.99, 0.95, 0.99, -0.1])
    if kind == "sparse":
        logits[0, 12:] = -torch.inf
    return logits.round().bfloat16() if kind == "tied" else logits


@pytest.mark.parametrize("kind", ["peaked", "flat", "sparse", "tied"])
@pytest.mark.parametrize(
    "rules",
    [
        Rules(temperature=1.0),
        Rules(penalty=1.05, temperature=0.7, top_k=20, top_p=0.8, min_p=0.05),
        Rules(temperature=1.5, top_k=1),
        Rules(temperature=1.5, top_k=300),
        Rules(temperature=1.0, top_k=5000),
        Rules(temperature=1.3, top_p=0.9),
        Rules(temperature=1.0, top_p=0.0),
        Rules(penalty=0.5, temperature=2.0, min_p=0.2),
        Rules(penalty=3.0, bans=torch.tensor([[7, 5], [3, 4], [5000, 9]]), temperature=0.01),
    ],
    ids=lambda rules: "-".join(
        f"{name}={value}" for name, value in rules._asdict().items() if type(value) in (int, float)
    ),
)
@pytest.mark.skipif(bool(gpu.EMULATOR), reason="too many programs; `test_gpu_sampling.py` compares a few")
def test_draws_follow_transformers_distribution(append, rules, kind):
    logits, state = some_logits(kind), new_state(DRAWS)
    append(state, rules, logits.expand(DRAWS, -1))
    expected = stock_scores(rules, logits).softmax(-1)[0].double()
    found = state.next_ids[:, 0].bincount(minlength=len(expected)) / DRAWS
    if kind == "tied":  # Which of the equals at top_p's cut stay is up to torch's sort.
        expected, found = (
            torch.zeros(99).double().index_add(0, logits[0].long() + 49, x.double()) for x in (expected, found)
        )
    assert (found.cumsum(0) - expected.cumsum(0)).abs().max() <= (16 if kind == "tied" else 1) / DRAWS
    assert not found[expected == 0].any()


@pytest.mark.parametrize("kind", ["peaked", "tied"])
@pytest.mark.parametrize(
    "rules", [Rules(), Rules(penalty=1.5), Rules(1.5, torch.tensor([2])), Rules(bans=torch.tensor([[3, 5]]))]
)
def test_without_a_temperature_the_first_likeliest_token_wins(append, rules, kind):
    logits, state = some_logits(kind), new_state(1)
    append(state, rules, logits)
    assert state.sequences.tolist() == [[*SEEN, int(stock_scores(rules, logits).argmax()), -1]] and state.length == 5


def test_a_row_gets_padding_after_an_end_token(append):
    logits, state = torch.eye(300)[[8, 9]], new_state(2)
    for _ in range(2):
        append(state, Rules(ends=torch.tensor([1, 8]), padding=77), logits)
    assert state.sequences[:, 4:].tolist() == [[8, 77], [9, 9]] and state.finished.tolist() == [1, 0]


@pytest.mark.parametrize(
    "rules", [Rules(), Rules(temperature=0.7, top_k=5, top_p=0.5), Rules(temperature=1.0, top_p=0.5)]
)
def test_logits_that_allow_no_choice_fail_their_own_row(append, rules):
    logits, state = some_logits("peaked").repeat(4, 1), new_state(4)
    logits[0, 1002], logits[1, 5], logits[2] = torch.nan, torch.inf, -torch.inf
    append(state, rules, logits)
    assert (state.sequences[:, 4] == FAILED).tolist() == [True, *[bool(rules.temperature)] * 2, False]
    assert state.next_ids.min() >= 0
