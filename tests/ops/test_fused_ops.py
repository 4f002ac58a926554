"""The fused layer operators on each instruction set, against torch's own functions and transformers' in float64."""

import pytest
import torch
import torch.nn.functional as F
from helpers.layer_cases import attention_by_definition, delta_inputs, masks, samples
from helpers.support import relative_error
from transformers.models.llama.modeling_llama import rotate_half
from transformers.models.qwen3_5 import modeling_qwen3_5

from torch_gguf.backends import extension, low_rank, native_layers, reference_layers
from torch_gguf.hf.fused.rebinding import plain
from torch_gguf.ops import layers

ERROR = {torch.float32: 3e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}
each_dtype = pytest.mark.parametrize("dtype", ERROR, ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(name, expected, *arguments):
    """Both the kernel and its reference."""
    for backend in (layers, reference_layers):
        actual = getattr(backend, name)(*arguments)
        actual = actual[0] if isinstance(actual, tuple) else actual
        assert actual.dtype == arguments[0].dtype
        is_halved = backend is reference_layers and actual.dtype != torch.float32  # torch rounds more than once
        assert relative_error(actual, expected) < ERROR[actual.dtype] * (2 if is_halved else 1)


@each_dtype
@pytest.mark.parametrize("shape", [(5,), (3, 64), (2, 300, 3, 77)], ids=str)
def test_rms_norm(isa, dtype, shape):
    x, weight = (
        torch.randn(shape, dtype=dtype).transpose(0, max(len(shape) - 2, 0)),
        torch.randn(shape[-1], dtype=dtype),
    )
    for gain, offset in [(weight, 0.0), (weight, 1.0), (None, 0.0)]:
        expected = F.rms_norm(x.double(), shape[-1:], None if gain is None else gain.double() + offset, 0.3)
        check("rms_norm", expected, x, gain, 0.3, offset)


@each_dtype
def test_gated(isa, dtype):
    gate, up = (8 * torch.randn(300, 202, dtype=dtype)).chunk(2, -1)
    check("gated", F.silu(gate.double()) * up, gate, up, "silu")
    check("gated", F.gelu(gate.double(), approximate="tanh") * up, gate, up, "gelu_tanh")


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_a_gate_at_the_extremes(isa, activation):
    gate = torch.tensor([-1e30, -200, 0, 200, 1e30, torch.inf, torch.nan])
    expected = torch.tensor([0, 0, 0, 200, 1e30, torch.inf, torch.nan])
    torch.testing.assert_close(layers.gated(gate, torch.ones(7), activation), expected, equal_nan=True)


@each_dtype
@pytest.mark.parametrize(("size", "half"), [(128, 64), (40, 10)])
def test_rotate(isa, dtype, size, half):
    x, (cos, sin) = torch.randn(2, 5, 3, size, dtype=dtype).transpose(1, 2), torch.randn(2, 2, 1, 5, half, dtype=dtype)
    turned, (wide_cos, wide_sin) = x[..., : 2 * half].double(), (each.repeat(1, 1, 1, 2) for each in (cos, sin))
    expected = torch.cat([turned * wide_cos + rotate_half(turned) * wide_sin, x[..., 2 * half :]], -1)
    check("rotate", expected, x, cos, sin, half, False)
    check("rotate", expected, x, wide_cos, wide_sin, half, False)


@each_dtype
@pytest.mark.parametrize(
    ("heads", "key_heads", "queries", "keys", "key_size", "value_size"),
    [
        (4, 2, 1, 600, 64, 64),
        (7, 1, 2, 257, 80, 24),
        (2, 2, 1, 5, 6, 3),
        (6, 2, 45, 330, 40, 72),
        (2, 2, 70, 70, 16, 16),
        (4, 2, 37, 50, 7, 5),
        (2, 1, 20, 20, 2, 3),
    ],
)
def test_attention(isa, dtype, heads, key_heads, queries, keys, key_size, value_size):
    query = torch.randn(2, queries, heads, key_size, dtype=dtype).transpose(1, 2)
    key, value = (torch.randn(2, key_heads, keys + 3, size, dtype=dtype)[:, :, 3:] for size in (key_size, value_size))
    for turn, mask in enumerate(masks(2, heads, queries, keys, dtype)):
        for extras in [(None, 0.2, 0.0, mask is None), (torch.randn(heads, dtype=dtype), 0.2, 2.0 * (turn % 2), False)]:
            check(
                "attention", attention_by_definition(query, key, value, mask, *extras), query, key, value, mask, *extras
            )


@each_dtype
@pytest.mark.parametrize(
    ("heads", "key_heads", "queries", "keys", "key_size", "value_size"),
    [(2, 2, 1, 5, 6, 3), (6, 2, 45, 330, 40, 72), (2, 1, 150, 150, 128, 128)],
)
def test_attention_backward(isa, dtype, heads, key_heads, queries, keys, key_size, value_size):
    query = torch.randn(2, queries, heads, key_size, dtype=dtype).transpose(1, 2)
    key, value = (torch.randn(2, key_heads, keys, size).half().to(dtype) for size in (key_size, value_size))
    grad = torch.randn(2, queries, heads, value_size, dtype=dtype)
    for mask in masks(2, heads, queries, keys, dtype):
        for sinks in (None, torch.randn(heads)):
            extras = mask, sinks, 0.1, 0.0 if sinks is None else 2.0, mask is None and queries > 1
            wide = [each.double().requires_grad_() for each in (query, key, value)]
            expected = torch.autograd.grad(reference_layers.attention(*wide, *extras), wide, grad.double())
            actual = native_layers.attention_backward(grad, query, key, value, *extras)
            assert {each.dtype for each in actual} == {dtype}
            assert max(map(relative_error, actual, expected)) < ERROR[dtype]


@pytest.mark.parametrize(("heads", "key_heads"), [(10, 2), (6, 3), (5, 5)])
def test_attention_backward_has_the_same_bits_for_any_heads_in_a_call(monkeypatch, heads, key_heads):
    query, (key, value) = torch.randn(1, heads, 9, 8), torch.randn(2, 1, key_heads, 9, 8)
    arguments = torch.randn(1, 9, heads, 8), query, key, value, torch.randn(1, heads, 9, 9), torch.randn(heads)
    expected = native_layers.attention_backward(*arguments, 0.3, 0.0, False)
    monkeypatch.setattr(native_layers, "_LARGE_HEAD", 0)
    for threads in (1, 2, 3, 4, 7, 16):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert all(map(torch.equal, native_layers.attention_backward(*arguments, 0.3, 0.0, False), expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("tokens", "columns", "rank", "rows"),
    [
        (1, 5, 4, 16),
        (131, 1040, 20, 528),
        (6, 64, 132, 48),
        (70, 32, 36, 16),
        (3, 16, 3, 24),
        (5, 16, 18, 32),
        (0, 16, 4, 16),
    ],
)
def test_low_rank_matmuls(isa, dtype, tokens, columns, rank, rows):
    shapes = (columns, tokens), (rank, columns), (rank, rows), (tokens, rows)
    x, a, b, out = (torch.randn(shape, dtype=dtype) for shape in shapes)
    inner = low_rank.shrink(x.T, a, 0.3)
    low_rank.expand(updated := out.clone(), inner, b.T)
    found = inner, updated, low_rank.outer(inner, x.T)
    expected = 0.3 * x.T.double() @ a.T.double(), out + inner.double() @ b.double(), inner.T.double() @ x.T.double()
    assert [each.shape for each in found] == [each.shape for each in expected]
    assert not tokens or max(map(relative_error, found, expected)) < ERROR[dtype]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (0, 2, 1)], ids=["plain", "interleaved", "transposed"])
@pytest.mark.parametrize(("tokens", "slots", "shared"), [(1, 3, 1), (7, 5, 1), (30, 2, 2)])
def test_low_rank_matmuls_of_experts(isa, order, tokens, slots, shared):
    stack = torch.randn(37, 45, 6).permute(*torch.tensor(order).argsort()).contiguous().permute(*order)
    x, ids = torch.randn(tokens, shared, 6), torch.randint(1, 37, (tokens, slots))
    stack[0] = torch.nan  # which pads the slots, and is never chosen
    torch.testing.assert_close(low_rank.experts(x, stack, ids), (stack[ids] @ x[..., None])[..., 0])
    for wrong in (-1, 37):
        with pytest.raises(IndexError):
            low_rank.experts(x, stack, torch.full_like(ids, wrong))


def test_a_copy_of_interleaved_experts_gives_the_same_bits(isa):
    stack, x, ids = torch.randn(141, 6, 37).permute(2, 0, 1), torch.randn(11, 6), torch.randint(37, (11,))
    expected, out = low_rank.experts(x[:, None], stack, ids[:, None])[:, 0], torch.empty(11, 141)
    call = low_rank.on_a_copy(("strided_experts", out, x, stack, ids), {})
    stack.zero_()
    extension.run(*call)
    assert torch.equal(out, expected)


def test_low_rank_matmuls_treat_each_token_alone(isa):
    x, a, b = torch.randn(70, 600), torch.randn(12, 600), torch.randn(272, 12)
    x[3, -1] = torch.nan
    found = []
    for rows in (x, x[-1:]):
        low_rank.expand(out := torch.ones(len(rows), len(b)), low_rank.shrink(rows, a, 2), b)
        found.append(out)
    assert torch.equal(found[0][-1:], found[1]) and found[0].isnan().sum(1).tolist() == [0] * 3 + [272] + [0] * 66


@each_dtype
@pytest.mark.parametrize("classes", [3, 64, 5003])
def test_cross_entropy(isa, dtype, classes):
    logits = (3 * torch.randn(6, classes + 1) + torch.tensor([0, 0, -200, 200, 0, 0])[:, None]).to(dtype)[:, 1:]
    logits[1, 1] = -torch.inf
    labels, grad = torch.tensor([0, 2, classes - 1, 1, -100, 2]), torch.randn(6)
    wide = logits.double().requires_grad_()
    expected = F.cross_entropy(wide, labels, reduction="none")
    assert relative_error(layers.cross_entropy(logits, labels, -100), expected) < ERROR[torch.float32]
    (actual,) = native_layers.cross_entropy_backward(grad, logits, labels, -100)
    assert relative_error(actual, torch.autograd.grad(expected, wide, grad.double())[0]) < ERROR[dtype]
    logits[0, 1] = torch.nan
    assert layers.cross_entropy(logits, labels, -100).isnan().tolist() == [True] + [False] * 5


@pytest.mark.parametrize("label", [-1, 8])
def test_a_label_that_is_no_class_is_refused(label):
    with pytest.raises(IndexError, match=f"label {label} is out of range"):
        layers.cross_entropy(torch.randn(2, 8), torch.tensor([0, label]), -100)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("which", range(3))
def test_nan_reaches_the_output_of_attention(isa, queries, which):
    inputs = [torch.randn(1, 2, length, 16) for length in (queries, 300, 300)]
    inputs[which][0, 1, -1, 3] = torch.nan
    out = layers.attention(*inputs, None, None, 1.0, 0.0, False)
    assert out[0, -1, 1].isnan().any() and out[:, :, 0].isfinite().all()


@each_dtype
@pytest.mark.parametrize(("channels", "tokens", "taps"), [(600, 21, 4), (37, 1, 4), (20, 9, 3)])
def test_causal_conv(isa, dtype, channels, tokens, taps):
    weight, bias = torch.randn(channels, taps, dtype=dtype), torch.randn(channels, dtype=dtype)
    for x in (torch.randn(2, channels, tokens, dtype=dtype), torch.randn(2, tokens, channels, dtype=dtype).mT):
        expected = F.conv1d(x.double(), weight.double()[:, None], None, padding=taps - 1, groups=channels)[..., :tokens]
        check("causal_conv", expected, x, weight, None, False)
        check("causal_conv", F.silu(expected + bias[:, None]), x, weight, bias, True)


@each_dtype
@pytest.mark.parametrize(("tokens", "key_size", "value_size"), [(1, 32, 128), (150, 12, 70)])
def test_delta_rule(isa, dtype, tokens, key_size, value_size):
    *inputs, state = delta_inputs(tokens, key_size, value_size, dtype)
    query, key, *rest = (each.float() for each in inputs)
    stock = plain(modeling_qwen3_5.torch_recurrent_gated_delta_rule)
    for initial in (state, None):
        options = {"initial_state": initial, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        out, last = stock(query.repeat_interleave(2, 2), key.repeat_interleave(2, 2), *rest, **options)
        check("delta_rule", out, *inputs, initial)
        assert relative_error(layers.delta_rule(*inputs, initial)[1], last) < 3e-6
    expected = layers.delta_rule(*inputs, state)
    assert all(map(torch.equal, native_layers.delta_rule(*inputs, state, in_place=True), expected))
    assert torch.equal(state, expected[1])


each_sample = pytest.mark.parametrize("index", range(len(samples())), ids=[sample[0] for sample in samples()])


@each_sample
@pytest.mark.parametrize("trained", [1, 2, 6])
def test_gradients_are_the_references(isa, index, trained):
    name, *inputs = samples()[index]
    leaves = [each.requires_grad_() for each in inputs[:trained] if torch.is_tensor(each) and each.is_floating_point()]
    found = []
    for backend in (layers, reference_layers):
        out = getattr(backend, name)(*inputs)
        out = out[0] if isinstance(out, tuple) else out
        found.append(torch.autograd.grad(out, leaves, torch.arange(out.numel()).sin().view(out.shape)))
    assert max(map(relative_error, *found)) < 1e-5


@each_sample
def test_the_operators_pass_torchs_checks(index):
    name, first, *rest = samples()[index]
    checks = ("test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_static")
    torch.library.opcheck(getattr(layers, name), (first.requires_grad_(), *rest), test_utils=checks)


@each_sample
def test_the_thread_count_changes_no_bit(index):
    name, *inputs = samples()[index]
    before, results = torch.get_num_threads(), []
    if name in ("rms_norm", "gated", "attention"):  # enough work to share
        inputs = [torch.cat([each] * 200) if torch.is_tensor(each) and each.dim() > 1 else each for each in inputs]
    for count in (1, 3, before):
        torch.set_num_threads(count)
        results.append(getattr(layers, name)(*inputs)[0])
    assert torch.equal(results[0], results[1])


@each_sample
def test_tensors_that_do_not_fit_together_are_refused(index):
    name, first, second, *rest = samples()[index]
    with pytest.raises(ValueError, match=r"fit|width|agree"):
        getattr(layers, name)(first, second[:-1] if name == "causal_conv" else second[..., :-1], *rest)
