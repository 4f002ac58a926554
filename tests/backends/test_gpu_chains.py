"""Chains of small operators and merged launches against torch, on a GPU or under an emulator."""

import pytest
import torch
import torch.nn.functional as F
from helpers import gpu
from helpers.gpu import DEVICE
from helpers.support import relative_error

from torch_gguf.backends import reference_layers, selection
from torch_gguf.hf.decoding.cuda_graph import Pool
from torch_gguf.hf.decoding.recorder import Recorder
from torch_gguf.hf.decoding.tape import Tape

gpu.skip_without_gpu()
chaining = pytest.importorskip("torch_gguf.hf.decoding.chaining")
pytestmark = [*gpu.marks, gpu.needs_triton]

SPECIAL = [0.0, -0.0, 1e-3, -0.24, 21, -12, -30, 80, 100, -100, torch.inf, -torch.inf, torch.nan]


def router(a, b, ids):
    logits = torch.arange(37, device=a.device).mul(3).add(ids[:, :1]).remainder(37).add(a[:, 0].sigmoid())  # no ties
    weights, chosen = (logits / 8).softmax(-1, dtype=torch.float32).topk(8)
    weights /= weights.sum(-1, keepdim=True)
    return weights.to(a.dtype), chosen, b[:, 0].gather(1, chosen)


def mask(a, b, ids):
    keys, rows = torch.arange(37, device=a.device)[None], torch.arange(3, device=a.device)[:, None]
    return ids.new_ones((), dtype=torch.bool) & (keys <= ids[:, :1] * 9) & (a[:, 0] > 0)[rows, keys]


# Each takes two tensors of [3, 5, 37], of which the second is not contiguous, and ids of [3, 2] below 5.
CASES = {
    "curves": lambda a, b, ids: (a.exp(), b.sigmoid(), F.silu(a), F.softplus(b), a.log(), b.sqrt(), a.rsqrt(), b.abs()),
    "arithmetic": lambda a, b, ids: (a + b, a - b[0], a * b[:, :1], a / b[..., :1], 2 - a, -b, a + ids[0, 1], a**2),
    "in place": lambda a, b, ids: (a.clone().add_(b).mul_(2).sigmoid_(), b.clone()[:, 1].zero_()),
    "limits": lambda a, b, ids: (a.clamp(-1, 0.5), a.maximum(b), a.minimum(b), a.masked_fill(b[0] < 0, -torch.inf)),
    "flags": lambda a, b, ids: (~(a < b) & (a >= 0.25), (a > 0) | (b <= 0), a == b, a != a, a.logical_or(b), a.bool()),
    "integers": lambda a, b, ids: (ids + (1 << 40), ids * ids - 1, ids / 2, ids < 2.5, ids.int(), ids.bool().to(a)),
    "joins": lambda a, b, ids: (torch.cat([a, b], 1), torch.stack([a, b], -1), b.half(), F.pad(a, (2, 1))),
    "index": lambda a, b, ids: (a[0][ids], b[:, ids - 5], a.gather(2, ids[..., None]), b.index_select(1, ids[0])),
    "rows": lambda a, b, ids: (a.sum(-1), b.mean(-1, keepdim=True), a.sum(1), b.softmax(-1), a.topk(3).values),
    "router": router,
    "mask": mask,
}


@pytest.fixture(autouse=True)
def unproven(monkeypatch):
    monkeypatch.setattr(chaining, "_is_proven", {})


def replayed(function, recorded_on, inputs):
    """The results of a replay on other inputs than the recording's, and its entries."""
    recorder = Recorder(recorded_on[0].device, [], same_bits=False, may_chain=True)
    with recorder.recording():
        results = function(*recorded_on)
    results = recorder.for_tape(results)
    assert not recorder.why_unsupported
    tape = Tape(recorder, outside := [each.untyped_storage() for each in recorded_on], recorded_on[0].device, Pool())
    for buffer, values in zip(recorded_on, inputs, strict=True):
        buffer.copy_(values)
    tape.attach(outside), tape.run()
    return results, tape._link()


def new_inputs(dtype):
    a, b = torch.randn(3, 5, 37).to(DEVICE, dtype), torch.randn(37, 5, 3).to(DEVICE, dtype).permute(2, 1, 0)
    return a, b, torch.randint(5, (3, 2), device=DEVICE)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_chain_gives_torchs_results(name, dtype):
    inputs = new_inputs(dtype)
    inputs[0][0, 1, : len(SPECIAL)] = inputs[1][0, 1, 3 : 3 + len(SPECIAL)] = torch.tensor(SPECIAL)
    found, entries = replayed(CASES[name], new_inputs(dtype), inputs)
    assert_close(found, CASES[name](*inputs))
    assert len(entries) <= 3 and isinstance(entries[-1], chaining.Chain)


def test_softplus_keeps_the_digits_of_a_small_result():
    x = torch.linspace(-30, 0, 50, device=DEVICE)
    found, _ = replayed(lambda x: F.softplus(x) * 2, [x * 0], [x])
    torch.testing.assert_close(found, F.softplus(x) * 2, rtol=1e-5, atol=0)


def test_equal_scores_rank_by_their_places():
    x = torch.tensor([[1.0, 3, 0, 3, 1, 3, 1]], device=DEVICE)
    found, _ = replayed(lambda x: (x * 2).topk(5).indices, [x * 0], [x])
    assert found.tolist() == [[1, 3, 5, 0, 4]]


@pytest.mark.parametrize(
    ("function", "launches"),
    [
        (lambda x, bias, ids: (x + bias[ids]).clamp(max=1).sigmoid() * x, 1),
        (lambda x, bias, ids: (x * 2).flip(0) + x, 2),
        (lambda x, bias, ids: (y := x * 2) + y[:1], 2),
        (lambda x, bias, ids: (x * 2).T.contiguous().T + 1, 2),
    ],
    ids=["aligned", "gathered", "broadcast", "transposed"],
)
def test_large_operators_share_a_launch_only_if_no_program_reads_anothers_results(function, launches):
    def new():
        return (
            torch.randn(4, 900, device=DEVICE),
            torch.randn(6, 900, device=DEVICE),
            torch.randint(6, (4,), device=DEVICE),
        )

    found, entries = replayed(function, new(), inputs := new())
    assert_close(found, function(*inputs))
    assert len(entries) == launches


def test_the_first_check_restores_an_input_whose_memory_later_holds_flags():
    def function(x):
        total = x.cos() * 2 + 1 + 1  # The cosines come from before the chain, and have the size of the flags.
        return total.repeat(4) > 3

    x = torch.randn(16, device=DEVICE)
    assert torch.equal(replayed(function, [x * 0], [x])[0], function(x))


def test_a_wrong_chain_leaves_its_operators_to_torch(monkeypatch):
    plan = chaining.plan
    monkeypatch.setattr(chaining, "plan", lambda links, **how: lambda tensors: plan(links[:1], **how)(tensors[:1]))
    inputs, recorded_on = new_inputs(torch.float32), new_inputs(torch.float32)
    with pytest.warns(match="some operators run in torch.*add, exp differs"):
        found, _ = replayed(lambda a, b, ids: a.add_(b).exp_(), recorded_on, inputs)
    assert_close(found, (inputs[0] + inputs[1]).exp())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("heads", "key_heads", "size", "half"), [(16, 8, 128, 64), (3, 3, 96, 16), (5, 1, 256, 128)])
def test_the_norms_of_queries_and_keys_join_their_rotation(heads, key_heads, size, half, dtype):
    def new():
        shapes = (1, 1, heads, 2 * size), (2, 1, 1, key_heads, size), (2, size), (2, 1, 1, 1, 2 * half)
        tensors = [torch.randn(shape).to(DEVICE, dtype) for shape in (*shapes, (2, 1, key_heads, 4, size))]
        return *tensors, torch.randint(3, (1,), device=DEVICE)

    def attend(gated_query, states, gains, angles, caches, position, layers=None):
        """The queries are strided, as beside Qwen3.5's gates."""
        layers, slots = layers or selection.layer_kernels("triton"), position + 1
        query = layers.rms_norm(gated_query[..., :size], gains[0], 1e-6, 1.0).transpose(1, 2)
        key = layers.rms_norm(states[0], gains[1], 0.5, 0.0).transpose(1, 2)
        if layers is reference_layers:
            query, key = (layers.rotate(x, *angles, half, False) for x in (query, key))
        else:
            query, key = layers.rotate_each([query, key], *angles, half, False)
        layers.store(list(caches), [key, states[1].transpose(1, 2)], slots)
        return query, caches

    found, entries = replayed(attend, new(), inputs := new())
    assert max(map(relative_error, found, attend(*inputs, reference_layers))) < torch.finfo(dtype).eps * 2
    assert len(entries) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [1152, 5376])
def test_the_norms_on_both_sides_of_a_residual_sum_share_a_launch(width, dtype):
    def new():
        return [torch.randn(shape).to(DEVICE, dtype) for shape in ((1, 1, width), (1, 1, width), (2, width))]

    def sandwich(x, residual, gains, layers=None):
        layers = layers or selection.layer_kernels("triton")
        total = residual + layers.rms_norm(x, gains[0], 0.5, 1.0)
        return total, layers.rms_norm(total, gains[1], 1e-6, 0.0)

    found, entries = replayed(sandwich, new(), inputs := new())
    assert max(map(relative_error, found, sandwich(*inputs, reference_layers))) < torch.finfo(dtype).eps * 2
    assert len(entries) == 1


def test_values_that_a_norm_writes_are_stored_by_a_later_launch():
    def new():
        tensors = [torch.randn(shape, device=DEVICE) for shape in ((2, 1, 2, 1, 64), (64,), (2, 1, 2, 4, 64))]
        return *tensors, torch.randint(3, (1,), device=DEVICE)

    def attend(states, gain, caches, position):
        layers, slots, angles = selection.layer_kernels("triton"), position + 1, gain[None, None, None]
        query, key = (layers.rms_norm(x, gain, 1e-6, 0.0) for x in states)
        layers.store(list(caches), [layers.rotate_each([query, key], angles, angles, 32, False)[1], key], slots)
        return caches

    found, entries = replayed(attend, new(), inputs := new())
    assert torch.equal(found, attend(*inputs)) and len(entries) == 5
